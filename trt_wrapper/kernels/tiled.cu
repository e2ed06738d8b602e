// A norm and activation, a 3x3x3 convolution, a bias, a residual sum and the result's moments, on sm_80 and later.
// docs/kernels.md has a diagram. The compiler is given these by tiled.py:
//   KIND         SAME (stride 1), DOWN (stride 2) or UP (transposed, stride 2)
//   COLUMNS      a block's output channels
//   TILE_X       its planes
//   HOPPER       wgmma in place of mma.sync
//   PAIRS        going up, an output voxel is two neighbours along Z, so that whole cache lines are stored
//   BIAS         whether there is one
//   TAP_ORDER    the (y, z) tap of each step
//
// Four warps make TILE_X x 8 x 8 voxels. For each chunk of 16 input channels they fetch the halo, the voxels around the
// tile, and normalise it in place. A step multiplies one tap of the YZ plane, with its three taps along X, by a shifted
// view of that halo. Several blocks share a multiprocessor, so one multiplies while another fetches or stores.
//
// With stride 2, a voxel of the finer grid meets one tap of an axis if its index is even, and two if it is odd. So the
// nine steps fall into four phases of Y and Z. Going down, each phase fetches its own halo. Going up, each has a block.

constexpr int SAME = 0, DOWN = 1, UP = 2;
constexpr int THREADS = 128, STEPS = 9;
constexpr int WEIGHT_SLOTS = 4, STEPS_AHEAD = WEIGHT_SLOTS - 2;
constexpr int HALO_SLOTS = 2 + KIND;  // as many as WEIGHT_SLOTS steps in a row can need
constexpr int PLANES = KIND == SAME ? TILE_X + 2 : KIND == DOWN ? 2 * TILE_X + 1 : TILE_X / 2 + 1;
constexpr int SIDE = KIND == SAME ? 10 : 9;

// A halo is [2 cells of channels][voxel], padded so that neighbouring lanes store to different banks.
constexpr int HALF_HALO_CELLS = (PLANES * SIDE * SIDE + 3) / 8 * 8 + 4, HALO_CELLS = 2 * HALF_HALO_CELLS;
constexpr int STEP_CELLS = 3 * 2 * COLUMNS;  // a step's weights: [tap along X][2 cells of channels][column]
static_assert(16 * (WEIGHT_SLOTS * STEP_CELLS + HALO_SLOTS * HALO_CELLS) == FIXED_BYTES, "the launch provides another size");

// The steps whose tap along an axis is `tap`, one bit each.
constexpr int AXIS_Y = 0, AXIS_Z = 1;
constexpr int steps_with(int axis, int tap) {
  constexpr int taps[STEPS][2] = TAP_ORDER;
  int steps = 0;
  for (int step = 0; step < STEPS; ++step) steps |= (taps[step][axis] == tap) << step;
  return steps;
}

// With stride 2, the middle tap meets the even voxels. Of the other two, FAR_TAP reads the halo one voxel further on.
constexpr int FAR_TAP = KIND == DOWN ? 2 : 0;
constexpr int ODD_Y_STEPS = ~steps_with(AXIS_Y, 1), ODD_Z_STEPS = ~steps_with(AXIS_Z, 1);
constexpr int FAR_Y_STEPS = steps_with(AXIS_Y, FAR_TAP), FAR_Z_STEPS = steps_with(AXIS_Z, FAR_TAP);

// The phases come in the order (odd, odd), (odd, even), (even, odd), (even, even), and have 4, 2, 2 and 1 steps.
constexpr int first_step_of(int phase) { return phase == 0 ? 0 : phase == 4 ? STEPS : 2 + 2 * phase; }
constexpr int FIRST_EVEN_Y_STEP = first_step_of(2);

struct TiledArguments {
  Input input;
  const uint4* weights;
  const Four* bias;
  const uint2* residual;  // may be null, or the same as output
  uint2* output;
  double* moments;        // may be null
  Four* partial;          // if not null, all that is written: FP32 sums over this slice of the input's channels
  int X, Y, Z, out_X, out_Y, out_Z, out_channels;
};

// The halo's plane that output plane `plane` takes through `tap` along X, or -1.
constexpr int halo_plane(int plane, int tap) {
  if (KIND == SAME) return plane + tap;
  if (KIND == DOWN) return 2 * plane + tap;
  return plane % 2 == tap % 2 ? -1 : plane / 2 + (tap == 0);
}

