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

// Adds a block's tables, (rows, 2, width), to moments of `channels`. In a fixed order, so that runs repeat.
__device__ void add_moments(double* moments, int channels, const float* tables, int rows, int width) {
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * width; i += blockDim.x) {
    float sum = 0;
#pragma unroll 16
    for (int row = 0; row < rows; ++row) sum += tables[row * 2 * width + i];
    atomicAdd(moments + i / width * channels + i % width, double(sum));
  }
}
