// Stands in for ptx.cuh, so that g++ runs the kernels' own code. ptx_on_cpu.cpp has the rest.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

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
struct Index { unsigned x, y, z; };
extern Index threadIdx, blockIdx, blockDim, gridDim;
extern uint4* shared_memory;

void __syncthreads();
void __syncwarp();
void sync_named(int id, unsigned count);
void arrive_named(int id, unsigned count);
template <int THREADS> void bar_sync(int id) { sync_named(id, THREADS); }
template <int THREADS> void bar_arrive(int id) { arrive_named(id, THREADS); }
template <int REGISTERS> void setmaxnreg_inc() {}
template <int REGISTERS> void setmaxnreg_dec() {}

struct MBarrier { unsigned short arrivals, waiting; unsigned phase; };
void mbarrier_init(MBarrier* barrier, int arrivals);
void mbarrier_arrive(MBarrier* barrier);
bool mbarrier_try_wait(MBarrier* barrier, unsigned parity);

unsigned long long shuffle(unsigned long long bits, int lane);
template <class T> T __shfl_sync(unsigned, T value, int lane) {
  unsigned long long bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shuffle(bits, lane);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}
template <class T> T __shfl_xor_sync(unsigned, T value, int step) { return __shfl_sync(0, value, threadIdx.x % 32 ^ step); }
template <class T> T __ldg(const T* global) { return *global; }
inline int __float_as_int(float x) { int bits; std::memcpy(&bits, &x, 4); return bits; }
inline float __int_as_float(int bits) { float x; std::memcpy(&x, &bits, 4); return x; }
inline int __float2int_rn(float x) { return std::lrint(x); }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
template <class T> void atomicAdd(T* total, T term) { *total += term; }
inline void prefetch_l2(const void*) {}
inline float2 cvt_f32(unsigned pair) { _Float16 h[2]; std::memcpy(h, &pair, 4); return {float(h[0]), float(h[1])}; }
inline unsigned cvt_f16x2(float low, float high) { const _Float16 h[2] = {_Float16(low), _Float16(high)}; unsigned pair; std::memcpy(&pair, h, 4); return pair; }
inline unsigned add_f16x2(unsigned a, unsigned b) { return cvt_f16x2(cvt_f32(a).x + cvt_f32(b).x, cvt_f32(a).y + cvt_f32(b).y); }
inline unsigned sub_f16x2(unsigned a, unsigned b) { return cvt_f16x2(cvt_f32(a).x - cvt_f32(b).x, cvt_f32(a).y - cvt_f32(b).y); }

void mma_sync(float* sums, const uint4& a, unsigned b0, unsigned b1);
uint4 ldmatrix_x4(const uint4* row);

void cp_async(uint4* shared, const uint4* global, bool exists = true);
void cp_async_commit_group();
void await_fetches(int pending);
template <int PENDING> void cp_async_wait_group() { await_fetches(PENDING); }

struct Matrix {
  const uint4* start;
  int along_k, along_rows;
  Matrix operator+(int cells) const { return {start + cells, along_k, along_rows}; }
  void read(int row, float* values) const;
};
inline Matrix matrix_descriptor(const uint4* start, int along_k, int along_rows) { return {start, along_k, along_rows}; }
inline void fence_proxy_async() {}
inline void wgmma_fence() {}
void wgmma_commit_group();
void await_products(int pending);
void start_product(float* sums, int count, Matrix a, Matrix b);
template <int PENDING> void wgmma_wait_group() { await_products(PENDING); }
template <int COUNT> void fence_registers(float (&)[COUNT]) {}
template <int COUNT> void wgmma_mma_async(float (&sums)[COUNT], Matrix a, Matrix b) { start_product(sums, COUNT, a, b); }
