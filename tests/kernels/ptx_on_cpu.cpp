// The GPU behind ptx_on_cpu.h, compiled once for all kernels. A block's threads are coroutines.
// Asynchronous work happens as late as it may, and spoils its target as early as it may, so a missing wait shows.
#include "ptx_on_cpu.h"

#include <algorithm>
#include <deque>
#include <functional>
#include <ucontext.h>
#include <utility>
#include <vector>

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

Index threadIdx, blockIdx, blockDim, gridDim;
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
void sync_named(int id, unsigned count) { meet(barriers[NAMED_BARRIERS + id], count); }
void arrive_named(int id, unsigned count) { arrive(barriers[NAMED_BARRIERS + id], count); }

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

unsigned long long shuffle(unsigned long long bits, int lane) { return exchange({nullptr, bits})(lane).bits; }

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

void cp_async(uint4* shared, const uint4* global, bool exists) {
  std::memset(shared, 0xFF, 16);
  threads[threadIdx.x].fetches.add([=] { *shared = exists ? *global : uint4{}; });
}
void cp_async_commit_group() { threads[threadIdx.x].fetches.commit(); }
void await_fetches(int pending) { threads[threadIdx.x].fetches.await(pending); }

void Matrix::read(int row, float* values) const {
  for (int k = 0; k < 16; ++k) values[k] = reinterpret_cast<const _Float16*>(start + k / 8 * along_k + row / 8 * along_rows + row % 8)[k % 8];
}
void wgmma_commit_group() { threads[threadIdx.x].products.commit(); }
void await_products(int pending) { threads[threadIdx.x].products.await(pending); }
void start_product(float* sums, int count, Matrix a, Matrix b) {
  threads[threadIdx.x].products.add([=] {
    float rows[2][16], column[16];
    for (int r = 0; r < 2; ++r) a.read(threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * r, rows[r]);
    for (int i = 0; i < count; ++i) {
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
