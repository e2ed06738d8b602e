// PTX instructions that CUDA C++ has no words for, under their names in the PTX manual.
// NVRTC comes without headers, so FP16 values travel in pairs, as `unsigned`.

#define SHARED_CELLS(name) extern __shared__ __align__(128) uint4 name[]
#define OFFSET_OF(type, field) __INTADDR__(&((type*)0)->field)

__device__ float2 cvt_f32(unsigned pair) {
  float2 v;
  asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(v.x), "=f"(v.y) : "r"(pair));
  return v;
}

__device__ unsigned cvt_f16x2(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }" : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

__device__ unsigned add_f16x2(unsigned a, unsigned b) {
  asm("add.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ unsigned sub_f16x2(unsigned a, unsigned b) {
  asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ unsigned cvta_to_shared(const void* shared) { return __cvta_generic_to_shared(shared); }

__device__ void prefetch_l2(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// sums[16, 8] += a[16, 16] * b[16, 8], by one warp.
__device__ __forceinline__ void mma_sync(float* sums, const uint4& a, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
#endif
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

#if __CUDA_ARCH__ >= 800
// Loads four 8 x 8 matrices from shared memory. Each lane names one row.
__device__ uint4 ldmatrix_x4(const uint4* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(cvta_to_shared(row)) : "memory");
  return m;
}

// Starts to copy 16 bytes to shared memory, or to write zeros there if the source does not exist.
__device__ void cp_async(uint4* shared, const uint4* global, bool exists = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(cvta_to_shared(shared)), "l"(global), "r"(exists ? 16 : 0) : "memory");
}
__device__ void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
using MBarrier = unsigned long long;

__device__ void mbarrier_init(MBarrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(cvta_to_shared(barrier)), "r"(arrivals) : "memory");
}

__device__ void mbarrier_arrive(MBarrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(cvta_to_shared(barrier)) : "memory");
}

// Whether the barrier's phase of this parity is complete.
__device__ bool mbarrier_try_wait(MBarrier* barrier, unsigned parity) {
  unsigned done;
  asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(done) : "r"(cvta_to_shared(barrier)), "r"(parity) : "memory");
  return done;
}

template <int THREADS> __device__ void bar_sync(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS)); }
template <int THREADS> __device__ void bar_arrive(int id) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS)); }

template <int REGISTERS> __device__ void setmaxnreg_inc() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }
template <int REGISTERS> __device__ void setmaxnreg_dec() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// wgmma sees ordinary stores to shared memory only after this.
__device__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Describes a matrix of 8 x 8 blocks in shared memory. It has no swizzle, so it may start at any 16 bytes.
// The strides, and any number that is added to the descriptor, count 16 bytes.
using MatrixDescriptor = unsigned long long;
__device__ MatrixDescriptor matrix_descriptor(const uint4* start, MatrixDescriptor k_stride, MatrixDescriptor row_stride) {
  constexpr unsigned ADDRESS_MASK = (1 << 14) - 1;
  return (cvta_to_shared(start) >> 4 & ADDRESS_MASK) | k_stride << 16 | row_stride << 32;
}

__device__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> __device__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving any use of the sums across this point, since wgmma runs asynchronously.
template <int COUNT> __device__ __forceinline__ void fence_registers(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// sums[64, n] += a[64, 16] * b[16, n], by four warps. A thread holds n / 2 of the sums.
// Inline PTX needs each register spelt out, so each n has a line below.
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_8(i) SUMS_4(i), SUMS_4(i + 4)
#define SUMS_24(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16)
#define FIRST_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define FIRST_16 FIRST_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_24 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define FIRST_32 FIRST_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_36 FIRST_32 ",%32,%33,%34,%35"
#define FIRST_48 FIRST_36 ",%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define FIRST_72 FIRST_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70,%71"
#define WGMMA(n, registers, descriptors, ...)                                                                           \
  __device__ __forceinline__ void wgmma_mma_async(float (&sums)[n / 2], MatrixDescriptor a, MatrixDescriptor b) {       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" registers "}, " descriptors ", 1, 1, 1, 0, 0;" \
                 : __VA_ARGS__ : "l"(a), "l"(b));                                                                       \
  }
WGMMA(16, FIRST_8, "%8, %9", SUMS_8(0))
WGMMA(32, FIRST_16, "%16, %17", SUMS_8(0), SUMS_8(8))
WGMMA(48, FIRST_24, "%24, %25", SUMS_24(0))
WGMMA(64, FIRST_32, "%32, %33", SUMS_24(0), SUMS_8(24))
WGMMA(72, FIRST_36, "%36, %37", SUMS_24(0), SUMS_8(24), SUMS_4(32))
WGMMA(96, FIRST_48, "%48, %49", SUMS_24(0), SUMS_24(24))
WGMMA(144, FIRST_72, "%72, %73", SUMS_24(0), SUMS_24(24), SUMS_24(48))
#endif
