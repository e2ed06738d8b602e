// What lies between two convolutions, where they do not do it themselves. A block takes a strip of `width` cells of
// channels, which divides THREADS, so that a thread keeps its channels. The grid is (any number, strips).

constexpr int THREADS = 384;

struct Sum {
  const uint4 *input, *skip;  // either may be null
  const float4* partial;      // `slices` more terms, in FP32
  uint4* output;              // may be null, or one of the inputs
  double* moments;            // may be null
  int voxels, C, width, slices;
};

extern "C" __global__ __launch_bounds__(THREADS) void add(const Sum a) {
  SHARED_CELLS(cells);
  const int own = threadIdx.x % a.width, row = threadIdx.x / a.width, rows = THREADS / a.width;
  Eight total = {}, square = {};
  for (int voxel = blockIdx.x * rows + row; voxel < a.voxels; voxel += gridDim.x * rows) {
    const int place = voxel * (a.C / 8) + blockIdx.y * a.width + own;
    Eight sum = Eight::of(a.input ? a.input[place] : uint4{});
    const Eight skip = Eight::of(a.skip ? a.skip[place] : uint4{});
#pragma unroll 4
    for (int slice = 0; slice < a.slices; ++slice) {
      const float4* pair = a.partial + 2 * (slice * a.voxels * (a.C / 8) + place);
      const float4 low = pair[0], high = pair[1];
      const Eight term = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      UNROLL for (int i = 0; i < 8; ++i) sum.v[i] += term.v[i];
    }
    UNROLL for (int i = 0; i < 8; ++i) sum.v[i] += skip.v[i];
    const uint4 cell = sum.cell();
    if (a.output) a.output[place] = cell;
    sum = Eight::of(cell);
    UNROLL for (int i = 0; i < 8; ++i) total.v[i] += sum.v[i], square.v[i] += sum.v[i] * sum.v[i];
  }
  if (!a.moments) return;
  Eight* const tables = reinterpret_cast<Eight*>(cells);
  tables[2 * row * a.width + own] = total, tables[(2 * row + 1) * a.width + own] = square;
  add_moments(a.moments, a.C, 8 * blockIdx.y * a.width, tables->v, rows, 8 * a.width);
}

struct Normalisation {
  Norm norm;
  const uint4 *input, *skip;  // skip may be null
  uint4* output;              // may be one of the inputs
  int voxels, C, width;
};

extern "C" __global__ __launch_bounds__(THREADS) void normalise(const Normalisation a) {
  SHARED_CELLS(cells);
  float2* const table = reinterpret_cast<float2*>(cells);
  const int own = threadIdx.x % a.width, rows = THREADS / a.width;
  if (threadIdx.x < 8 * a.width) table[threadIdx.x] = a.norm.line(8 * blockIdx.y * a.width + threadIdx.x, a.C, a.voxels);
  __syncthreads();
  float2 lines[8];
  UNROLL for (int i = 0; i < 8; ++i) lines[i] = table[8 * own + i];
  for (int voxel = blockIdx.x * rows + threadIdx.x / a.width; voxel < a.voxels; voxel += gridDim.x * rows) {
    // Backwards: the end of the tensor is what its producer left in the cache.
    const int place = (a.voxels - 1 - voxel) * (a.C / 8) + blockIdx.y * a.width + own;
    const Eight x = Eight::of(a.input[place]), skip = Eight::of(a.skip ? a.skip[place] : uint4{});
    a.output[place] = x.normalised(a.norm, lines, skip).cell();
  }
}
