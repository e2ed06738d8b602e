// Stands in for ptx.cuh, so that g++ runs the kernels' own code. A block's threads are coroutines.
// Asynchronous work happens as late as it may, and spoils its target as early as it may, so a missing wait shows.
#include <algorithm>
#include <cmath>
#include <cstddef>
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
#define OFFSET_OF offsetof
using std::max, std::min;
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
struct int3 { int x, y, z; };
struct float2 { float x, y; };
struct float4 { float x, y, z, w; };
struct Index { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;

struct Queue {
  std::deque<std::vector<std::function<void()>>> groups{1};
  void add(std::function<void()> work) { groups.back().push_back(work); }
  void commit() { groups.emplace_back(); }
  void await(size_t pending) {
    for (; groups.size() > pending + 1; groups.pop_front())
      for (auto& work : groups.front()) work();
  }
};
struct Posted { const uint4* row; unsigned long long bits; float a[2][4], b[4]; };
struct Thread { ucontext_t context; void* place[5]; bool begun, done; int turn; Posted posted[2]; Queue fetches, products; };
struct Barrier { unsigned waiting, round; };

uint4* shared_memory;
std::vector<Thread> threads;
constexpr int NAMED_BARRIERS = 32;  // those before it are the warps' own
Barrier barriers[NAMED_BARRIERS + 16];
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

void arrive(Barrier& barrier, unsigned count) {
  if (++barrier.waiting == count) barrier = {0, barrier.round + 1};
}
void meet(Barrier& barrier, unsigned count) {
  const unsigned round = barrier.round;
  arrive(barrier, count);
  while (barrier.round == round) pause_thread();
}
void __syncthreads() { meet(barriers[NAMED_BARRIERS], blockDim.x); }
void __syncwarp() { meet(barriers[threadIdx.x / 32], 32); }
template <int THREADS> void bar_sync(int id) { meet(barriers[NAMED_BARRIERS + id], THREADS); }
template <int THREADS> void bar_arrive(int id) { arrive(barriers[NAMED_BARRIERS + id], THREADS); }
template <int REGISTERS> void setmaxnreg_inc() {}
template <int REGISTERS> void setmaxnreg_dec() {}

struct MBarrier { unsigned short arrivals, waiting; unsigned phase; };
void mbarrier_init(MBarrier* barrier, int arrivals) { *barrier = {(unsigned short)arrivals, 0, 0}; }
void mbarrier_arrive(MBarrier* barrier) {
  if (++barrier->waiting == barrier->arrivals) *barrier = {barrier->arrivals, 0, barrier->phase + 1};
}
bool mbarrier_try_wait(MBarrier* barrier, unsigned parity) {
  if (barrier->phase % 2 == parity) pause_thread();
  return barrier->phase % 2 != parity;
}

// Shows `own` to the warp, and returns a way to see what each lane has shown.
auto exchange(const Posted& own) {
  const int turn = threads[threadIdx.x].turn ^= 1, first = threadIdx.x / 32 * 32;
  threads[threadIdx.x].posted[turn] = own;
  meet(barriers[first / 32], 32);
  return [=](int lane) -> const Posted& { return threads[first + lane].posted[turn]; };
}

template <class T> T __shfl_sync(unsigned, T value, int lane) {
  Posted own = {};
  std::memcpy(&own.bits, &value, sizeof value);
  std::memcpy(&value, &exchange(own)(lane).bits, sizeof value);
  return value;
}
template <class T> T __shfl_xor_sync(unsigned, T value, int step) { return __shfl_sync(0, value, threadIdx.x % 32 ^ step); }
template <class T> T __ldg(const T* global) { return *global; }
int __float_as_int(float x) { int bits; std::memcpy(&bits, &x, 4); return bits; }
float __int_as_float(int bits) { float x; std::memcpy(&x, &bits, 4); return x; }
int __float2int_rn(float x) { return std::lrint(x); }
float rsqrtf(float x) { return 1 / std::sqrt(x); }
template <class T> void atomicAdd(T* total, T term) { *total += term; }
void prefetch_l2(const void*) {}
float2 cvt_f32(unsigned pair) { _Float16 h[2]; std::memcpy(h, &pair, 4); return {float(h[0]), float(h[1])}; }
unsigned cvt_f16x2(float low, float high) { const _Float16 h[2] = {_Float16(low), _Float16(high)}; unsigned pair; std::memcpy(&pair, h, 4); return pair; }
unsigned add_f16x2(unsigned a, unsigned b) { return cvt_f16x2(cvt_f32(a).x + cvt_f32(b).x, cvt_f32(a).y + cvt_f32(b).y); }
unsigned sub_f16x2(unsigned a, unsigned b) { return cvt_f16x2(cvt_f32(a).x - cvt_f32(b).x, cvt_f32(a).y - cvt_f32(b).y); }

void mma_sync(float* sums, const uint4& a, unsigned b0, unsigned b1) {
  const float2 p = cvt_f32(a.x), q = cvt_f32(a.y), r = cvt_f32(a.z), s = cvt_f32(a.w), t = cvt_f32(b0), u = cvt_f32(b1);
  const auto of = exchange({nullptr, 0, {{p.x, p.y, r.x, r.y}, {q.x, q.y, s.x, s.y}}, {t.x, t.y, u.x, u.y}});
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i)
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float *row = of(lane / 4 * 4 + quarter).a[i / 2], *column = of((lane % 4 * 2 + i % 2) * 4 + quarter).b;
      for (int k = 0; k < 4; ++k) sums[i] += row[k] * column[k];
    }
}

