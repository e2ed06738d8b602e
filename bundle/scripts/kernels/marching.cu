// Instance norm, leaky ReLU, a 3x3x3 convolution, a residual sum and the next norm's statistics in one pass, on sm_90a.
// The compiler is given C, the input's channels, and G, the outputs of one block.
// With HEAD, a 1x1x1 convolution follows in place of the statistics.
//
// With few channels, a convolution as a matrix product is bound by fetching each voxel 27 times. Here a block keeps its
// weights in shared memory and marches along X over a tile of 8 x 16 voxels, so it fetches each plane once:
// - the nine taps within a plane are shifted views of the same shared memory;
// - the three taps along X stand side by side as 3 * G output columns, which roll on by G after each plane.
// One warpgroup loads and normalises. The other two take turns: while one multiplies, the other stores.

constexpr int TILE_Y = 8, TILE_Z = 16, PITCH = TILE_Z + 2, HALO = (TILE_Y + 2) * PITCH;
constexpr int STAGES = 3, THREADS = 384;

// A stage is [chunk of channels][voxel].
constexpr int CHUNKS = C / 8, CHUNK_CELLS = HALO + 1;  // odd, which spreads the loader's stores over the banks
constexpr int STAGE_CELLS = CHUNKS * CHUNK_CELLS, WEIGHT_CELLS = 9 * CHUNKS * 3 * G;
static_assert(16 * (WEIGHT_CELLS + STAGES * (STAGE_CELLS + 1)) <= SHARED_BYTES, "more than the launch provides");
constexpr int LOADERS = 120, AT_ONCE = LOADERS / CHUNKS, LOADS = HALO / AT_ONCE;
static_assert(AT_ONCE * CHUNKS == LOADERS && LOADS * AT_ONCE == HALO, "the loaders must cover a stage exactly");

// A thread's share of one plane: two voxels of G / 4 channels, in runs of RUN pairs that are adjacent in memory.
constexpr int SLOT = G / 2, RUN = G % 16 ? 1 : 2, RUNS = G / 8 / RUN;
struct alignas(4 * RUN) Run { unsigned pair[RUN]; };

struct Arguments {
  Norm norm;
  const uint4 *input, *weights;
  const Run* skip;              // may be null, or the same as output
  Run* output;
  double* moments;              // may be null
  const uint2 *head_weights, *head_bias;
  int X, Y, Z, planes;          // each block takes `planes` of X
};

__device__ void arrive(unsigned long long* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(barrier)) : "memory");
}

__device__ void await(unsigned long long* barrier, unsigned parity) {
  for (unsigned done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(address(barrier)), "r"(parity) : "memory");
}

struct Block {
  uint4 *weights, *stages;
  unsigned long long *filled, *emptied;
  int first, last, y, z, channel;  // it reads planes first..last, and writes those strictly between
};

__device__ __forceinline__ void load(const Arguments& a, const Block& b) {
  const int chunk = threadIdx.x % CHUNKS, voxel = threadIdx.x / CHUNKS;
  float2 lines[8];
  UNROLL for (int i = 0; i < 8; ++i) lines[i] = a.norm.line(8 * chunk + i, C, a.X * a.Y * a.Z);
  int offsets[LOADS];  // negative outside the tensor
  UNROLL for (int i = 0; i < LOADS; ++i) {
    const int y = b.y - 1 + (voxel + i * AT_ONCE) / PITCH, z = b.z - 1 + (voxel + i * AT_ONCE) % PITCH;
    offsets[i] = y >= 0 && y < a.Y && z >= 0 && z < a.Z ? (y * a.Z + z) * CHUNKS + chunk : -1;
  }

  for (int x = b.first; x <= b.last; ++x) {
    const int stage = (x - b.first) % STAGES, lap = (x - b.first) / STAGES;
    const bool real = x >= 0 && x < a.X;
    const uint4* plane = a.input + (real ? x : 0) * a.Y * a.Z * CHUNKS;
    uint4 cells[LOADS];
    UNROLL for (int i = 0; i < LOADS; ++i) cells[i] = __ldg(plane + max(offsets[i], 0));
    if (lap) await(b.emptied + stage, (lap - 1) & 1);
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const uint4 made = Eight::of(cells[i]).normalised(a.norm, lines).cell();
      b.stages[stage * STAGE_CELLS + chunk * CHUNK_CELLS + voxel + i * AT_ONCE] =
          real && offsets[i] >= 0 ? made : uint4{0, 0, 0, 0};
    }
    publish();
    arrive(b.filled + stage);
  }
}

