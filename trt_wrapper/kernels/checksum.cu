// The two checks that a wrapper makes on every call: have the weights changed, and is the result finite?

constexpr int THREADS = 256;
using Word = unsigned long long;

// A bijection in which every bit affects the upper ones and the lower ones.
__device__ Word mix(Word x) {
  constexpr Word GOLDEN_RATIO = 0x9E3779B97F4A7C15ull;
  x = (x ^ x >> 32) * GOLDEN_RATIO;
  return x ^ x >> 29;
}

__device__ Word hash_at(Word value, Word position) { return mix(value + mix(position)); }

struct Span {
  const unsigned char* start;
  long long bytes;
};

struct ChecksumArguments {
  const Span* spans;  // one for each block
  Word* checksum;     // starts as 0
};

// Sums a hash of each 8 bytes with their position, so that any one change shows, and a reordering too.
extern "C" __global__ __launch_bounds__(THREADS) void checksum(const ChecksumArguments a) {
  const Span span = a.spans[blockIdx.x];
  const Word base = Word(blockIdx.x + 1) << 32;
  const int cells = Word(span.start) % 16 ? 0 : span.bytes / 16;
  Word sum = 0;
#pragma unroll 4
  for (int i = threadIdx.x; i < cells; i += THREADS) {
    const uint4 cell = __ldg(reinterpret_cast<const uint4*>(span.start) + i);
    sum += hash_at(cell.x | Word(cell.y) << 32, base + 16 * i) + hash_at(cell.z | Word(cell.w) << 32, base + 16 * i + 8);
  }
  for (int i = 16 * cells + threadIdx.x; i < span.bytes; i += THREADS) sum += hash_at(span.start[i], base + i);
  UNROLL for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
  if (threadIdx.x % 32 == 0) atomicAdd(a.checksum, sum);
}

struct FiniteArguments {
  const uint4* values;
  bool* finite;                    // starts as true
  int cells;
  int low_exponent, high_exponent;  // masks of a 32-bit word's two exponents, which are the same for FP32
};

// It runs backwards, since the end of a result is still in the cache.
extern "C" __global__ __launch_bounds__(THREADS) void check_finite(const FiniteArguments a) {
  const auto is_finite = [&](unsigned word) { return (~word & a.low_exponent) != 0 & (~word & a.high_exponent) != 0; };
  bool finite = true;
#pragma unroll 4
  for (int i = a.cells - 1 - int(blockIdx.x * THREADS + threadIdx.x); i >= 0; i -= gridDim.x * THREADS) {
    const uint4 cell = __ldg(a.values + i);
    finite &= is_finite(cell.x) & is_finite(cell.y) & is_finite(cell.z) & is_finite(cell.w);
  }
  if (!finite) *a.finite = false;
}
