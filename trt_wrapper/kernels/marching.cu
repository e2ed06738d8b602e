// A norm and leaky ReLU, a 3x3x3 convolution of stride 1, a residual sum and the result's moments, on sm_90a.
// docs/kernels.md has a diagram. The compiler is given these by marching.py:
//   INPUTS, OUTPUTS   the convolution's channels
//   GROUP             the outputs of one block
//   HEAD              a 1x1x1 convolution follows, in place of the moments
//   WINOGRAD          see below
//
// With few channels, a convolution as a matrix product is bound by fetching each voxel 27 times. Here a block keeps its
// weights in shared memory and marches along X over a tile of 8 x 16 voxels, so it fetches each plane once:
// - the nine taps within a plane are shifted views of the same shared memory;
// - the three taps along X stand side by side as 3 * GROUP output columns, which roll on by GROUP after each plane.
// One warpgroup, the producer, loads and normalises. Two consumers take turns: while one multiplies, the other stores.
//
// With WINOGRAD, X is taken by Winograd's F(2, 3), in two thirds of the products. From planes d0..d3 and taps g0..g2:
//   p = (d1 + d2)(g0 + g1 + g2) / 2,  q = (d2 - d1)(g0 - g1 + g2) / 2,  y0 = p + q + (d0 - d2) g0,  y1 = p - q + (d3 - d1) g2.

constexpr int TILE_Y = 8, TILE_Z = 16, PITCH = TILE_Z + 2, HALO = (TILE_Y + 2) * PITCH;
constexpr int WARPGROUP = 128, THREADS = 3 * WARPGROUP, CONSUMER_THREADS = 2 * WARPGROUP;
constexpr int COLUMNS = (WINOGRAD ? 4 : 3) * GROUP;

// A stage holds one plane's halo, as [cell of channels][voxel].
constexpr int STAGES = 3, CELLS = INPUTS / 8;
constexpr int CELL_STRIDE = HALO + 1;  // odd, which spreads the producer's stores over the banks
constexpr int STAGE_CELLS = CELLS * CELL_STRIDE, WEIGHT_CELLS = 9 * CELLS * COLUMNS;
static_assert(16 * (WEIGHT_CELLS + STAGES * (STAGE_CELLS + 1)) + INPUTS * sizeof(Affine) == SHARED_BYTES,
              "the launch provides another size");
constexpr int LOADERS = 120, VOXELS_AT_ONCE = LOADERS / CELLS, LOADS = HALO / VOXELS_AT_ONCE;
static_assert(VOXELS_AT_ONCE * CELLS == LOADERS && LOADS * VOXELS_AT_ONCE == HALO, "the loaders must cover a stage exactly");

// Consumer c may multiply once barrier TURN_BARRIER + c opens. Barrier 0 belongs to __syncthreads.
constexpr int TURN_BARRIER = 1;

// Winograd's producer holds three planes, so it takes registers from the consumers. Each starts with 168.
constexpr int CONSUMER_REGISTERS = HEAD ? 144 : 136, PRODUCER_REGISTERS = 3 * 168 - 2 * CONSUMER_REGISTERS;

// A consumer thread's share of one plane: two voxels of GROUP / 4 channels, in strips of pairs that are adjacent in memory.
constexpr int PLANE_SUMS = GROUP / 2, STRIP_PAIRS = GROUP % 16 ? 1 : 2, STRIPS = GROUP / 8 / STRIP_PAIRS;
struct alignas(4 * STRIP_PAIRS) Strip {
  unsigned pair[STRIP_PAIRS];
};

struct MarchingArguments {
  Input input;
  const uint4* weights;
  const Strip* residual;  // may be null, or the same as output
  Strip* output;
  double* moments;        // may be null
  const uint2 *head_weights, *head_bias;
  int X, Y, Z, block_planes;
};

struct Block {
  uint4 *weights, *stages;
  MBarrier *filled, *emptied;      // one of each for each stage
  Affine* affines;                 // one for each input channel
  int first, last, y, z, channel;  // it reads planes first..last, and writes those strictly between
};

__device__ void wait_for(MBarrier* barrier, int lap) {
  while (!mbarrier_try_wait(barrier, lap & 1)) {}
}

__device__ uint4 add_cells(const uint4& a, const uint4& b) {
  return {add_f16x2(a.x, b.x), add_f16x2(a.y, b.y), add_f16x2(a.z, b.z), add_f16x2(a.w, b.w)};
}

