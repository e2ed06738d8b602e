// A norm and activation, a convolution in which each output has one tap, a bias, a residual sum and the result's moments.
// The compiler is given these by pointwise.py:
//   COLUMNS       a block's columns of the matrix product
//   UPSAMPLES     0 for a 1x1x1 convolution. 1 for a transposed 2x2x2 one of stride 2, whose columns are [corner][channel]
//   PLANAR_BITS   0 for channels last. 16 or 32 for a result in PyTorch's layout, (C, X, Y, Z), with floats of that size
//
// Memory bounds it, so a warp reads its 32 voxels straight from there, and the weights through the L1 cache.

constexpr int THREADS = 128, WARPS = THREADS / 32, RUNS = COLUMNS / 16;
constexpr int OWN_VOXELS = 4, WARP_VOXELS = 32;  // a thread's are neighbours, so that it can store them together if planar

struct PointwiseArguments {
  Input input;
  const uint4* weights;   // [group][chunk of 16 inputs][run][lane]
  const Four* bias;       // for each column; may be null
  const uint2* residual;  // may be null, or the same as output
  void* output;
  double* moments;        // may be null
  int X, Y, Z, out_channels, groups;
};

// Writes one channel of a thread's voxels, from `first` on.
__device__ void store_planar(const PointwiseArguments& a, int channel, int first, int voxels, const Four& values) {
  const int place = channel * voxels + first;
  if (voxels % OWN_VOXELS == 0) {
    if (PLANAR_BITS == 16) static_cast<uint2*>(a.output)[place / OWN_VOXELS] = values.run();
    else static_cast<Four*>(a.output)[place / OWN_VOXELS] = values;
    return;
  }
  UNROLL for (int i = 0; i < OWN_VOXELS; ++i) {
    if (first + i >= voxels) break;
    if (PLANAR_BITS == 16) static_cast<unsigned short*>(a.output)[place + i] = cvt_f16x2(values.v[i], 0);
    else static_cast<float*>(a.output)[place + i] = values.v[i];
  }
}

// The grid is any multiple of `groups`. Neighbouring blocks take the same voxels, which they then find in the L2 cache.
extern "C" __global__ __launch_bounds__(THREADS) void convolve(const PointwiseArguments a) {
  SHARED_CELLS(cells);
  float* const tables = reinterpret_cast<float*>(cells);
  Affine* const affines = reinterpret_cast<Affine*>(tables + WARPS * 2 * COLUMNS);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, quarter = lane % 4;
  const int voxels = a.X * a.Y * a.Z, chunks = a.input.channels() / 16, group = blockIdx.x % a.groups;
  const uint4* const weights = a.weights + group * chunks * RUNS * 32 + lane;

  const bool has_norm = a.input.has_norm();
  if (has_norm) {
#pragma unroll 1
    for (int c = threadIdx.x; c < 16 * chunks; c += THREADS) affines[c] = a.input.affine(c, voxels);
    __syncthreads();
  }

  RunMoments moments[RUNS];
  const int stride = gridDim.x / a.groups * WARPS * WARP_VOXELS;
  for (int start = (blockIdx.x / a.groups * WARPS + warp) * WARP_VOXELS; start < voxels; start += stride) {
    const int first = start + lane / 4 * OWN_VOXELS;
    float sums[2][COLUMNS / 2] = {};  // voxel i is row i % 2 of product i / 2
#pragma unroll 2
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const uint2* const source = reinterpret_cast<const uint2*>(a.input.cell_of(16 * chunk)) + quarter;
      const int voxel_runs = 2 * a.input.voxel_stride(16 * chunk);
      uint2 x[OWN_VOXELS];
      UNROLL for (int i = 0; i < OWN_VOXELS; ++i) x[i] = __ldg(source + min(first + i, voxels - 1) * voxel_runs);
      if (has_norm)
        UNROLL for (int i = 0; i < OWN_VOXELS; ++i) {
          Four values = Four::of(x[i]);
          UNROLL for (int c = 0; c < 4; ++c) values.v[c] = affines[16 * chunk + 4 * quarter + c](values.v[c]);
          x[i] = values.run();
        }
      UNROLL for (int run = 0; run < RUNS; ++run) {
        const uint4 b = __ldg(weights + (chunk * RUNS + run) * 32);
        UNROLL for (int i = 0; i < OWN_VOXELS; i += 2) {
          const uint4 rows = {x[i].x, x[i + 1].x, x[i].y, x[i + 1].y};
          mma_sync(sums[i / 2] + 8 * run, rows, b.x, b.y);
          mma_sync(sums[i / 2] + 8 * run + 4, rows, b.z, b.w);
        }
      }
    }
    if (first >= voxels) continue;

    int out_voxels[OWN_VOXELS];
    UNROLL for (int i = 0; i < OWN_VOXELS; ++i) {
      const int voxel = first + i, line = voxel / a.Z;
      out_voxels[i] = UPSAMPLES ? 2 * ((line / a.Y * 2 * a.Y + line % a.Y) * 2 * a.Z + voxel % a.Z) : voxel;
    }
    UNROLL for (int run = 0; run < RUNS; ++run) {
      const int column = group * COLUMNS + 16 * run + 4 * quarter;
      const Four bias = a.bias ? a.bias[column / 4] : Four{};
      Four results[OWN_VOXELS];
      UNROLL for (int i = 0; i < OWN_VOXELS; ++i) results[i] = Four::of_product(sums[i / 2] + 8 * run, i % 2) + bias;
      if (PLANAR_BITS) {
        UNROLL for (int c = 0; c < 4; ++c)
          if (column + c < a.out_channels)
            store_planar(a, column + c, first, voxels, {results[0].v[c], results[1].v[c], results[2].v[c], results[3].v[c]});
        continue;
      }
      const int corner = UPSAMPLES ? column / a.out_channels : 0, channel = column - corner * a.out_channels;
      const int corner_offset = (corner / 4 * 2 * a.Y + corner / 2 % 2) * 2 * a.Z + corner % 2;
      const auto place = [&](int i) { return (out_voxels[i] + corner_offset) * (a.out_channels / 4) + channel / 4; };
      UNROLL for (int i = 0; i < OWN_VOXELS; ++i)
        if (a.residual && first + i < voxels) results[i] = results[i] + Four::of(a.residual[place(i)]);
      UNROLL for (int i = 0; i < OWN_VOXELS; ++i)
        if (first + i < voxels) static_cast<uint2*>(a.output)[place(i)] = moments[run].count(results[i]);
    }
  }
  if (PLANAR_BITS || !a.moments) return;
  UNROLL for (int run = 0; run < RUNS; ++run) moments[run].store(tables + warp * 2 * COLUMNS + 16 * run, COLUMNS);
  add_moments(a.moments, a.out_channels, group * COLUMNS, tables, WARPS, COLUMNS);
}