__device__ __forceinline__ void convolve(const Arguments& a, const Block& b, int side) {
  const int lane = threadIdx.x % 32, quarter = lane % 4;
  const int y = b.y + threadIdx.x / 32 % 4 * 2, z = b.z + 8 * side + lane / 4;
  constexpr int VOXEL_RUNS = C / 2 / RUN;
  float sums[3 * SLOT] = {}, total[G / 4] = {}, square[G / 4] = {};
  // ptxas turns plain moves of the sums into renamings, and then runs the products one at a time. It cannot see this 0.
  const float zero = a.norm.eps * 0;
#if HEAD
  static_assert(G == C && RUN == 2, "a warp must hold all the channels of its voxels");
  const Mixer<C> mixer(a.head_weights, a.head_bias);
#endif
  if (side) asm volatile("bar.arrive 1, 256;");

  for (int x = b.first; x <= b.last; ++x) {
    const int stage = (x - b.first) % STAGES, lap = (x - b.first) / STAGES;
    const int place = (((x - 1) * a.Y + y) * a.Z + z) * VOXEL_RUNS + b.channel / 2 / RUN + quarter;
    const auto writes = [&](int row) { return x - 1 > b.first && y + row < a.Y && z < a.Z; };
    Run skips[2][RUNS] = {};
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int r = 0; r < RUNS; ++r)
        if (a.skip && writes(row)) skips[row][r] = a.skip[place + row * a.Z * VOXEL_RUNS + 4 * r];

    const auto voxels = describe(b.stages + stage * STAGE_CELLS + 8 * side, CHUNK_CELLS, PITCH);
    const auto weights = describe(b.weights, 3 * G, 8);
    await(b.filled + stage, lap & 1);
    __syncwarp();
    asm volatile("bar.sync %0, 256;" ::"r"(1 + side));
    pin(sums);
    begin_products();
    UNROLL for (int tap = 0; tap < 9; ++tap)
      UNROLL for (int k = 0; k < CHUNKS; k += 2)
        wgmma(sums, voxels + k * CHUNK_CELLS + tap / 3 * PITCH + tap % 3, weights + (tap * CHUNKS + k) * 3 * G);
    commit_products();
    if (!side || x < b.last) asm volatile("bar.arrive %0, 256;" ::"r"(2 - side));
    await_products<0>();
    pin(sums);
    if (!lane) arrive(b.emptied + stage);

    // The last slot now holds all of plane x - 1.
    Run runs[2][RUNS];
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int j = 0; j < RUNS * RUN; ++j) {
        const int i = 2 * SLOT + 4 * j + 2 * row;
        const float2 skip = unpack(skips[row][j / RUN].pair[j % RUN]);
        runs[row][j / RUN].pair[j % RUN] = pack(sums[i] + skip.x, sums[i + 1] + skip.y);
      }
#if HEAD
    mixer.apply(reinterpret_cast<uint2(&)[2][RUNS]>(runs));
#endif
    UNROLL for (int row = 0; row < 2; ++row) {
      if (!writes(row)) continue;
      UNROLL for (int j = 0; j < RUNS * RUN; ++j) {
        const float2 v = unpack(runs[row][j / RUN].pair[j % RUN]);
        total[2 * j] += v.x, square[2 * j] += v.x * v.x;
        total[2 * j + 1] += v.y, square[2 * j + 1] += v.y * v.y;
      }
      UNROLL for (int r = 0; r < RUNS; ++r) a.output[place + row * a.Z * VOXEL_RUNS + 4 * r] = runs[row][r];
    }
    UNROLL for (int i = 3 * SLOT - 1; i >= 0; --i) sums[i] = i >= SLOT ? sums[i - SLOT] + zero : zero;
  }

  if (HEAD || !a.moments) return;
  UNROLL for (int i = 0; i < G / 4; ++i) {
    for (int step = 4; step < 32; step *= 2)
      total[i] += __shfl_xor_sync(~0u, total[i], step), square[i] += __shfl_xor_sync(~0u, square[i], step);
    const int c = b.channel + (i / (2 * RUN) * 4 + quarter) * 2 * RUN + i % (2 * RUN);
    if (lane < 4) atomicAdd(a.moments + c, double(total[i])), atomicAdd(a.moments + C + c, double(square[i]));
  }
}

// The grid is (C / G, tiles, stretches of X).
extern "C" __global__ __launch_bounds__(THREADS, 1) void convolve(const Arguments a) {
  SHARED_CELLS(cells);
  const auto barriers = reinterpret_cast<unsigned long long*>(cells + WEIGHT_CELLS + STAGES * STAGE_CELLS);
  const int tile = blockIdx.y, across = (a.Z + TILE_Z - 1) / TILE_Z, start = blockIdx.z * a.planes;
  const Block b = {cells, cells + WEIGHT_CELLS, barriers, barriers + STAGES, start - 1, min(start + a.planes, a.X),
                   tile / across * TILE_Y, tile % across * TILE_Z, int(blockIdx.x) * G};

  if (threadIdx.x < 2 * STAGES)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(barriers + threadIdx.x)),
                 "r"(threadIdx.x < STAGES ? LOADERS : 8) : "memory");
#pragma unroll 7
  for (int i = threadIdx.x; i < WEIGHT_CELLS; i += THREADS) cells[i] = __ldg(a.weights + blockIdx.x * WEIGHT_CELLS + i);
  publish();
  __syncthreads();

  const int warpgroup = __shfl_sync(~0u, threadIdx.x / 128, 0);  // tells the compiler that a warp agrees on it
  if (warpgroup) convolve(a, b, warpgroup - 1);
  else if (threadIdx.x < LOADERS) load(a, b);
}