__device__ uint4 subtract_cells(const uint4& a, const uint4& b) {
  return {sub_f16x2(a.x, b.x), sub_f16x2(a.y, b.y), sub_f16x2(a.z, b.z), sub_f16x2(a.w, b.w)};
}

#if HEAD
// A 1x1x1 convolution of a warp's 16 voxels, with its weights in registers. A thread holds runs of two of the voxels.
struct Head {
  uint2 weights[OUTPUTS / 16][OUTPUTS / 8], bias[OUTPUTS / 16];

  __device__ Head(const uint2* all_weights, const uint2* all_bias) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int k = 0; k < OUTPUTS / 16; ++k) {
      bias[k] = all_bias[4 * k + lane % 4];
      UNROLL for (int j = 0; j < OUTPUTS / 8; ++j)
        weights[k][j] = all_weights[channel_of(j, lane / 4) * (OUTPUTS / 4) + 4 * k + lane % 4];
    }
  }

  __device__ __forceinline__ void apply(uint2 (&x)[2][OUTPUTS / 16]) const {
    float sums[OUTPUTS / 2] = {};
    UNROLL for (int k = 0; k < OUTPUTS / 16; ++k)
      UNROLL for (int j = 0; j < OUTPUTS / 8; ++j)
        mma_sync(sums + 4 * j, {x[0][k].x, x[1][k].x, x[0][k].y, x[1][k].y}, weights[k][j].x, weights[k][j].y);
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int run = 0; run < OUTPUTS / 16; ++run)
        x[row][run] = (Four::of_product(sums + 8 * run, row) + Four::of(bias[run])).run();
  }
};
#endif

// Loads each plane, normalises it and hands it to the consumers. A thread keeps to one cell of channels.
__device__ __forceinline__ void produce(const MarchingArguments& a, const Block& b) {
  const int cell = threadIdx.x % CELLS, voxel = threadIdx.x / CELLS;
  const uint4* const source = a.input.cell_of(8 * cell);
  const int stride = a.input.voxel_stride(8 * cell), plane_cells = a.Y * a.Z * stride;
  Affine affines[8];
  UNROLL for (int i = 0; i < 8; ++i) {
    affines[i] = b.affines[8 * cell + i];
    affines[i].slope = affines[0].slope;  // There are no registers for a slope of each channel's own.
  }
  int offsets[LOADS];  // negative outside the tensor
  UNROLL for (int i = 0; i < LOADS; ++i) {
    const int y = b.y - 1 + (voxel + i * VOXELS_AT_ONCE) / PITCH;
    const int z = b.z - 1 + (voxel + i * VOXELS_AT_ONCE) % PITCH;
    offsets[i] = y >= 0 && y < a.Y && z >= 0 && z < a.Z ? (y * a.Z + z) * stride : -1;
  }

  using Plane = uint4[LOADS];
  const auto read = [&](Plane& cells, int x) {
    const bool exists = x >= 0 && x < a.X;
    const uint4* plane = source + (exists ? x : 0) * plane_cells;
    UNROLL for (int i = 0; i < LOADS; ++i) cells[i] = __ldg(plane + max(offsets[i], 0));
    // These variants have little time for a plane, and no registers to read ahead into.
    if ((WINOGRAD || GROUP < 48) && x >= 0 && x + 2 < a.X)
      UNROLL for (int i = 0; i < LOADS; ++i) prefetch_l2(plane + 2 * plane_cells + max(offsets[i], 0));
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const uint4 normalised = Eight::of(cells[i]).normalised(affines).cell();
      cells[i] = exists && offsets[i] >= 0 ? normalised : uint4{0, 0, 0, 0};
    }
  };
  int count = 0;
  const auto fill_stage = [&](auto value_of) {
    const int stage = count % STAGES, lap = count / STAGES;
    ++count;
    if (lap) wait_for(b.emptied + stage, lap - 1);
    UNROLL for (int i = 0; i < LOADS; ++i)
      b.stages[stage * STAGE_CELLS + cell * CELL_STRIDE + voxel + i * VOXELS_AT_ONCE] = value_of(i);
    fence_proxy_async();
    mbarrier_arrive(b.filled + stage);
  };

