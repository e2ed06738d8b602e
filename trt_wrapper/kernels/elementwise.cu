// What lies between convolutions, where they do not do it themselves: sums, upsampling, norms and changes of layout.

constexpr int THREADS = 384;

// How a kernel shares out a tensor. A block takes a strip of `width` cells of channels, which divides THREADS, so that a
// thread keeps its channels. The grid is (any number, strips).
struct Strips {
  int voxels, channels, width;

  __device__ int own_cell() const { return blockIdx.y * width + threadIdx.x % width; }
  __device__ int first_voxel() const { return blockIdx.x * (THREADS / width) + threadIdx.x / width; }
  __device__ int voxel_step() const { return gridDim.x * (THREADS / width); }
  __device__ int place(int voxel) const { return voxel * (channels / 8) + own_cell(); }
};

struct Sum {
  const uint4* residual;  // may be null
  uint4* output;          // may be null, or one of the terms
  double* moments;        // may be null
  Strips strips;
};

// Stores term(voxel) + residual for each voxel, and adds up the moments of what is stored.
template <class Term> __device__ __forceinline__ void store_sum(const Sum& sum, Term term) {
  SHARED_CELLS(cells);
  const Strips& strips = sum.strips;
  Eight total = {}, square = {};
  for (int voxel = strips.first_voxel(); voxel < strips.voxels; voxel += strips.voxel_step()) {
    const Eight residual = Eight::of(sum.residual ? sum.residual[strips.place(voxel)] : uint4{});
    Eight result = term(voxel);
    UNROLL for (int i = 0; i < 8; ++i) result.v[i] += residual.v[i];
    const uint4 cell = result.cell();
    if (sum.output) sum.output[strips.place(voxel)] = cell;
    const Eight rounded = Eight::of(cell);
    UNROLL for (int i = 0; i < 8; ++i) {
      total.v[i] += rounded.v[i];
      square.v[i] += rounded.v[i] * rounded.v[i];
    }
  }
  if (!sum.moments) return;
  Eight* const tables = reinterpret_cast<Eight*>(cells);
  const int row = threadIdx.x / strips.width, own = threadIdx.x % strips.width;
  tables[2 * row * strips.width + own] = total;
  tables[(2 * row + 1) * strips.width + own] = square;
  add_moments(sum.moments, strips.channels, 8 * blockIdx.y * strips.width, tables->v, THREADS / strips.width, 8 * strips.width);
}

struct AddArguments {
  const uint4* input;    // may be null
  const Eight* partial;  // `slices` more terms, in FP32
  int slices;
  Sum sum;
};

extern "C" __global__ __launch_bounds__(THREADS) void add(const AddArguments a) {
  const Strips& strips = a.sum.strips;
  store_sum(a.sum, [&](int voxel) {
    Eight result = Eight::of(a.input ? a.input[strips.place(voxel)] : uint4{});
#pragma unroll 4
    for (int slice = 0; slice < a.slices; ++slice) {
      const Eight term = a.partial[strips.place(slice * strips.voxels + voxel)];
      UNROLL for (int i = 0; i < 8; ++i) result.v[i] += term.v[i];
    }
    return result;
  });
}

// One axis of a linear interpolation. Output i lies at scale * i + offset of the input.
struct Axis {
  int inputs, outputs;
  float scale, offset;
};

// The two inputs that an output lies between, and their weights.
struct Neighbours {
  int index[2];
  float weight[2];

  __device__ Neighbours(const Axis& axis, int output) {
    const float position = fmaxf(axis.scale * output + axis.offset, 0);
    index[0] = min(int(position), axis.inputs - 1);
    index[1] = min(index[0] + 1, axis.inputs - 1);
    weight[1] = position - index[0];
    weight[0] = 1 - weight[1];
  }
};

struct UpsampleArguments {
  const uint4* input;
  Axis x, y, z;
  Sum sum;
};

// Trilinear interpolation.
extern "C" __global__ __launch_bounds__(THREADS) void upsample(const UpsampleArguments a) {
  store_sum(a.sum, [&](int voxel) {
    const int line = voxel / a.z.outputs;
    const Neighbours x(a.x, line / a.y.outputs), y(a.y, line % a.y.outputs), z(a.z, voxel % a.z.outputs);
    Eight result = {};
    UNROLL for (int corner = 0; corner < 8; ++corner) {
      const int i = corner / 4, j = corner / 2 % 2, k = corner % 2;
      const int source = (x.index[i] * a.y.inputs + y.index[j]) * a.z.inputs + z.index[k];
      const Eight term = Eight::of(__ldg(a.input + a.sum.strips.place(source)));
      const float weight = x.weight[i] * y.weight[j] * z.weight[k];
      UNROLL for (int c = 0; c < 8; ++c) result.v[c] += weight * term.v[c];
    }
    return result;
  });
}

