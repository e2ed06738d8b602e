// A norm, a 3x3x3 convolution of any of the U's three kinds, a residual sum and the result's moments, on sm_80 and later.
// The compiler is given KIND, N (a block's output channels), TX (its planes), and HOPPER, for wgmma in place of mma.sync.
//
// Four warps make TX x 8 x 8 voxels. For each 16 input channels they fetch the voxels around the tile once, normalise
// them in place, and take the taps as shifted views. A step is one tap of the YZ plane with its three taps along X.
// Several blocks share a multiprocessor, so one multiplies while another fetches or stores.
//
// With stride 2, a voxel of the finer grid meets one tap of an axis if its index is even, and two if it is odd. So the
// nine steps fall into four phases of Y and Z. Going down, each phase fetches its own voxels. Going up, each has a block.
// With PAIRS, an output voxel is two neighbours along Z, so that whole lines are stored. Then only the odd phase of Z is left.

constexpr int SAME = 0, DOWN = 1, UP = 2, THREADS = 128, RING = 4, AHEAD = RING - 2;
constexpr int PLANES = KIND == SAME ? TX + 2 : KIND == DOWN ? 2 * TX + 1 : TX / 2 + 1, SIDE = KIND == SAME ? 10 : 9;
constexpr int HALOS = 2 + KIND;  // as many as RING steps in a row can need

// A halo is [2 cells of channels][voxel], padded so that neighbouring lanes store to different banks.
constexpr int CHUNK_CELLS = (PLANES * SIDE * SIDE + 3) / 8 * 8 + 4, HALO_CELLS = 2 * CHUNK_CELLS;
constexpr int STEP_CELLS = 3 * 2 * N;  // [tap along X][2 cells of channels][column]
static_assert(16 * (RING * STEP_CELLS + HALOS * HALO_CELLS) == FIXED_BYTES, "the launch provides another size");

struct Arguments {
  Norm norm;
  const uint4 *input, *weights;
  const uint2* skip;  // may be null, or the same as output
  uint2* output;
  double* moments;    // may be null
  float4* partial;    // if not null, all that is written: FP32 sums over this slice of the input's channels
  int X, Y, Z, C, out_X, out_Y, out_Z, out_C;
};

// The halo's plane that output plane m takes through tap t, or -1.
__device__ constexpr int plane_of(int m, int t) {
  return KIND == SAME ? m + t : KIND == DOWN ? 2 * m + t : m % 2 == t % 2 ? -1 : m / 2 + (t == 0);
}

struct Step {
  int chunk, tap, halo = 0, slot = 0;

  __device__ int odd_y() const { return 0x18F >> tap & 1; }
  __device__ int odd_z() const { return 0x03F >> tap & 1; }
  __device__ int shift() const {
    return KIND == SAME ? tap / 3 * SIDE + tap % 3 : (0x10C >> tap & 1) * SIDE + (0x02A >> tap & 1);
  }
  // Going down, all the channels of the odd rows come before any of the even ones, so that the cache can hold them.
  __device__ void advance(int first_tap, int end_tap, int first_chunk, int end_chunk) {
    if (KIND == DOWN && tap == 3) tap = 7;
    else if (KIND == DOWN && tap == 6) tap = 4, ++chunk;
    else if (++tap == end_tap) {
      tap = first_tap;
      if (++chunk == end_chunk && KIND == DOWN) tap = 4, chunk = first_chunk;
    }
    if (!shift()) halo = halo + 1 == HALOS ? 0 : halo + 1;
    slot = (slot + 1) % RING;
  }
};

// Calls visit(cell of the halo, cell of the input, whether that exists) for this thread's share of a step's halo.
template <class Visit> __device__ __forceinline__ void over_halo(const Arguments& a, int3 tile, const Step& s, Visit visit) {
  const int half = threadIdx.x % 2, cells = a.C / 8, plane_cells = a.Y * a.Z * cells;
  const int x = KIND == SAME ? tile.x - 1 : KIND == DOWN ? 2 * tile.x - 1 : tile.x / 2;
#pragma unroll 1
  for (int v = threadIdx.x / 2; v < SIDE * SIDE; v += THREADS / 2) {
    int y = tile.y + v / SIDE, z = tile.z + v % SIDE;
    if (KIND != SAME && (v / SIDE == 8 + s.odd_y() || v % SIDE == 8 + s.odd_z())) continue;
    if (KIND == SAME) --y, --z;
    if (KIND == DOWN) y = 2 * y - s.odd_y(), z = 2 * z - s.odd_z();
    const bool inside = y >= 0 && y < a.Y && z >= 0 && z < a.Z;
    const int source = ((x * a.Y + y) * a.Z + z) * cells + 2 * s.chunk + half;
    UNROLL for (int p = 0; p < PLANES; ++p)
      visit(s.halo * HALO_CELLS + half * CHUNK_CELLS + p * SIDE * SIDE + v, source + p * plane_cells,
            inside && x + p >= 0 && x + p < a.X);
  }
}

