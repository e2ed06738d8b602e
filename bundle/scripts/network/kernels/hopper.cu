// Instance norm, leaky ReLU, a 3x3x3 convolution, a residual sum and the next norm's statistics in one pass, on sm_90a.
// Tensors are (X, Y, Z, C) in FP16. The compiler is given C, the input's channels, and G, the outputs of one block.
//
// With few channels, a convolution as a matrix product is bound by fetching each voxel 27 times. Here a block keeps its
// weights in shared memory and marches along X over a tile of 8 x 16 voxels, so it fetches each plane once:
// - the nine taps within a plane are shifted views of the same shared memory;
// - the three taps along X stand side by side as 3 * G output columns, which roll on by G after each plane.
// One warpgroup loads and normalises. The other two take turns: while one multiplies, the other stores.

constexpr int TILE_Y = 8, TILE_Z = 16, PITCH = TILE_Z + 2, HALO = (TILE_Y + 2) * PITCH;
constexpr int STAGES = 3, THREADS = 384;

// Shared memory is counted in cells of 8 channels, 16 bytes. A stage is [chunk of channels][voxel].
constexpr int CHUNKS = C / 8, CHUNK_CELLS = HALO + 1;  // odd, which spreads the loader's stores over the banks
constexpr int STAGE_CELLS = CHUNKS * CHUNK_CELLS, WEIGHT_CELLS = 9 * CHUNKS * 3 * G;
static_assert(16 * (WEIGHT_CELLS + STAGES * (STAGE_CELLS + 1)) <= 224 * 1024, "more than the launch provides");
constexpr int LOADERS = 120, AT_ONCE = LOADERS / CHUNKS, LOADS = HALO / AT_ONCE;
static_assert(AT_ONCE * CHUNKS == LOADERS && LOADS * AT_ONCE == HALO, "the loaders must cover a stage exactly");

// A thread's share of one plane: two voxels of G / 4 channels, in runs of RUN pairs that are adjacent in memory.
constexpr int SLOT = G / 2, RUN = G % 16 ? 1 : 2, RUNS = G / 8 / RUN;
struct alignas(4 * RUN) Run { unsigned pair[RUN]; };

struct Arguments {
  const uint4 *input, *weights;
  const double* input_moments;  // null: no norm
  const float *gamma, *beta;    // null: not affine
  const Run* skip;              // may be null, or the same as output
  Run* output;
  double* moments;              // may be null
  int X, Y, Z, planes;          // each block takes `planes` of X
  float eps, slope;
};

__device__ float2 unpack(unsigned pair) {
  float2 v;
  asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(v.x), "=f"(v.y) : "r"(pair));
  return v;
}

__device__ unsigned pack(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

__device__ void arrive(unsigned long long* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(barrier)) : "memory");
}

__device__ void await(unsigned long long* barrier, unsigned parity) {
  for (unsigned done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(address(barrier)), "r"(parity) : "memory");
}

// The tensor cores see ordinary stores to shared memory only after this.
__device__ void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A matrix of 8 x 8 blocks, without swizzle, so that it may start at any cell. Strides are in cells.
__device__ unsigned long long describe(const uint4* start, unsigned long long along_k, unsigned long long along_rows) {
  return (address(start) >> 4 & 0x3FFF) | along_k << 16 | along_rows << 32;
}

#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define TWELVE(i) FOUR(i), FOUR(i + 4), FOUR(i + 8)
#define FIRST_36 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17," \
  "%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35"

// sums[64 voxels, 3 G] += voxels[64, 16] * weights[16, 3 G]
__device__ __forceinline__ void multiply(float (&sums)[3 * SLOT], unsigned long long voxels, unsigned long long weights) {
#if G == 48
  asm volatile("wgmma.mma_async.sync.aligned.m64n144k16.f32.f16.f16 {" FIRST_36
               ",%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53"
               ",%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70,%71}, %72, %73, 1, 1, 1, 0, 0;"
               : TWELVE(0), TWELVE(12), TWELVE(24), TWELVE(36), TWELVE(48), TWELVE(60) : "l"(voxels), "l"(weights));
#elif G == 24
  asm volatile("wgmma.mma_async.sync.aligned.m64n72k16.f32.f16.f16 {" FIRST_36 "}, %36, %37, 1, 1, 1, 0, 0;"
               : TWELVE(0), TWELVE(12), TWELVE(24) : "l"(voxels), "l"(weights));
#endif
}