struct NormaliseArguments {
  Operand input;
  const uint4* residual;  // may be null
  uint4* output;          // may be one of the inputs
  Strips strips;
};

// activation(norm(input) + residual).
extern "C" __global__ __launch_bounds__(THREADS) void normalise(const NormaliseArguments a) {
  SHARED_CELLS(cells);
  const Strips& strips = a.strips;
  Affine* const table = reinterpret_cast<Affine*>(cells);
  if (threadIdx.x < 8 * strips.width)
    table[threadIdx.x] = a.input.norm.of_channel(8 * blockIdx.y * strips.width + threadIdx.x, strips.channels, strips.voxels);
  __syncthreads();
  Affine affines[8];
  UNROLL for (int i = 0; i < 8; ++i) affines[i] = table[threadIdx.x % strips.width * 8 + i];
  for (int voxel = strips.first_voxel(); voxel < strips.voxels; voxel += strips.voxel_step()) {
    const int place = strips.place(strips.voxels - 1 - voxel);  // Backwards: the producer left the end in the cache.
    const Eight x = Eight::of(a.input.values[place]), residual = Eight::of(a.residual ? a.residual[place] : uint4{});
    a.output[place] = x.normalised(affines, residual).cell();
  }
}

// A tensor in PyTorch's planar layout, (C, X, Y, Z). To change the layout, a thread transposes 8 voxels of 8 channels.
struct Planar {
  void* values;
  int bits;  // 16 or 32
  int voxels, channels;
};

// A thread's 8 x 8 values.
struct Square {
  int cell, eight;  // which eight channels, and which eight voxels
  int cells, eights;

  __device__ Square(const Planar& planar) : cells(planar.channels / 8), eights(planar.voxels / 8) {
    const int index = blockIdx.x * THREADS + threadIdx.x;
    cell = index % cells;
    eight = index / cells;
  }

  __device__ bool exists() const { return eight < eights; }
  __device__ int place_of_voxel(int voxel) const { return (8 * eight + voxel) * cells + cell; }
  __device__ int place_of_channel(int channel) const { return (8 * cell + channel) * eights + eight; }
};

struct ToPlanarArguments {
  Operand input;
  const uint4* residual;  // may be null
  Planar output;
};

// activation(norm(input) + residual), planar.
extern "C" __global__ __launch_bounds__(THREADS, 2) void to_planar(const ToPlanarArguments a) {
  SHARED_CELLS(cells);
  Affine* const affines = reinterpret_cast<Affine*>(cells);
  const Square square(a.output);
  uint4 voxels[8];
  if (square.exists())
    UNROLL for (int v = 0; v < 8; ++v) voxels[v] = a.input.values[square.place_of_voxel(v)];
#pragma unroll 1
  for (int c = threadIdx.x; c < a.output.channels; c += THREADS)
    affines[c] = a.input.norm.of_channel(c, a.output.channels, a.output.voxels);
  __syncthreads();
  if (!square.exists()) return;
  UNROLL for (int v = 0; v < 8; ++v) {
    const Eight residual = Eight::of(a.residual ? a.residual[square.place_of_voxel(v)] : uint4{});
    voxels[v] = Eight::of(voxels[v]).normalised(affines + 8 * square.cell, residual).cell();
  }
  UNROLL for (int c = 0; c < 8; ++c) {
    Eight channel;
    UNROLL for (int v = 0; v < 8; ++v) channel.v[v] = Eight::of(voxels[v]).v[c];
    if (a.output.bits == 16) static_cast<uint4*>(a.output.values)[square.place_of_channel(c)] = channel.cell();
    else static_cast<Eight*>(a.output.values)[square.place_of_channel(c)] = channel;
  }
}

struct FromPlanarArguments {
  Planar input;
  uint4* output;
};

extern "C" __global__ __launch_bounds__(THREADS) void from_planar(const FromPlanarArguments a) {
  const Square square(a.input);
  if (!square.exists()) return;
  Eight channels[8];
  if (a.input.bits == 16) {
    UNROLL for (int c = 0; c < 8; ++c) channels[c] = Eight::of(static_cast<uint4*>(a.input.values)[square.place_of_channel(c)]);
  } else {
    UNROLL for (int c = 0; c < 8; ++c) channels[c] = static_cast<Eight*>(a.input.values)[square.place_of_channel(c)];
  }
  UNROLL for (int v = 0; v < 8; ++v) {
    Eight voxel;
    UNROLL for (int c = 0; c < 8; ++c) voxel.v[c] = channels[c].v[v];
    a.output[square.place_of_voxel(v)] = voxel.cell();
  }
}
