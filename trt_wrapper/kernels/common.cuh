// What the kernels share. A tensor is dense (X, Y, Z, C) in FP16, and is counted in
//   cells of 8 channels (uint4), as memory is read, or
//   runs of 4 channels (uint2), as a thread holds them after a matrix product.
// Moments are (2, C) doubles: each channel's sum and sum of squares. An overflow makes them, and all that follows, NaN.

#define UNROLL _Pragma("unroll")

constexpr unsigned ALL_LANES = ~0u;

// One channel's norm and activation.
struct Affine {
  float scale, shift, slope;

  // The residual comes between the norm and the activation. NaN passes through.
  __device__ float operator()(float x, float residual) const { return activate(x * scale + shift + residual); }
  __device__ float operator()(float x) const { return activate(x * scale + shift); }
  __device__ float activate(float x) const { return x < 0 ? x * slope : x; }
};

// A norm and then a leaky ReLU. Any pointer may be null. See `Norm` in operands.py.
struct Norm {
  const double* moments;
  const float *gamma, *beta, *slopes;
  float eps, slope;
  int group_channels;

  __device__ bool is_identity() const { return !moments && !gamma && !beta && !slopes && slope == 1; }

  __device__ Affine of_channel(int c, int channels, int voxels) const {
    Affine affine = {gamma ? gamma[c] : 1, beta ? beta[c] : 0, slopes ? slopes[c] : slope};
    if (!moments) return affine;
    const double* group = moments + c / group_channels * group_channels;
    double total = group[0], square = group[channels];
#pragma unroll 1
    for (int i = 1; i < group_channels; ++i) {
      total += group[i];
      square += group[channels + i];
    }
    const double share = 1.0 / (double(voxels) * group_channels), mean = total * share;
    affine.scale *= rsqrtf(fabsf(square * share - mean * mean) + eps);
    affine.shift -= float(mean) * affine.scale;
    return affine;
  }
};

// A tensor, with the norm and activation that its reader applies.
struct Operand {
  const uint4* values;
  Norm norm;
  int channels;
};

// A convolution's input: two operands, concatenated along the channels. The second may have none.
struct Input {
  Operand first, second;

  __device__ int channels() const { return first.channels + second.channels; }
  __device__ bool has_norm() const { return !first.norm.is_identity() || !second.norm.is_identity(); }

  __device__ Affine affine(int c, int voxels) const {
    const bool is_first = c < first.channels;
    const Operand own = is_first ? Operand(first) : Operand(second);  // a copy, since parameters have no address
    return own.norm.of_channel(is_first ? c : c - first.channels, own.channels, voxels);
  }

  // Where the first voxel's cell with channel c lies, and how many cells lie between two voxels there.
  __device__ const uint4* cell_of(int c) const {
    return c < first.channels ? first.values + c / 8 : second.values + (c - first.channels) / 8;
  }
  __device__ int voxel_stride(int c) const { return (c < first.channels ? first.channels : second.channels) / 8; }
};

// A cell in FP32.
struct alignas(16) Eight {
  float v[8];

  __device__ static Eight of(const uint4& cell) {
    const float2 a = cvt_f32(cell.x), b = cvt_f32(cell.y), c = cvt_f32(cell.z), d = cvt_f32(cell.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  __device__ uint4 cell() const {
    return {cvt_f16x2(v[0], v[1]), cvt_f16x2(v[2], v[3]), cvt_f16x2(v[4], v[5]), cvt_f16x2(v[6], v[7])};
  }

  __device__ Eight normalised(const Affine* affines) const {
    Eight result;
    UNROLL for (int i = 0; i < 8; ++i) result.v[i] = affines[i](v[i]);
    return result;
  }

  __device__ Eight normalised(const Affine* affines, const Eight& residual) const {
    Eight result;
    UNROLL for (int i = 0; i < 8; ++i) result.v[i] = affines[i](v[i], residual.v[i]);
    return result;
  }
};

// A run in FP32.
struct alignas(16) Four {
  float v[4];

  __device__ static Four of(const uint2& run) {
    const float2 low = cvt_f32(run.x), high = cvt_f32(run.y);
    return {low.x, low.y, high.x, high.y};
  }

  // The run that a thread holds of a product's 16 columns, for the upper (0) or the lower (1) of its two rows.
  __device__ static Four of_product(const float* sums, int row) {
    return {sums[2 * row], sums[2 * row + 1], sums[2 * row + 4], sums[2 * row + 5]};
  }

  __device__ uint2 run() const { return {cvt_f16x2(v[0], v[1]), cvt_f16x2(v[2], v[3])}; }

  __device__ Four operator+(const Four& other) const {
    return {v[0] + other.v[0], v[1] + other.v[1], v[2] + other.v[2], v[3] + other.v[3]};
  }
};

// Tensor cores give a thread two adjacent columns of every eight. So that it holds runs of four channels instead,
// column `column` of a product's block of eight number `block` is this channel.
__device__ int channel_of(int block, int column) { return block / 2 * 16 + column / 2 * 4 + block % 2 * 2 + column % 2; }

// Sums a value over the eight lanes of a warp that hold the same columns of a product.
__device__ float sum_over_rows(float value) {
  UNROLL for (int step = 4; step < 32; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

// A thread's share of the moments of one run's channels.
struct RunMoments {
  float total[4] = {}, square[4] = {};

  // Rounds a run to FP16 and counts it, so that the moments are those of what is stored.
  __device__ uint2 count(const Four& values) {
    const uint2 run = values.run();
    const Four rounded = Four::of(run);
    UNROLL for (int i = 0; i < 4; ++i) {
      total[i] += rounded.v[i];
      square[i] += rounded.v[i] * rounded.v[i];
    }
    return run;
  }

  // Writes the warp's sums for its 16 channels, from `first` on, into a table that is (2, width).
  __device__ void store(float* first, int width) const {
    const int lane = threadIdx.x % 32;
    Four warp_total, warp_square;
    UNROLL for (int i = 0; i < 4; ++i) {
      warp_total.v[i] = sum_over_rows(total[i]);
      warp_square.v[i] = sum_over_rows(square[i]);
    }
    if (lane >= 4) return;
    reinterpret_cast<Four*>(first)[lane] = warp_total;
    reinterpret_cast<Four*>(first + width)[lane] = warp_square;
  }
};

// Adds a block's tables, (rows, 2, width), to the moments of `channels` from `first` on, wrapping round.
// The FP32 sums have a fixed order, so that runs repeat.
__device__ void add_moments(double* moments, int channels, int first, const float* tables, int rows, int width) {
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < 2 * width; i += blockDim.x) {
    float sum = 0;
#pragma unroll 16
    for (int row = 0; row < rows; ++row) sum += tables[row * 2 * width + i];
    atomicAdd(moments + i / width * channels + (first + i % width) % channels, double(sum));
  }
}

// For the checks that structs.py appends: whether a field is a pointer, an int, a float or a structure.
template <class T> constexpr char KIND_OF = 's';
template <class T> constexpr char KIND_OF<T*> = 'p';
template <> constexpr char KIND_OF<int> = 'i';
template <> constexpr char KIND_OF<float> = 'f';