// The norms of one cell's channels, aligned for wide loads.
struct alignas(16) CellAffines {
  Affine channels[8];
};

// The steps and the chunks that a block works through.
struct Work {
  int first_step, end_step, first_chunk, end_chunk;
};

// A place in that work, with the slots of shared memory that it uses.
struct Cursor {
  int chunk, step, halo_slot = 0, weight_slot = 0;

  __device__ int odd_y() const { return ODD_Y_STEPS >> step & 1; }
  __device__ int odd_z() const { return ODD_Z_STEPS >> step & 1; }

  // Where this step's view starts in the halo, in voxels.
  __device__ int shift() const {
    if (KIND == SAME) return step / 3 * SIDE + step % 3;
    return (FAR_Y_STEPS >> step & 1) * SIDE + (FAR_Z_STEPS >> step & 1);
  }
  __device__ bool starts_halo() const { return shift() == 0; }

  __device__ void advance(const Work& work) {
    ++step;
    if (KIND != DOWN && step == work.end_step) {
      step = work.first_step;
      ++chunk;
    }
    // Going down, all the chunks of the odd rows come before any of the even ones, so that the cache can hold them.
    if (KIND == DOWN && step == FIRST_EVEN_Y_STEP) {
      if (++chunk == work.end_chunk) chunk = work.first_chunk;
      else step = 0;
    }
    if (KIND == DOWN && step == STEPS) {
      step = FIRST_EVEN_Y_STEP;
      ++chunk;
    }
    if (starts_halo()) halo_slot = halo_slot + 1 == HALO_SLOTS ? 0 : halo_slot + 1;
    weight_slot = (weight_slot + 1) % WEIGHT_SLOTS;
  }
};

// Calls visit(cell among the halos, voxel of the input, whether that exists) for this thread's share of a step's halo.
template <class Visit>
__device__ __forceinline__ void for_halo(const TiledArguments& a, int3 tile, const Cursor& at, Visit visit) {
  const int first_cell = at.halo_slot * HALO_CELLS + threadIdx.x % 2 * HALF_HALO_CELLS;
  const int x = KIND == SAME ? tile.x - 1 : KIND == DOWN ? 2 * tile.x - 1 : tile.x / 2;
#pragma unroll 1
  for (int v = threadIdx.x / 2; v < SIDE * SIDE; v += THREADS / 2) {
    if (KIND != SAME && (v / SIDE == 8 + at.odd_y() || v % SIDE == 8 + at.odd_z())) continue;
    int y = tile.y + v / SIDE, z = tile.z + v % SIDE;
    if (KIND == SAME) y -= 1, z -= 1;
    if (KIND == DOWN) y = 2 * y - at.odd_y(), z = 2 * z - at.odd_z();
    const bool inside = y >= 0 && y < a.Y && z >= 0 && z < a.Z;
    const int voxel = (x * a.Y + y) * a.Z + z;
    UNROLL for (int p = 0; p < PLANES; ++p)
      visit(first_cell + p * SIDE * SIDE + v, voxel + p * a.Y * a.Z, inside && x + p >= 0 && x + p < a.X);
  }
}

// Adds one step's products to the sums.
__device__ __forceinline__ void multiply(float (&sums)[TILE_X][COLUMNS / 2], const uint4* voxels, const uint4* weights) {
#if HOPPER
  const auto a = matrix_descriptor(voxels, HALF_HALO_CELLS, SIDE), b = matrix_descriptor(weights, COLUMNS, 8);
  wgmma_fence();
  UNROLL for (int tap = 0; tap < 3; ++tap)
    UNROLL for (int plane = 0; plane < TILE_X; ++plane)
      if (halo_plane(plane, tap) >= 0)
        wgmma_mma_async(sums[plane], a + halo_plane(plane, tap) * SIDE * SIDE, b + tap * 2 * COLUMNS);
  wgmma_commit_group();
#else
  const int lane = threadIdx.x % 32;
  voxels += lane / 16 * HALF_HALO_CELLS + (threadIdx.x / 32 * 2 + lane / 8 % 2) * SIDE + lane % 8;
  weights += lane / 8 % 2 * COLUMNS + lane / 16 * 8 + lane % 8;
  uint4 a[PLANES];
  UNROLL for (int p = 0; p < PLANES; ++p) a[p] = ldmatrix_x4(voxels + p * SIDE * SIDE);
  UNROLL for (int tap = 0; tap < 3; ++tap)
    UNROLL for (int column = 0; column < COLUMNS; column += 16) {
      const uint4 b = ldmatrix_x4(weights + tap * 2 * COLUMNS + column);
      UNROLL for (int plane = 0; plane < TILE_X; ++plane)
        if (halo_plane(plane, tap) >= 0) {
          mma_sync(sums[plane] + column / 2, a[halo_plane(plane, tap)], b.x, b.y);
          mma_sync(sums[plane] + column / 2 + 4, a[halo_plane(plane, tap)], b.z, b.w);
        }
    }
#endif
}