#if WINOGRAD
  Plane d0, d1, d2;
  read(d0, b.first);
  read(d1, b.first + 1);
  for (int x = b.first + 1; x < b.last; x += 2) {
    read(d2, x + 1);
    fill_stage([&](int i) { return add_cells(d1[i], d2[i]); });
    fill_stage([&](int i) { return subtract_cells(d2[i], d1[i]); });
    fill_stage([&](int i) { return subtract_cells(d0[i], d2[i]); });
    Plane d3;
    read(d3, x + 2);
    fill_stage([&](int i) { return subtract_cells(d3[i], d1[i]); });
    UNROLL for (int i = 0; i < LOADS; ++i) {
      d0[i] = d2[i];
      d1[i] = d3[i];
    }
  }
#else
  for (int x = b.first; x <= b.last; ++x) {
    Plane cells;
    read(cells, x);
    fill_stage([&](int i) { return cells[i]; });
  }
#endif
}

// Multiplies and stores one half of the tile, 8 x 8 voxels. `consumer` is 0 or 1.
__device__ __forceinline__ void consume(const MarchingArguments& a, const Block& b, int consumer) {
  const int lane = threadIdx.x % 32, quarter = lane % 4;
  const int y = b.y + threadIdx.x / 32 % 4 * 2, z = b.z + 8 * consumer + lane / 4;
  constexpr int VOXEL_STRIPS = OUTPUTS / 2 / STRIP_PAIRS;
  float total[GROUP / 4] = {}, square[GROUP / 4] = {};
  // ptxas turns plain moves of the sums into renamings, and then runs the products one at a time. It cannot see this 0.
  const float zero = a.input.first.norm.eps * 0;
#if HEAD
  static_assert(GROUP == OUTPUTS && STRIP_PAIRS == 2, "a warp must hold all the channels of its voxels");
  const Head head(a.head_weights, a.head_bias);
#endif
  const int own_turn = TURN_BARRIER + consumer, others_turn = TURN_BARRIER + 1 - consumer;
  if (consumer == 1) bar_arrive<CONSUMER_THREADS>(others_turn);

  int count = 0;
  // Adds the next stage's products with the weights from `column` on, when it is this consumer's turn.
  const auto multiply = [&](auto& sums, int column, bool is_last) {
    const int stage = count % STAGES, lap = count / STAGES;
    ++count;
    const auto voxels = matrix_descriptor(b.stages + stage * STAGE_CELLS + 8 * consumer, CELL_STRIDE, PITCH);
    const auto weights = matrix_descriptor(b.weights + column, COLUMNS, 8);
    wait_for(b.filled + stage, lap);
    __syncwarp();
    bar_sync<CONSUMER_THREADS>(own_turn);
    fence_registers(sums);
    wgmma_fence();
    UNROLL for (int tap = 0; tap < 9; ++tap)
      UNROLL for (int cell = 0; cell < CELLS; cell += 2)
        wgmma_mma_async(sums, voxels + cell * CELL_STRIDE + tap / 3 * PITCH + tap % 3, weights + (tap * CELLS + cell) * COLUMNS);
    wgmma_commit_group();
    if (consumer == 0 || !is_last) bar_arrive<CONSUMER_THREADS>(others_turn);
    wgmma_wait_group<0>();
    fence_registers(sums);
    if (lane == 0) mbarrier_arrive(b.emptied + stage);
  };

  using Strips = Strip[2][STRIPS];
  const auto writes = [&](int x, int row) { return x > b.first && x < b.last && y + row < a.Y && z < a.Z; };
  const auto place = [&](int x, int row) {
    return ((x * a.Y + y + row) * a.Z + z) * VOXEL_STRIPS + b.channel / 2 / STRIP_PAIRS + quarter;
  };
  const auto read_residual = [&](Strips& strips, int x) {
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int s = 0; s < STRIPS; ++s)
        strips[row][s] = a.residual && writes(x, row) ? a.residual[place(x, row) + 4 * s] : Strip{};
  };
  // Adds the sums to the residual in `strips`, and stores them as plane x.
  const auto store = [&](Strips& strips, const float* sums, int x) {
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int j = 0; j < STRIPS * STRIP_PAIRS; ++j) {
        unsigned& pair = strips[row][j / STRIP_PAIRS].pair[j % STRIP_PAIRS];
        const float2 residual = cvt_f32(pair);
        pair = cvt_f16x2(sums[4 * j + 2 * row] + residual.x, sums[4 * j + 2 * row + 1] + residual.y);
      }
#if HEAD
    head.apply(reinterpret_cast<uint2(&)[2][STRIPS]>(strips));
