// The first and the last convolution of the U, which are too thin for a tiled one. The compiler is given C.
// A warp takes 16 voxels at a time straight from memory, and keeps all the weights in registers. Rows and columns of the
// weights are taken in an order that gives each thread runs of four channels. Both run backwards, so that they meet
// their neighbours at the end of the tensor that is in the cache.

constexpr int THREADS = 256, WARPS = THREADS / 32;

struct Stem {
  const unsigned short *bordered, *weights;  // (X + 2, Y + 2, Z + 2) and (C, 27)
  uint2* output;
  double* moments;
  int X, Y, Z;
};

extern "C" __global__ __launch_bounds__(THREADS) void stem(const Stem a) {
  SHARED_CELLS(cells);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, quarter = lane % 4;
  int reach[8];
  unsigned weights[4][C / 8] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    const int tap = i / 2 * 8 + 2 * quarter + i % 2;
    reach[i] = tap < 27 ? (tap / 9 * (a.Y + 2) + tap / 3 % 3) * (a.Z + 2) + tap % 3 : 0;
    UNROLL for (int j = 0; j < C / 8; ++j)
      if (tap < 27) weights[i / 2][j] |= unsigned(a.weights[channel_of(j, lane / 4) * 27 + tap]) << i % 2 * 16;
  }
  Tally tallies[C / 16];
  for (int line = a.X * a.Y - 1 - (blockIdx.x * WARPS + warp); line >= 0; line -= gridDim.x * WARPS) {
    const unsigned short* corner = a.bordered + (line / a.Y * (a.Y + 2) + line % a.Y) * (a.Z + 2);
    for (int z = lane / 4; z < a.Z + lane / 4; z += 16) {
      float sums[C / 2] = {};
      const unsigned short *low = corner + min(z, a.Z - 1), *high = corner + min(z + 8, a.Z - 1);
      const auto pair = [&](const unsigned short* at, int k) { return at[reach[2 * k]] | unsigned(at[reach[2 * k + 1]]) << 16; };
      UNROLL for (int k = 0; k < 4; k += 2) {
        const uint4 taps = {pair(low, k), pair(high, k), pair(low, k + 1), pair(high, k + 1)};
        UNROLL for (int j = 0; j < C / 8; ++j) mma(sums + 4 * j, taps, weights[k][j], weights[k + 1][j]);
      }
      UNROLL for (int row = 0; row < 2; ++row)
        UNROLL for (int r = 0; r < C / 16; ++r) {
          const float* s = sums + 8 * r + 2 * row;
          if (z + 8 * row < a.Z)
            a.output[(line * a.Z + z + 8 * row) * (C / 4) + 4 * r + quarter] = tallies[r].count(s[0], s[1], s[4], s[5]);
        }
    }
  }
  float* const tables = reinterpret_cast<float*>(cells);
  UNROLL for (int r = 0; r < C / 16; ++r) tallies[r].store(tables + warp * 2 * C + 16 * r, C);
  add_moments(a.moments, C, 0, tables, WARPS, C);
}

struct Head {
  uint2* values;               // changed in place
  const uint2 *weights, *bias;  // (C, C) and (C)
  int voxels;
};

extern "C" __global__ __launch_bounds__(THREADS) void head(const Head a) {
  const int lane = threadIdx.x % 32, quarter = lane % 4;
  const Mixer<C> mixer(a.weights, a.bias);
  for (int first = ((a.voxels - 1) / 16 - (blockIdx.x * WARPS + threadIdx.x / 32)) * 16; first >= 0; first -= gridDim.x * WARPS * 16) {
    const int voxel = first + lane / 4;
    uint2 x[2][C / 16] = {};
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int k = 0; k < C / 16; ++k)
        if (voxel + 8 * row < a.voxels) x[row][k] = a.values[(voxel + 8 * row) * (C / 4) + 4 * k + quarter];
    mixer.apply(x);
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int k = 0; k < C / 16; ++k)
        if (voxel + 8 * row < a.voxels) a.values[(voxel + 8 * row) * (C / 4) + 4 * k + quarter] = x[row][k];
  }
}
