// Instance norm, leaky ReLU, a 3x3x3 convolution, a residual sum and the next norm's statistics in one pass, on sm_90a.
// The compiler is given C, the input's channels, and G, the outputs of one block.
// With HEAD, a 1x1x1 convolution follows in place of the statistics.
//
// With few channels, a convolution as a matrix product is bound by fetching each voxel 27 times. Here a block keeps its
// weights in shared memory and marches along X over a tile of 8 x 16 voxels, so it fetches each plane once:
// - the nine taps within a plane are shifted views of the same shared memory;
// - the three taps along X stand side by side as 3 * G output columns, which roll on by G after each plane.
// One warpgroup loads and normalises. The other two take turns: while one multiplies, the other stores.
//
// With WINOGRAD, X is taken by Winograd's F(2, 3), in two thirds of the products. From planes d0..d3 and taps g0..g2:
//   p = (d1 + d2)(g0 + g1 + g2) / 2,  q = (d2 - d1)(g0 - g1 + g2) / 2,  y0 = p + q + (d0 - d2) g0,  y1 = p - q + (d3 - d1) g2.

constexpr int TILE_Y = 8, TILE_Z = 16, PITCH = TILE_Z + 2, HALO = (TILE_Y + 2) * PITCH;
constexpr int STAGES = 3, THREADS = 384, COLUMNS = (WINOGRAD ? 4 : 3) * G;

// A stage is [chunk of channels][voxel].
constexpr int CHUNKS = C / 8, CHUNK_CELLS = HALO + 1;  // odd, which spreads the loader's stores over the banks
constexpr int STAGE_CELLS = CHUNKS * CHUNK_CELLS, WEIGHT_CELLS = 9 * CHUNKS * COLUMNS;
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

template <int SIGN> __device__ uint4 combine(const uint4& a, const uint4& b) {
  return {combine<SIGN>(a.x, b.x), combine<SIGN>(a.y, b.y), combine<SIGN>(a.z, b.z), combine<SIGN>(a.w, b.w)};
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

  using Plane = uint4[LOADS];
  const auto read = [&](Plane& cells, int x) {
    const uint4* plane = a.input + (x >= 0 && x < a.X ? x : 0) * a.Y * a.Z * CHUNKS;
    UNROLL for (int i = 0; i < LOADS; ++i) cells[i] = __ldg(plane + max(offsets[i], 0));
    // Winograd's loader has less time, and no registers to read ahead into.
    if (WINOGRAD && x >= 0 && x + 2 < a.X)
      UNROLL for (int i = 0; i < LOADS; ++i) prefetch(plane + 2 * a.Y * a.Z * CHUNKS + max(offsets[i], 0));
    UNROLL for (int i = 0; i < LOADS; ++i) {
      const uint4 made = Eight::of(cells[i]).normalised(a.norm, lines).cell();
      cells[i] = x >= 0 && x < a.X && offsets[i] >= 0 ? made : uint4{0, 0, 0, 0};
    }
  };
  int count = 0;
  const auto fill = [&](auto cell) {
    const int stage = count % STAGES, lap = count++ / STAGES;
    if (lap) await(b.emptied + stage, (lap - 1) & 1);
    UNROLL for (int i = 0; i < LOADS; ++i) b.stages[stage * STAGE_CELLS + chunk * CHUNK_CELLS + voxel + i * AT_ONCE] = cell(i);
    publish();
    arrive(b.filled + stage);
  };

#if WINOGRAD
  Plane d0, d1, d2;
  read(d0, b.first), read(d1, b.first + 1);
  for (int x = b.first + 1; x < b.last; x += 2) {
    read(d2, x + 1);
    fill([&](int i) { return combine<1>(d1[i], d2[i]); });
    fill([&](int i) { return combine<-1>(d2[i], d1[i]); });
    fill([&](int i) { return combine<-1>(d0[i], d2[i]); });
    Plane d3;
    read(d3, x + 2);
    fill([&](int i) { return combine<-1>(d3[i], d1[i]); });
    UNROLL for (int i = 0; i < LOADS; ++i) d0[i] = d2[i], d1[i] = d3[i];
  }
#else
  for (int x = b.first; x <= b.last; ++x) {
    Plane cells;
    read(cells, x);
    fill([&](int i) { return cells[i]; });
  }
#endif
}

