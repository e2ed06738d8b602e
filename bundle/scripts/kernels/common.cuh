// Tensors are dense (X, Y, Z, C) in FP16, and are counted in cells of 8 channels, 16 bytes.
// Moments are (2, C) doubles: each channel's sum and sum of squares. An overflow makes them, and all that follows, NaN.

#define UNROLL _Pragma("unroll")

// An instance norm and a leaky ReLU. With no moments it is the identity.
struct Norm {
  const double* moments;
  const float *gamma, *beta;  // null: not affine
  float eps, slope;

  // The scale and the shift of channel c.
  __device__ float2 line(int c, int channels, int voxels) const {
    if (!moments) return {1, 0};
    const double share = 1.0 / voxels, mean = moments[c] * share;
    const float scale = rsqrtf(fabsf(moments[channels + c] * share - mean * mean) + eps) * (gamma ? gamma[c] : 1);
    return {scale, (beta ? beta[c] : 0) - float(mean) * scale};
  }

  // Of NaN this is NaN, since both arguments are.
  __device__ float activate(float v) const { return fmaxf(v, v * slope); }
};

// A cell in FP32.
struct alignas(16) Eight {
  float v[8];

  __device__ static Eight of(const uint4& cell) {
    const float2 a = unpack(cell.x), b = unpack(cell.y), c = unpack(cell.z), d = unpack(cell.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }

  __device__ uint4 cell() const { return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])}; }

  __device__ Eight normalised(const Norm& norm, const float2* lines) const {
    Eight result;
    UNROLL for (int i = 0; i < 8; ++i) result.v[i] = norm.activate(v[i] * lines[i].x + lines[i].y);
    return result;
  }

  // The residual comes between the norm and the ReLU.
  __device__ Eight normalised(const Norm& norm, const float2* lines, const Eight& skip) const {
    Eight result;
    UNROLL for (int i = 0; i < 8; ++i) result.v[i] = norm.activate(v[i] * lines[i].x + lines[i].y + skip.v[i]);
    return result;
  }
};

// The moments of the four channels that a thread holds of a tensor-core product.
struct Tally {
  float total[4] = {}, square[4] = {};

  // Rounds to FP16 first, so that the moments are those of what is stored.
  __device__ uint2 count(float a, float b, float c, float d) {
    const uint2 run = {pack(a, b), pack(c, d)};
    const float2 low = unpack(run.x), high = unpack(run.y);
    const float v[4] = {low.x, low.y, high.x, high.y};
    UNROLL for (int i = 0; i < 4; ++i) total[i] += v[i], square[i] += v[i] * v[i];
    return run;
  }

  // Sums over the warp's voxels, into the 16 channels from `row` on of a table that is (2, channels).
  __device__ void store(float* row, int channels) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 4; ++i) {
      UNROLL for (int step = 4; step < 32; step *= 2)
        total[i] += __shfl_xor_sync(~0u, total[i], step), square[i] += __shfl_xor_sync(~0u, square[i], step);
      if (lane < 4) row[4 * lane + i] = total[i], row[channels + 4 * lane + i] = square[i];
    }
  }
};

// The channel that is column `column` of a product's j-th block of eight, if each thread is to hold runs of four.
__device__ int channel_of(int j, int column) { return j / 2 * 16 + column / 2 * 4 + j % 2 * 2 + column % 2; }

// A 1x1x1 convolution of a warp's 16 voxels, with its weights in registers. A thread holds runs of two of the voxels.
template <int CHANNELS> struct Mixer {
  uint2 weights[CHANNELS / 16][CHANNELS / 8], bias[CHANNELS / 16];

  __device__ Mixer(const uint2* all_weights, const uint2* all_bias) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int k = 0; k < CHANNELS / 16; ++k) {
      bias[k] = all_bias[4 * k + lane % 4];
      UNROLL for (int j = 0; j < CHANNELS / 8; ++j)
        weights[k][j] = all_weights[channel_of(j, lane / 4) * (CHANNELS / 4) + 4 * k + lane % 4];
    }
  }

  __device__ __forceinline__ void apply(uint2 (&x)[2][CHANNELS / 16]) const {
    float sums[CHANNELS / 2] = {};
    UNROLL for (int k = 0; k < CHANNELS / 16; ++k)
      UNROLL for (int j = 0; j < CHANNELS / 8; ++j)
        mma(sums + 4 * j, {x[0][k].x, x[1][k].x, x[0][k].y, x[1][k].y}, weights[k][j].x, weights[k][j].y);
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int r = 0; r < CHANNELS / 16; ++r) {
        const float* s = sums + 8 * r + 2 * row;
        const float2 low = unpack(bias[r].x), high = unpack(bias[r].y);
        x[row][r] = {pack(s[0] + low.x, s[1] + low.y), pack(s[4] + high.x, s[5] + high.y)};
      }
  }
};

// Adds a block's tables, (rows, 2, width), to the moments of `channels` from `first` on, wrapping round.
// The FP32 sums have a fixed order, so that runs repeat.
__device__ void add_moments(double* moments, int channels, int first, const float* tables, int rows, int width) {
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * width; i += blockDim.x) {
    float sum = 0;
#pragma unroll 16
    for (int row = 0; row < rows; ++row) sum += tables[row * 2 * width + i];
    atomicAdd(moments + i / width * channels + (first + i % width) % channels, double(sum));
  }
}