__device__ __forceinline__ void multiply(float (&sums)[TX][N / 2], const uint4* voxels, const uint4* weights) {
#if HOPPER
  const Matrix a = describe(voxels, CHUNK_CELLS, SIDE), b = describe(weights, N, 8);
  begin_products();
  UNROLL for (int t = 0; t < 3; ++t)
    UNROLL for (int m = 0; m < TX; ++m)
      if (plane_of(m, t) >= 0) wgmma(sums[m], a + plane_of(m, t) * SIDE * SIDE, b + t * 2 * N);
  commit_products();
#else
  const int lane = threadIdx.x % 32;
  voxels += lane / 16 * CHUNK_CELLS + (threadIdx.x / 32 * 2 + lane / 8 % 2) * SIDE + lane % 8;
  weights += lane / 8 % 2 * N + lane / 16 * 8 + lane % 8;
  uint4 a[PLANES];
  UNROLL for (int p = 0; p < PLANES; ++p) a[p] = load_matrices(voxels + p * SIDE * SIDE);
  UNROLL for (int t = 0; t < 3; ++t)
    UNROLL for (int n = 0; n < N; n += 16) {
      const uint4 b = load_matrices(weights + t * 2 * N + n);
      UNROLL for (int m = 0; m < TX; ++m)
        if (plane_of(m, t) >= 0) {
          mma(sums[m] + n / 2, a[plane_of(m, t)], b.x, b.y);
          mma(sums[m] + n / 2 + 4, a[plane_of(m, t)], b.z, b.w);
        }
    }
#endif
}

