// The instructions that CUDA C++ has no words for. NVRTC comes without headers, so FP16 values travel as unsigned pairs.

#define SHARED_CELLS(name) extern __shared__ __align__(128) uint4 name[]

__device__ float2 unpack(unsigned pair) {
  float2 v;
  asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(v.x), "=f"(v.y) : "r"(pair));
  return v;
}

__device__ unsigned pack(float low, float high) {
  unsigned pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }" : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

// a + b or a - b, for two FP16 values at once.
template <int SIGN> __device__ unsigned combine(unsigned a, unsigned b) {
  if (SIGN > 0) asm("add.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

__device__ unsigned address(const void* shared) { return __cvta_generic_to_shared(shared); }

__device__ void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// sums[16, 8] += a[16, 16] * b[16, 8], by one warp.
__device__ __forceinline__ void mma(float* sums, const uint4& a, unsigned b0, unsigned b1) {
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
// Four 8 x 8 matrices. Each lane names one row.
__device__ uint4 load_matrices(const uint4* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w) : "r"(address(row)) : "memory");
  return m;
}

// Starts to copy one cell, or to fill it with zeros.
__device__ void fetch(uint4* shared, const uint4* global, bool real = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(shared)), "l"(global), "r"(real ? 16 : 0) : "memory");
}
__device__ void commit_fetches() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ void await_fetches() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// The tensor cores see ordinary stores to shared memory only after this.
__device__ void publish() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A matrix of 8 x 8 blocks, without swizzle, so that it may start at any cell. Strides are in cells.
using Matrix = unsigned long long;
__device__ Matrix describe(const uint4* start, Matrix along_k, Matrix along_rows) {
  return (address(start) >> 4 & 0x3FFF) | along_k << 16 | along_rows << 32;
}

__device__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> __device__ void await_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving any use of the sums across this point, since the products run asynchronously.
template <int COUNT> __device__ __forceinline__ void pin(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// sums[64, n] += a[64, 16] * b[16, n], by four warps. A thread holds n / 2 of the sums.
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define TWELVE(i) FOUR(i), FOUR(i + 4), FOUR(i + 8)
#define TO_24 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23"
#define TO_36 TO_24 ",%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35"
#define TO_48 TO_36 ",%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define TO_72 TO_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66,%67,%68,%69,%70,%71"
#define WGMMA(n, registers, matrices, ...)                                                                       \
  __device__ __forceinline__ void wgmma(float (&sums)[n / 2], Matrix a, Matrix b) {                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" registers "}, " matrices ", 1, 1, 1, 0, 0;" \
                 : __VA_ARGS__ : "l"(a), "l"(b));                                                                \
  }
WGMMA(48, TO_24, "%24, %25", TWELVE(0), TWELVE(12))
WGMMA(72, TO_36, "%36, %37", TWELVE(0), TWELVE(12), TWELVE(24))
WGMMA(96, TO_48, "%48, %49", TWELVE(0), TWELVE(12), TWELVE(24), TWELVE(36))
WGMMA(144, TO_72, "%72, %73", TWELVE(0), TWELVE(12), TWELVE(24), TWELVE(36), TWELVE(48), TWELVE(60))
#endif
