// Stands in for ptx.cuh, so that g++ runs the kernels' own code. A block's threads are coroutines.
// Asynchronous work happens as late as it may, and spoils its target as early as it may, so a missing wait shows.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <ucontext.h>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define SHARED_CELLS(name) uint4* const name = shared_memory
using std::max, std::min;
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
struct int3 { int x, y, z; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct Index { unsigned x, y; } threadIdx, blockIdx, blockDim, gridDim;

struct Queue {
  std::deque<std::vector<std::function<void()>>> groups{1};
  void add(std::function<void()> work) { groups.back().push_back(work); }
  void commit() { groups.emplace_back(); }
  void await(size_t pending) {
    for (; groups.size() > pending + 1; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};
struct Posted { const uint4* row; float value, a[2][4], b[4]; };
struct Thread { ucontext_t context; void* place[5]; bool begun, done; int turn; Posted posted[2]; Queue fetches, products; };
struct Barrier { unsigned waiting, round; };

uint4* shared_memory;
std::vector<Thread> threads;
Barrier barriers[33];
void* scheduler[5];
void (*entry)();

__attribute__((noinline)) void jump(void** place) { __builtin_longjmp(place, 1); }
__attribute__((noinline)) void pause_thread() { if (!__builtin_setjmp(threads[threadIdx.x].place)) jump(scheduler); }
__attribute__((noinline)) void resume(Thread& thread) {
  if (__builtin_setjmp(scheduler)) return;
  if (thread.begun) jump(thread.place);
  thread.begun = true;
  setcontext(&thread.context);
}

void meet(Barrier& barrier, unsigned count) {
  const unsigned round = barrier.round;
  if (++barrier.waiting == count) barrier = {0, round + 1};
  while (barrier.round == round) pause_thread();
}
void __syncthreads() { meet(barriers[32], blockDim.x); }

// Shows `own` to the warp, and returns a way to see what each lane has shown.
auto exchange(const Posted& own) {
  const int turn = threads[threadIdx.x].turn ^= 1, first = threadIdx.x / 32 * 32;
  threads[threadIdx.x].posted[turn] = own;
  meet(barriers[first / 32], 32);
  return [=](int lane) -> const Posted& { return threads[first + lane].posted[turn]; };
}

float __shfl_xor_sync(unsigned, float value, int step) { return exchange({nullptr, value})(threadIdx.x % 32 ^ step).value; }
int __float_as_int(float x) { int bits; std::memcpy(&bits, &x, 4); return bits; }
float __int_as_float(int bits) { float x; std::memcpy(&x, &bits, 4); return x; }
int __float2int_rn(float x) { return std::lrint(x); }
float rsqrtf(float x) { return 1 / std::sqrt(x); }
void atomicAdd(double* total, double term) { *total += term; }
void prefetch(const void*) {}
float2 unpack(unsigned pair) { _Float16 h[2]; std::memcpy(h, &pair, 4); return {float(h[0]), float(h[1])}; }
unsigned pack(float low, float high) { const _Float16 h[2] = {_Float16(low), _Float16(high)}; unsigned pair; std::memcpy(&pair, h, 4); return pair; }

void mma(float* sums, const uint4& a, unsigned b0, unsigned b1) {
  const float2 p = unpack(a.x), q = unpack(a.y), r = unpack(a.z), s = unpack(a.w), t = unpack(b0), u = unpack(b1);
  const auto of = exchange({nullptr, 0, {{p.x, p.y, r.x, r.y}, {q.x, q.y, s.x, s.y}}, {t.x, t.y, u.x, u.y}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float *row = of(lane / 4 * 4 + quarter).a[i / 2], *column = of((lane % 4 * 2 + i % 2) * 4 + quarter).b;
      for (int k = 0; k < 4; ++k) sums[i] += row[k] * column[k];
    }
}

uint4 load_matrices(const uint4* row) {
  const auto of = exchange({row});
  const auto part = [&](int m) { return (&of(8 * m + threadIdx.x % 32 / 4).row->x)[threadIdx.x % 4]; };
  const uint4 matrices = {part(0), part(1), part(2), part(3)};
  exchange({});
  return matrices;
}

void fetch(uint4* shared, const uint4* global, bool real = true) {
  std::memset(shared, 0xFF, 16);
  threads[threadIdx.x].fetches.add([=] { *shared = real ? *global : uint4{}; });
}
void commit_fetches() { threads[threadIdx.x].fetches.commit(); }
template <int PENDING> void await_fetches() { threads[threadIdx.x].fetches.await(PENDING); }

struct Matrix {
  const uint4* start;
  int along_k, along_rows;
  Matrix operator+(int cells) const { return {start + cells, along_k, along_rows}; }
  void read(int row, float* values) const {
    for (int k = 0; k < 16; ++k) values[k] = reinterpret_cast<const _Float16*>(start + k / 8 * along_k + row / 8 * along_rows + row % 8)[k % 8];
  }
};
Matrix describe(const uint4* start, int along_k, int along_rows) { return {start, along_k, along_rows}; }
void publish() {}
void begin_products() {}
void commit_products() { threads[threadIdx.x].products.commit(); }
template <int PENDING> void await_products() { threads[threadIdx.x].products.await(PENDING); }
template <int COUNT> void pin(float (&)[COUNT]) {}
template <int COUNT> void wgmma(float (&sums)[COUNT], Matrix a, Matrix b) {
  threads[threadIdx.x].products.add([=, &sums] {
    float rows[2][16], column[16];
    for (int r = 0; r < 2; ++r) a.read(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * r, rows[r]);
    for (int i = 0; i < COUNT; ++i) {
      b.read(i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, column);
      for (int k = 0; k < 16; ++k) sums[i] += rows[i / 2 % 2][k] * column[k];
    }
  });
}

// Returns whether every block kept within its shared memory.
extern "C" bool run_grid(void (*function)(), unsigned across, unsigned down, unsigned count, unsigned shared_bytes) {
  constexpr size_t STACK = 1 << 15, GUARD = 1 << 12;
  std::vector<char> stacks(count * STACK), memory(shared_bytes + GUARD);
  shared_memory = reinterpret_cast<uint4*>(memory.data());
  entry = function, gridDim = {across, down}, blockDim = {count};
  for (unsigned block = 0; block < across * down; ++block) {
    blockIdx = {block % across, block / across};
    std::fill(memory.begin(), memory.end(), -1);
    threads.assign(count, {});
    for (unsigned i = 0; i < count; ++i) {
      getcontext(&threads[i].context);
      threads[i].context.uc_stack = {&stacks[i * STACK], 0, STACK};
      makecontext(&threads[i].context, [] { entry(), threads[threadIdx.x].done = true, jump(scheduler); }, 0);
    }
    // A warp runs as far ahead of the others as the barriers let it.
    for (bool busy = true; std::exchange(busy, false);)
      for (unsigned warp = 0; warp < count / 32; ++warp)
        for (unsigned round = ~barriers[warp].round; std::exchange(round, barriers[warp].round) != barriers[warp].round;)
          for (threadIdx.x = 32 * warp; threadIdx.x < 32 * warp + 32; ++threadIdx.x)
            if (!threads[threadIdx.x].done) busy = true, resume(threads[threadIdx.x]);
    if (std::count(memory.begin() + shared_bytes, memory.end(), char(-1)) != GUARD) return false;
  }
  return true;
}