// The grid is (phases * groups of N * tiles, slices of the input's channels).
extern "C" __global__ __launch_bounds__(THREADS, TX * N > 192 ? 2 : 3) void convolve(const Arguments a) {
  SHARED_CELLS(ring);
  uint4* const halos = ring + RING * STEP_CELLS;
  float2* const lines = reinterpret_cast<float2*>(halos + HALOS * HALO_CELLS);

  int rest = blockIdx.x;
  const auto take = [&](int count) { const int digit = rest % count; rest /= count; return digit; };
  const int phase = KIND == UP ? take(PAIRS ? 2 : 4) : 0, group = take(a.out_C / N);
  const int first_tap = 0x7640 >> 4 * phase & 15, end_tap = KIND == UP ? 0x9764 >> 4 * phase & 15 : 9;
  constexpr int SPREAD = KIND == UP ? 2 : 1, SPREAD_Z = PAIRS ? 1 : SPREAD;
  int3 tile;
  tile.z = 8 * take((a.out_Z / SPREAD_Z + 7) / 8), tile.y = 8 * take((a.out_Y / SPREAD + 7) / 8), tile.x = TX * rest;
  const int chunks = a.C / 16 / gridDim.y, first_chunk = blockIdx.y * chunks, end_chunk = first_chunk + chunks;

  Step ahead = {first_chunk, first_tap}, now = ahead;
  const auto fetch_step = [&] {
    if (ahead.chunk < end_chunk) {
      const uint4* weights = a.weights + ((group * (a.C / 16) + ahead.chunk) * 9 + ahead.tap) * STEP_CELLS + threadIdx.x;
      UNROLL for (int i = 0; i < STEP_CELLS; i += THREADS)
        if (i + THREADS <= STEP_CELLS || i + threadIdx.x < STEP_CELLS) fetch(ring + ahead.slot * STEP_CELLS + i + threadIdx.x, weights + i);
      if (!ahead.shift())
        over_halo(a, tile, ahead, [&](int cell, int source, bool real) { fetch(halos + cell, a.input + (real ? source : 0), real); });
      ahead.advance(first_tap, end_tap, first_chunk, end_chunk);
    }
    commit_fetches();
  };
#pragma unroll 1
  for (int i = 0; i < AHEAD; ++i) fetch_step();

  // A thread holds two rows of each plane, and of each 16 channels a run of four.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, runs = a.out_C / 4;
  const int y = (tile.y + 2 * warp) * SPREAD + (SPREAD > 1 ? now.odd_y() : 0);
  const int z = (tile.z + lane / 4) * SPREAD_Z + (SPREAD_Z > 1 ? now.odd_z() : 0);
  const int corner = ((tile.x * a.out_Y + y) * a.out_Z + z) * runs + group * N / 4 + lane % 4;
  const auto place = [&](int m, int row) { return corner + (m * a.out_Y + row * SPREAD) * a.out_Z * runs; };
  const auto exists = [&](int m, int row) { return tile.x + m < a.out_X && y + row * SPREAD < a.out_Y && z < a.out_Z; };
  if (a.skip && lane % 4 < 3)
    UNROLL for (int i = 0; i < 2 * TX; ++i)
      if (exists(i / 2, i % 2)) prefetch(a.skip + place(i / 2, i % 2) + lane % 4 * (N / 12 - 1));

  const bool normalises = KIND == SAME && a.norm.moments;
  if (normalises) {
    for (int c = threadIdx.x; c < 16 * chunks; c += THREADS) lines[c] = a.norm.line(16 * first_chunk + c, a.C, a.X * a.Y * a.Z);
    __syncthreads();
  }

  float sums[TX][N / 2] = {};
#pragma unroll 1
  for (; now.chunk < end_chunk; now.advance(first_tap, end_tap, first_chunk, end_chunk)) {
    await_fetches<AHEAD - 1>();
    if (normalises && !now.shift()) {
      float2 own[8];
      UNROLL for (int i = 0; i < 8; ++i) own[i] = lines[16 * (now.chunk - first_chunk) + threadIdx.x % 2 * 8 + i];
      over_halo(a, tile, now, [&](int cell, int, bool real) {
        const uint4 made = Eight::of(halos[cell]).normalised(a.norm, own).cell();
        if (real) halos[cell] = made;
      });
    }
#if HOPPER
    publish();
    await_products<1>();
#endif
    __syncthreads();  // This step's cells are in, and those of the step before the last are free.
    multiply(sums, halos + now.halo * HALO_CELLS + now.shift(), ring + now.slot * STEP_CELLS);
    fetch_step();
  }
#if HOPPER
  await_products<0>();
  UNROLL for (int m = 0; m < TX; ++m) pin(sums[m]);
#endif

  if (a.partial) {
    float4* const slice = a.partial + blockIdx.y * a.out_X * a.out_Y * a.out_Z * runs;
    UNROLL for (int i = 0; i < 2 * TX; ++i)
      UNROLL for (int r = 0; r < N / 16; ++r) {
        const float* s = sums[i / 2] + 8 * r + i % 2 * 2;
        if (exists(i / 2, i % 2)) slice[place(i / 2, i % 2) + 4 * r] = {s[0], s[1], s[4], s[5]};
      }
    return;
  }
  __syncthreads();
  float* const tables = reinterpret_cast<float*>(ring);
  UNROLL for (int r = 0; r < N / 16; ++r) {
    uint2 skips[2 * TX] = {};
    UNROLL for (int i = 0; i < 2 * TX; ++i)
      if (a.skip && exists(i / 2, i % 2)) skips[i] = a.skip[place(i / 2, i % 2) + 4 * r];
    Tally tally;
    UNROLL for (int i = 0; i < 2 * TX; ++i) {
      const float* s = sums[i / 2] + 8 * r + i % 2 * 2;
      const float2 low = unpack(skips[i].x), high = unpack(skips[i].y);
      if (exists(i / 2, i % 2))
        a.output[place(i / 2, i % 2) + 4 * r] = tally.count(s[0] + low.x, s[1] + low.y, s[4] + high.x, s[5] + high.y);
    }
    if (a.moments) tally.store(tables + warp * 2 * N + 16 * r, N);
  }
  if (a.moments) add_moments(a.moments, a.out_C >> PAIRS, group * N, tables, THREADS / 32, N);
}