__device__ __forceinline__ void convolve(const Arguments& a, const Block& b, int side) {
  const int lane = threadIdx.x % 32, quarter = lane % 4;
  const int y = b.y + threadIdx.x / 32 % 4 * 2, z = b.z + 8 * side + lane / 4;
  constexpr int VOXEL_RUNS = C / 2 / RUN;
  float total[G / 4] = {}, square[G / 4] = {};
  // ptxas turns plain moves of the sums into renamings, and then runs the products one at a time. It cannot see this 0.
  const float zero = a.norm.eps * 0;
#if HEAD
  static_assert(G == C && RUN == 2, "a warp must hold all the channels of its voxels");
  const Mixer<C> mixer(a.head_weights, a.head_bias);
#endif
  if (side) asm volatile("bar.arrive 1, 256;");

  int count = 0;
  // Adds the next stage's products with the weights from `column` on, when it is this warpgroup's turn.
  const auto multiply = [&](auto& sums, int column, bool is_last) {
    const int stage = count % STAGES, lap = count++ / STAGES;
    const auto voxels = describe(b.stages + stage * STAGE_CELLS + 8 * side, CHUNK_CELLS, PITCH);
    const auto weights = describe(b.weights + column, COLUMNS, 8);
    await(b.filled + stage, lap & 1);
    __syncwarp();
    asm volatile("bar.sync %0, 256;" ::"r"(1 + side));
    pin(sums);
    begin_products();
    UNROLL for (int tap = 0; tap < 9; ++tap)
      UNROLL for (int k = 0; k < CHUNKS; k += 2)
        wgmma(sums, voxels + k * CHUNK_CELLS + tap / 3 * PITCH + tap % 3, weights + (tap * CHUNKS + k) * COLUMNS);
    commit_products();
    if (!side || !is_last) asm volatile("bar.arrive %0, 256;" ::"r"(2 - side));
    await_products<0>();
    pin(sums);
    if (!lane) arrive(b.emptied + stage);
  };

  using Runs = Run[2][RUNS];
  const auto writes = [&](int x, int row) { return x > b.first && x < b.last && y + row < a.Y && z < a.Z; };
  const auto place = [&](int x, int row) { return ((x * a.Y + y + row) * a.Z + z) * VOXEL_RUNS + b.channel / 2 / RUN + quarter; };
  const auto read_skips = [&](Runs& runs, int x) {
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int r = 0; r < RUNS; ++r) runs[row][r] = a.skip && writes(x, row) ? a.skip[place(x, row) + 4 * r] : Run{};
  };
  const auto store = [&](Runs& runs, const float* sums, int x) {
    UNROLL for (int row = 0; row < 2; ++row)
      UNROLL for (int j = 0; j < RUNS * RUN; ++j) {
        unsigned& pair = runs[row][j / RUN].pair[j % RUN];
        const float2 skip = unpack(pair);
        pair = pack(sums[4 * j + 2 * row] + skip.x, sums[4 * j + 2 * row + 1] + skip.y);
      }
#if HEAD
    mixer.apply(reinterpret_cast<uint2(&)[2][RUNS]>(runs));
#endif
    UNROLL for (int row = 0; row < 2; ++row) {
      if (!writes(x, row)) continue;
      UNROLL for (int j = 0; j < RUNS * RUN; ++j) {
        const float2 v = unpack(runs[row][j / RUN].pair[j % RUN]);
        total[2 * j] += v.x, square[2 * j] += v.x * v.x;
        total[2 * j + 1] += v.y, square[2 * j + 1] += v.y * v.y;
      }
      UNROLL for (int r = 0; r < RUNS; ++r) a.output[place(x, row) + 4 * r] = runs[row][r];
    }
  };

#if WINOGRAD
  for (int x = b.first + 1; x < b.last; x += 2) {
    Runs first, second;
    read_skips(first, x), read_skips(second, x + 1);
    float p[SLOT], q[SLOT];
    UNROLL for (int i = 0; i < SLOT; ++i) p[i] = q[i] = zero;
    multiply(p, 0, false);
    multiply(q, G, false);
    UNROLL for (int i = 0; i < SLOT; ++i) {
      const float difference = p[i] - q[i];
      p[i] += q[i], q[i] = difference;
    }
    multiply(p, 2 * G, false);
    store(first, p, x);
    multiply(q, 3 * G, x + 2 >= b.last);
    store(second, q, x + 1);
  }
#else
  float sums[3 * SLOT] = {};
  for (int x = b.first; x <= b.last; ++x) {
    Runs runs;
    read_skips(runs, x - 1);
    multiply(sums, 0, x == b.last);
    store(runs, sums + 2 * SLOT, x - 1);  // The last slot now holds all of that plane.
    UNROLL for (int i = 3 * SLOT - 1; i >= 0; --i) sums[i] = i >= SLOT ? sums[i - SLOT] + zero : zero;
  }
#endif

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
  // Winograd's loader holds three planes, so it takes registers from the others.
  if (warpgroup) {
    if (WINOGRAD) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(HEAD ? 144 : 136));
    convolve(a, b, warpgroup - 1);
  } else {
    if (WINOGRAD) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(HEAD ? 216 : 232));
    if (threadIdx.x < LOADERS) load(a, b);
  }
}
