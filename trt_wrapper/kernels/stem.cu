// A 3x3x3 convolution of stride 1 from one channel, with its bias and moments. The compiler is given OUTPUTS.
//
// The 27 taps, padded to 32, are the inner axis of a matrix product. A warp gathers them for 16 voxels at a time, straight
// from memory, and keeps all the weights in registers. It runs backwards, so that the next kernel finds the start of the
// result in the cache.
//
// The image is FP32, and is multiplied as two FP16 terms: its rounded value, and the rest. One alone would lose up to
// half a Hounsfield unit, and the same in every window that overlaps a voxel, so that no blend would average it away.

constexpr int THREADS = 256, WARPS = THREADS / 32, TAPS = 27;

struct StemArguments {
  const float* bordered;           // (X + 2, Y + 2, Z + 2)
  const unsigned short* weights;   // (OUTPUTS, TAPS)
  const Four* bias;                // may be null
  uint2* output;
  double* moments;                 // may be null
  int X, Y, Z;
};

// Two taps, each as the sum of two FP16 terms.
struct Terms {
  unsigned rounded, rest;

  __device__ static Terms of(float first, float second) {
    const unsigned rounded = cvt_f16x2(first, second);
    const float2 kept = cvt_f32(rounded);
    return {rounded, cvt_f16x2(first - kept.x, second - kept.y)};
  }
};

extern "C" __global__ __launch_bounds__(THREADS) void convolve(const StemArguments a) {
  SHARED_CELLS(cells);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, quarter = lane % 4;

  // A thread has eight of the taps, in four pairs.
  int tap_offsets[8];
  unsigned weights[4][OUTPUTS / 8] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    const int tap = i / 2 * 8 + 2 * quarter + i % 2;
    tap_offsets[i] = tap < TAPS ? (tap / 9 * (a.Y + 2) + tap / 3 % 3) * (a.Z + 2) + tap % 3 : 0;
    UNROLL for (int j = 0; j < OUTPUTS / 8; ++j)
      if (tap < TAPS) weights[i / 2][j] |= unsigned(a.weights[channel_of(j, lane / 4) * TAPS + tap]) << i % 2 * 16;
  }
  const auto gather = [&](const float* corner, int pair) {
    return Terms::of(corner[tap_offsets[2 * pair]], corner[tap_offsets[2 * pair + 1]]);
  };

  RunMoments moments[OUTPUTS / 16];
  for (int line = a.X * a.Y - 1 - (blockIdx.x * WARPS + warp); line >= 0; line -= gridDim.x * WARPS) {
    const float* corner = a.bordered + (line / a.Y * (a.Y + 2) + line % a.Y) * (a.Z + 2);
    for (int z = lane / 4; z < a.Z + lane / 4; z += 16) {
      float sums[OUTPUTS / 2] = {};
      const float *upper = corner + min(z, a.Z - 1), *lower = corner + min(z + 8, a.Z - 1);
      UNROLL for (int k = 0; k < 4; k += 2) {
        const Terms t[4] = {gather(upper, k), gather(lower, k), gather(upper, k + 1), gather(lower, k + 1)};
        const uint4 rounded = {t[0].rounded, t[1].rounded, t[2].rounded, t[3].rounded};
        const uint4 rest = {t[0].rest, t[1].rest, t[2].rest, t[3].rest};
        UNROLL for (int j = 0; j < OUTPUTS / 8; ++j) {
          mma_sync(sums + 4 * j, rest, weights[k][j], weights[k + 1][j]);
          mma_sync(sums + 4 * j, rounded, weights[k][j], weights[k + 1][j]);
        }
      }
      UNROLL for (int row = 0; row < 2; ++row)
        UNROLL for (int run = 0; run < OUTPUTS / 16; ++run) {
          Four result = Four::of_product(sums + 8 * run, row);
          if (a.bias) result = result + a.bias[4 * run + quarter];
          if (z + 8 * row < a.Z)
            a.output[(line * a.Z + z + 8 * row) * (OUTPUTS / 4) + 4 * run + quarter] = moments[run].count(result);
        }
    }
  }
  if (!a.moments) return;
  float* const tables = reinterpret_cast<float*>(cells);
  UNROLL for (int run = 0; run < OUTPUTS / 16; ++run) moments[run].store(tables + warp * 2 * OUTPUTS + 16 * run, OUTPUTS);
  add_moments(a.moments, OUTPUTS, 0, tables, WARPS, OUTPUTS);
}
