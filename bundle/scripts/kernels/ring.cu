// Blending a window into a ring, and turning a slab of the ring into labels. The compiler is given C.

constexpr int THREADS = 384, CELLS = C / 8;
static_assert(THREADS % CELLS == 0, "a thread must keep its channels");

// A cell of the ring: eight 15-bit whole numbers, two to a word, and the exponent of the power of 2 that they count,
// in the two lowest bits of each word. It has FP16's size, a quarter of its rounding error, and FP32's range.
struct alignas(16) Packed {
  unsigned words[4];

  __device__ static Packed of(const Eight& sums) {
    float top = 0;
    UNROLL for (int i = 0; i < 8; ++i) top = fmaxf(top, fabsf(sums.v[i]));
    // The factor keeps the largest from rounding up to 2^14.
    const int exponent = max((__float_as_int(top * (1 + 0x1p-14f)) >> 23) - 13, 1);
    const float scale = __int_as_float((254 - exponent) << 23);
    Packed cell;
    UNROLL for (int i = 0; i < 4; ++i) {
      const unsigned high = __float2int_rn(sums.v[2 * i] * scale), low = __float2int_rn(sums.v[2 * i + 1] * scale);
      cell.words[i] = high << 17 | (low & 0x7FFF) << 2 | (exponent >> 2 * i & 3);
    }
    return cell;
  }

  __device__ Eight sums() const {
    int exponent = 0;
    UNROLL for (int i = 0; i < 4; ++i) exponent |= (words[i] & 3) << 2 * i;
    const float step = __int_as_float(exponent << 23);
    Eight result;
    UNROLL for (int i = 0; i < 8; ++i) result.v[i] = (int(words[i / 2] << i % 2 * 15) >> 17) * step;
    return result;
  }
};

struct Blend {
  Norm norm;                  // the network's last, which is taken here
  const uint4 *input, *skip;  // skip may be null
  const float *check, *weights;
  Packed* ring;
  int X, Y, Z, ring_X, ring_Y, ring_Z, x, y, z;  // the window starts at (x, y, z) of the ring, and wraps round
};

extern "C" __global__ __launch_bounds__(THREADS) void blend(const Blend a) {
  SHARED_CELLS(cells);
  if (*a.check - *a.check != 0) return;
  float2* const table = reinterpret_cast<float2*>(cells);
  if (threadIdx.x < C) table[threadIdx.x] = a.norm.line(threadIdx.x, C, a.X * a.Y * a.Z);
  __syncthreads();
  const int own = threadIdx.x % CELLS;
  float2 lines[8];
  UNROLL for (int i = 0; i < 8; ++i) lines[i] = table[8 * own + i];
  const auto wrap = [](int index, int size) { return index < size ? index : index - size; };
  for (int line = a.X * a.Y - 1 - blockIdx.x; line >= 0; line -= gridDim.x) {
    const long long row = wrap(a.x + line / a.Y, a.ring_X) * a.ring_Y + wrap(a.y + line % a.Y, a.ring_Y);
    for (int z = threadIdx.x / CELLS; z < a.Z; z += THREADS / CELLS) {
      const int voxel = line * a.Z + z;
      Packed* const target = a.ring + (row * a.ring_Z + wrap(a.z + z, a.ring_Z)) * CELLS + own;
      const Eight x = Eight::of(a.input[voxel * CELLS + own]), skip = Eight::of(a.skip ? a.skip[voxel * CELLS + own] : uint4{});
      const float weight = a.weights[voxel];
      Eight sum = Packed(*target).sums();
      const Eight features = x.normalised(a.norm, lines, skip);
      UNROLL for (int i = 0; i < 8; ++i) sum.v[i] += weight * features.v[i];
      *target = Packed::of(sum);
    }
  }
}

struct Choice {
  const Packed* slab;
  const float4* vectors;  // (classes, C)
  const short* ids;
  short* labels;          // dense
  int X, Y, Z, ring_Y, ring_Z, classes;
};

// Each voxel gets the id of its largest logit, the first on a tie, or 0 where none is above 0.
extern "C" __global__ __launch_bounds__(THREADS) void choose(const Choice a) {
  constexpr int AT_ONCE = 2, ROUND = 128;  // voxels of a thread, and classes in shared memory
  SHARED_CELLS(cells);
  float4* const vectors = reinterpret_cast<float4*>(cells);
  const int voxels = a.X * a.Y * a.Z, first = blockIdx.x * AT_ONCE * THREADS + threadIdx.x;
  Eight features[AT_ONCE][CELLS];
  float best[AT_ONCE] = {};
  int winner[AT_ONCE];
  UNROLL for (int n = 0; n < AT_ONCE; ++n) {
    const int voxel = min(first + n * THREADS, voxels - 1), line = voxel / a.Z;
    const long long row = line / a.Y * a.ring_Y + line % a.Y;
    UNROLL for (int c = 0; c < CELLS; ++c) features[n][c] = Packed(a.slab[(row * a.ring_Z + voxel % a.Z) * CELLS + c]).sums();
    winner[n] = -1;
  }
  for (int start = 0; start < a.classes; start += ROUND) {
    const int count = min(ROUND, a.classes - start);
    __syncthreads();
    for (int i = threadIdx.x; i < count * (C / 4); i += THREADS) vectors[i] = a.vectors[start * (C / 4) + i];
    __syncthreads();
    for (int k = 0; k < count; ++k) {
      float logits[AT_ONCE] = {};
      UNROLL for (int i = 0; i < C / 4; ++i) {
        const float4 w = vectors[k * (C / 4) + i];
        UNROLL for (int n = 0; n < AT_ONCE; ++n) {
          const float* f = features[n][i / 2].v + i % 2 * 4;
          logits[n] = fmaf(f[3], w.w, fmaf(f[2], w.z, fmaf(f[1], w.y, fmaf(f[0], w.x, logits[n]))));
        }
      }
      UNROLL for (int n = 0; n < AT_ONCE; ++n)
        if (logits[n] > best[n]) best[n] = logits[n], winner[n] = start + k;
    }
  }
  UNROLL for (int n = 0; n < AT_ONCE; ++n)
    if (first + n * THREADS < voxels) a.labels[first + n * THREADS] = winner[n] < 0 ? 0 : a.ids[winner[n]];
}