uint4 ldmatrix_x4(const uint4* row) {
  const auto of = exchange({row});
  const auto part = [&](int m) { return (&of(8 * m + threadIdx.x % 32 / 4).row->x)[threadIdx.x % 4]; };
  const uint4 matrices = {part(0), part(1), part(2), part(3)};
  exchange({});
  return matrices;
}

void cp_async(uint4* shared, const uint4* global, bool exists = true) {
  std::memset(shared, 0xFF, 16);
  threads[threadIdx.x].fetches.add([=] { *shared = exists ? *global : uint4{}; });
}
void cp_async_commit_group() { threads[threadIdx.x].fetches.commit(); }
template <int PENDING> void cp_async_wait_group() { threads[threadIdx.x].fetches.await(PENDING); }

struct Matrix {
  const uint4* start;
  int along_k, along_rows;
  Matrix operator+(int cells) const { return {start + cells, along_k, along_rows}; }
  void read(int row, float* values) const {
    for (int k = 0; k < 16; ++k) values[k] = reinterpret_cast<const _Float16*>(start + k / 8 * along_k + row / 8 * along_rows + row % 8)[k % 8];
  }
};
Matrix matrix_descriptor(const uint4* start, int along_k, int along_rows) { return {start, along_k, along_rows}; }
void fence_proxy_async() {}
void wgmma_fence() {}
void wgmma_commit_group() { threads[threadIdx.x].products.commit(); }
template <int PENDING> void wgmma_wait_group() { threads[threadIdx.x].products.await(PENDING); }
template <int COUNT> void fence_registers(float (&)[COUNT]) {}
template <int COUNT> void wgmma_mma_async(float (&sums)[COUNT], Matrix a, Matrix b) {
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
extern "C" bool run_grid(void (*function)(), unsigned across, unsigned down, unsigned deep, unsigned count, unsigned shared_bytes) {
  constexpr size_t STACK = 1 << 15, GUARD = 1 << 12;
  std::vector<char> stacks(count * STACK), memory(shared_bytes + GUARD);
  shared_memory = reinterpret_cast<uint4*>(memory.data());
  entry = function, gridDim = {across, down, deep}, blockDim = {count};
  for (unsigned block = 0; block < across * down * deep; ++block) {
    blockIdx = {block % across, block / across % down, block / across / down};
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