#endif
    UNROLL for (int row = 0; row < 2; ++row) {
      if (!writes(x, row)) continue;
      UNROLL for (int j = 0; j < STRIPS * STRIP_PAIRS; ++j) {
        const float2 v = cvt_f32(strips[row][j / STRIP_PAIRS].pair[j % STRIP_PAIRS]);
        total[2 * j] += v.x;
        total[2 * j + 1] += v.y;
        square[2 * j] += v.x * v.x;
        square[2 * j + 1] += v.y * v.y;
      }
      UNROLL for (int s = 0; s < STRIPS; ++s) a.output[place(x, row) + 4 * s] = strips[row][s];
    }
  };

#if WINOGRAD
  for (int x = b.first + 1; x < b.last; x += 2) {
    Strips first, second;
    read_residual(first, x);
    read_residual(second, x + 1);
    float p[PLANE_SUMS], q[PLANE_SUMS];
    UNROLL for (int i = 0; i < PLANE_SUMS; ++i) p[i] = q[i] = zero;
    multiply(p, 0, false);
    multiply(q, GROUP, false);
    UNROLL for (int i = 0; i < PLANE_SUMS; ++i) {
      const float difference = p[i] - q[i];
      p[i] += q[i];
      q[i] = difference;
    }
    multiply(p, 2 * GROUP, false);
    store(first, p, x);
    multiply(q, 3 * GROUP, x + 2 >= b.last);
    store(second, q, x + 1);
  }
#else
  float sums[3 * PLANE_SUMS] = {};  // of the output planes x + 1, x and x - 1
  for (int x = b.first; x <= b.last; ++x) {
    Strips strips;
    read_residual(strips, x - 1);
    multiply(sums, 0, x == b.last);
    store(strips, sums + 2 * PLANE_SUMS, x - 1);
    UNROLL for (int i = 3 * PLANE_SUMS - 1; i >= 0; --i) sums[i] = i >= PLANE_SUMS ? sums[i - PLANE_SUMS] + zero : zero;
  }
#endif

  if (HEAD || !a.moments) return;
  constexpr int STRIP_CHANNELS = 2 * STRIP_PAIRS;
  UNROLL for (int i = 0; i < GROUP / 4; ++i) {
    const float warp_total = sum_over_rows(total[i]), warp_square = sum_over_rows(square[i]);
    const int c = b.channel + (i / STRIP_CHANNELS * 4 + quarter) * STRIP_CHANNELS + i % STRIP_CHANNELS;
    if (lane >= 4) continue;
    atomicAdd(a.moments + c, double(warp_total));
    atomicAdd(a.moments + OUTPUTS + c, double(warp_square));
  }
}

// The grid is (OUTPUTS / GROUP, tiles, stretches of X).
extern "C" __global__ __launch_bounds__(THREADS, 1) void convolve(const MarchingArguments a) {
  SHARED_CELLS(cells);
  const auto barriers = reinterpret_cast<MBarrier*>(cells + WEIGHT_CELLS + STAGES * STAGE_CELLS);
  const int tile = blockIdx.y, tiles_along_z = (a.Z + TILE_Z - 1) / TILE_Z, start = blockIdx.z * a.block_planes;
  const Block b = {cells, cells + WEIGHT_CELLS, barriers, barriers + STAGES, reinterpret_cast<Affine*>(barriers + 2 * STAGES),
                   start - 1, min(start + a.block_planes, a.X),
                   tile / tiles_along_z * TILE_Y, tile % tiles_along_z * TILE_Z, int(blockIdx.x) * GROUP};

  if (threadIdx.x < STAGES) {
    mbarrier_init(b.filled + threadIdx.x, LOADERS);
    mbarrier_init(b.emptied + threadIdx.x, CONSUMER_THREADS / 32);
  }
  if (threadIdx.x < INPUTS) b.affines[threadIdx.x] = a.input.affine(threadIdx.x, a.X * a.Y * a.Z);
#pragma unroll 7
  for (int i = threadIdx.x; i < WEIGHT_CELLS; i += THREADS) cells[i] = __ldg(a.weights + blockIdx.x * WEIGHT_CELLS + i);
  fence_proxy_async();
  __syncthreads();

  const int warpgroup = __shfl_sync(ALL_LANES, threadIdx.x / WARPGROUP, 0);  // tells the compiler that a warp agrees on it
  if (warpgroup) {
    if (WINOGRAD) setmaxnreg_dec<CONSUMER_REGISTERS>();
    consume(a, b, warpgroup - 1);
  } else {
    if (WINOGRAD) setmaxnreg_inc<PRODUCER_REGISTERS>();
    if (threadIdx.x < LOADERS) produce(a, b);
  }
}