// Keeps the compiler from moving any use of the sums across this point, since the products run asynchronously.
__device__ __forceinline__ void pin(float (&sums)[3 * SLOT]) {
#pragma unroll
  for (int i = 0; i < 3 * SLOT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

struct Block {
  uint4 *weights, *stages;
  unsigned long long *filled, *emptied;
  int first, last, y, z, channel;  // it reads planes first..last, and writes those strictly between
};

__device__ __forceinline__ void load(const Arguments& a, const Block& b) {
  const int chunk = threadIdx.x % CHUNKS, voxel = threadIdx.x / CHUNKS;
  float scale[8], shift[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    scale[i] = 1, shift[i] = 0;
    if (!a.input_moments) continue;
    const int c = 8 * chunk + i;
    const double share = 1.0 / (double(a.X) * a.Y * a.Z), mean = a.input_moments[c] * share;
    scale[i] = rsqrtf(fabsf(a.input_moments[C + c] * share - mean * mean) + a.eps) * (a.gamma ? a.gamma[c] : 1);
    shift[i] = (a.beta ? a.beta[c] : 0) - float(mean) * scale[i];
  }
  int offsets[LOADS];  // negative outside the tensor
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const int y = b.y - 1 + (voxel + i * AT_ONCE) / PITCH, z = b.z - 1 + (voxel + i * AT_ONCE) % PITCH;
    offsets[i] = y >= 0 && y < a.Y && z >= 0 && z < a.Z ? (y * a.Z + z) * CHUNKS + chunk : -1;
  }
  const auto activate = [&](unsigned pair, int i) {
    const float2 v = unpack(pair);
    const float low = v.x * scale[i] + shift[i], high = v.y * scale[i + 1] + shift[i + 1];
    return pack(low < 0 ? low * a.slope : low, high < 0 ? high * a.slope : high);  // NaN passes
  };

  for (int x = b.first; x <= b.last; ++x) {
    const int stage = (x - b.first) % STAGES, lap = (x - b.first) / STAGES;
    const bool real = x >= 0 && x < a.X;
    const uint4* plane = a.input + (real ? x : 0) * a.Y * a.Z * CHUNKS;
    uint4 cells[LOADS];
#pragma unroll
    for (int i = 0; i < LOADS; ++i) cells[i] = __ldg(plane + max(offsets[i], 0));
    if (lap) await(b.emptied + stage, (lap - 1) & 1);
#pragma unroll
    for (int i = 0; i < LOADS; ++i) {
      const uint4 v = cells[i], made = {activate(v.x, 0), activate(v.y, 2), activate(v.z, 4), activate(v.w, 6)};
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
  const float zero = a.eps * 0;
  if (side) asm volatile("bar.arrive 1, 256;");

  for (int x = b.first; x <= b.last; ++x) {
    const int stage = (x - b.first) % STAGES, lap = (x - b.first) / STAGES;
    const int place = (((x - 1) * a.Y + y) * a.Z + z) * VOXEL_RUNS + b.channel / 2 / RUN + quarter;
    const auto writes = [&](int row) { return x - 1 > b.first && y + row < a.Y && z < a.Z; };
    Run skips[2][RUNS] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row)
#pragma unroll
      for (int r = 0; r < RUNS; ++r)
        if (a.skip && writes(row)) skips[row][r] = a.skip[place + row * a.Z * VOXEL_RUNS + 4 * r];

    const auto voxels = describe(b.stages + stage * STAGE_CELLS + 8 * side, CHUNK_CELLS, PITCH);
    const auto weights = describe(b.weights, 3 * G, 8);
    await(b.filled + stage, lap & 1);
    __syncwarp();
    asm volatile("bar.sync %0, 256;" ::"r"(1 + side));
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int tap = 0; tap < 9; ++tap)
#pragma unroll
      for (int k = 0; k < CHUNKS; k += 2)
        multiply(sums, voxels + k * CHUNK_CELLS + tap / 3 * PITCH + tap % 3, weights + (tap * CHUNKS + k) * 3 * G);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    if (!side || x < b.last) asm volatile("bar.arrive %0, 256;" ::"r"(2 - side));
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
    if (!lane) arrive(b.emptied + stage);

    // The last slot now holds all of plane x - 1.
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!writes(row)) continue;
#pragma unroll
      for (int r = 0; r < RUNS; ++r) {
        Run run;
#pragma unroll
        for (int p = 0; p < RUN; ++p) {
          const int j = r * RUN + p, i = 2 * SLOT + 4 * j + 2 * row;
          const float2 skip = unpack(skips[row][r].pair[p]);
          const float2 v = unpack(run.pair[p] = pack(sums[i] + skip.x, sums[i + 1] + skip.y));
          total[2 * j] += v.x, square[2 * j] += v.x * v.x;
          total[2 * j + 1] += v.y, square[2 * j + 1] += v.y * v.y;
        }
        a.output[place + row * a.Z * VOXEL_RUNS + 4 * r] = run;
      }
    }
#pragma unroll
    for (int i = 3 * SLOT - 1; i >= 0; --i) sums[i] = i >= SLOT ? sums[i - SLOT] + zero : zero;
  }

  if (!a.moments) return;
#pragma unroll
  for (int i = 0; i < G / 4; ++i) {
    for (int step = 4; step < 32; step *= 2)
      total[i] += __shfl_xor_sync(~0u, total[i], step), square[i] += __shfl_xor_sync(~0u, square[i], step);
    const int c = b.channel + (i / (2 * RUN) * 4 + quarter) * 2 * RUN + i % (2 * RUN);
    if (lane < 4) atomicAdd(a.moments + c, double(total[i])), atomicAdd(a.moments + C + c, double(square[i]));
  }
}

// The grid is (C / G, tiles, stretches of X).
extern "C" __global__ __launch_bounds__(THREADS, 1) void convolution(const Arguments a) {
  extern __shared__ __align__(128) uint4 cells[];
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