constexpr int BLOCKS_PER_MULTIPROCESSOR = TILE_X * COLUMNS > 192 ? 2 : 3;  // as the sums' registers allow

// The grid is (phases * groups of COLUMNS * tiles, slices of the input's channels).
extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR) void convolve(const TiledArguments a) {
  SHARED_CELLS(weight_slots);
  uint4* const halos = weight_slots + WEIGHT_SLOTS * STEP_CELLS;
  Affine* const affines = reinterpret_cast<Affine*>(halos + HALO_SLOTS * HALO_CELLS);

  // Find this block's work.
  int rest = blockIdx.x;
  const auto next_digit = [&](int base) {
    const int digit = rest % base;
    rest /= base;
    return digit;
  };
  const int phase = KIND != UP ? 0 : PAIRS ? 2 * next_digit(2) : next_digit(4);  // pairs leave only the odd phases of Z
  const int group = next_digit(a.out_channels / COLUMNS);
  constexpr int SPREAD_Y = KIND == UP ? 2 : 1, SPREAD_Z = PAIRS ? 1 : SPREAD_Y;  // between a block's output voxels
  int3 tile;
  tile.z = 8 * next_digit((a.out_Z / SPREAD_Z + 7) / 8);
  tile.y = 8 * next_digit((a.out_Y / SPREAD_Y + 7) / 8);
  tile.x = TILE_X * rest;
  const int all_chunks = a.input.channels() / 16, chunks = all_chunks / gridDim.y, first_chunk = blockIdx.y * chunks;
  const Work work = {first_step_of(phase), KIND == UP ? first_step_of(phase + 1) : STEPS, first_chunk, first_chunk + chunks};

  // Start the first fetches.
  Cursor ahead = {work.first_chunk, work.first_step}, now = ahead;
  const auto fetch_step = [&] {
    if (ahead.chunk < work.end_chunk) {
      const uint4* weights = a.weights + ((group * all_chunks + ahead.chunk) * STEPS + ahead.step) * STEP_CELLS + threadIdx.x;
      UNROLL for (int i = 0; i < STEP_CELLS; i += THREADS)
        if (i + THREADS <= STEP_CELLS || i + threadIdx.x < STEP_CELLS)
          cp_async(weight_slots + ahead.weight_slot * STEP_CELLS + i + threadIdx.x, weights + i);
      if (ahead.starts_halo()) {
        const uint4* source = a.input.cell_of(16 * ahead.chunk) + threadIdx.x % 2;
        const int stride = a.input.voxel_stride(16 * ahead.chunk);
        for_halo(a, tile, ahead, [&](int cell, int voxel, bool exists) {
          cp_async(halos + cell, source + (exists ? voxel * stride : 0), exists);
        });
      }
      ahead.advance(work);
    }
    cp_async_commit_group();
  };
#pragma unroll 1
  for (int i = 0; i < STEPS_AHEAD; ++i) fetch_step();

  // A thread holds two rows of each plane, and of each 16 channels one run. Number those voxels 2 * plane + row.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, voxel_runs = a.out_channels / 4;
  const int y = (tile.y + 2 * warp) * SPREAD_Y + (SPREAD_Y > 1 ? now.odd_y() : 0);
  const int z = (tile.z + lane / 4) * SPREAD_Z + (SPREAD_Z > 1 ? now.odd_z() : 0);
  const int own_run = group * COLUMNS / 4 + lane % 4;
  const int corner = ((tile.x * a.out_Y + y) * a.out_Z + z) * voxel_runs + own_run;
  const auto place = [&](int i) { return corner + (i / 2 * a.out_Y + i % 2 * SPREAD_Y) * a.out_Z * voxel_runs; };
  const auto exists = [&](int i) { return tile.x + i / 2 < a.out_X && y + i % 2 * SPREAD_Y < a.out_Y && z < a.out_Z; };
  constexpr int PREFETCH_RUNS = 8;  // 64 bytes
  if (a.residual && lane % 4 * PREFETCH_RUNS < COLUMNS / 4)
    UNROLL for (int i = 0; i < 2 * TILE_X; ++i)
      if (exists(i)) prefetch_l2(a.residual + place(i) + lane % 4 * (PREFETCH_RUNS - 1));

  const bool has_norm = a.input.has_norm();
  if (has_norm) {
#pragma unroll 1
    for (int c = threadIdx.x; c < 16 * chunks; c += THREADS) affines[c] = a.input.affine(16 * first_chunk + c, a.X * a.Y * a.Z);
    __syncthreads();
  }

  // Multiply, while the steps ahead are fetched. (Sums that start from the bias, and not from 0, are 30% slower.)
  float sums[TILE_X][COLUMNS / 2] = {};
#pragma unroll 1
  for (; now.chunk < work.end_chunk; now.advance(work)) {
    cp_async_wait_group<STEPS_AHEAD - 1>();
    if (has_norm && now.starts_halo()) {
      const CellAffines own = reinterpret_cast<const CellAffines*>(affines)[2 * (now.chunk - first_chunk) + threadIdx.x % 2];
      for_halo(a, tile, now, [&](int cell, int, bool exists) {
        const uint4 normalised = Eight::of(halos[cell]).normalised(own.channels).cell();
        if (exists) halos[cell] = normalised;  // the padding stays 0
      });
    }
#if HOPPER
    fence_proxy_async();
    wgmma_wait_group<1>();
#endif
    __syncthreads();  // This step's cells are in, and those of the step before the last are free.
    multiply(sums, halos + now.halo_slot * HALO_CELLS + now.shift(), weight_slots + now.weight_slot * STEP_CELLS);
    fetch_step();
  }
#if HOPPER
  wgmma_wait_group<0>();
  UNROLL for (int plane = 0; plane < TILE_X; ++plane) fence_registers(sums[plane]);
#endif

  if (BIAS && blockIdx.y == 0)
    UNROLL for (int run = 0; run < COLUMNS / 16; ++run) {
      const Four bias = a.bias[own_run + 4 * run];
      UNROLL for (int plane = 0; plane < TILE_X; ++plane)
        UNROLL for (int i = 0; i < 8; ++i) sums[plane][8 * run + i] += bias.v[i / 4 * 2 + i % 2];
    }

  // Store.
  if (a.partial) {
    Four* const slice = a.partial + blockIdx.y * a.out_X * a.out_Y * a.out_Z * voxel_runs;
    UNROLL for (int i = 0; i < 2 * TILE_X; ++i)
      UNROLL for (int run = 0; run < COLUMNS / 16; ++run)
        if (exists(i)) slice[place(i) + 4 * run] = Four::of_product(sums[i / 2] + 8 * run, i % 2);
    return;
  }
  __syncthreads();
  float* const tables = reinterpret_cast<float*>(weight_slots);
  UNROLL for (int run = 0; run < COLUMNS / 16; ++run) {
    uint2 residuals[2 * TILE_X] = {};
    UNROLL for (int i = 0; i < 2 * TILE_X; ++i)
      if (a.residual && exists(i)) residuals[i] = a.residual[place(i) + 4 * run];
    RunMoments moments;
    UNROLL for (int i = 0; i < 2 * TILE_X; ++i) {
      const Four result = Four::of_product(sums[i / 2] + 8 * run, i % 2) + Four::of(residuals[i]);
      if (exists(i)) a.output[place(i) + 4 * run] = moments.count(result);
    }
    if (a.moments) moments.store(tables + warp * 2 * COLUMNS + 16 * run, COLUMNS);
  }
  if (a.moments) add_moments(a.moments, a.out_channels / (PAIRS ? 2 : 1), group * COLUMNS, tables, THREADS / 32, COLUMNS);
}
