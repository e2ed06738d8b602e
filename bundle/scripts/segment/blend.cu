// Blending a window into a ring, and turning a slab of the ring into labels. The compiler is given CHANNELS, and
// CLASSES_AT_ONCE: how many class vectors lie in shared memory.

constexpr int THREADS = 384, CELLS = CHANNELS / 8;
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

struct Extent {
  int x, y, z;
};

struct BlendArguments {
  Norm norm;                      // the network's last, which is taken here
  const uint4 *input, *residual;  // the residual may be null
  const float *check, *weights;
  Packed* ring;
  Extent size, ring_size, start;  // the window wraps round from its start in the ring
};

extern "C" __global__ __launch_bounds__(THREADS) void blend(const BlendArguments a) {
  SHARED_CELLS(cells);
  if (*a.check - *a.check != 0) return;  // It is not finite.
  Affine* const table = reinterpret_cast<Affine*>(cells);
  if (threadIdx.x < CHANNELS) table[threadIdx.x] = a.norm.of_channel(threadIdx.x, CHANNELS, a.size.x * a.size.y * a.size.z);
  __syncthreads();
  const int own = threadIdx.x % CELLS;
  Affine affines[8];
  UNROLL for (int i = 0; i < 8; ++i) affines[i] = table[8 * own + i];
  const auto wrap = [](int index, int size) { return index < size ? index : index - size; };
  for (int line = a.size.x * a.size.y - 1 - blockIdx.x; line >= 0; line -= gridDim.x) {
    const long long row = wrap(a.start.x + line / a.size.y, a.ring_size.x) * a.ring_size.y + wrap(a.start.y + line % a.size.y, a.ring_size.y);
    for (int z = threadIdx.x / CELLS; z < a.size.z; z += THREADS / CELLS) {
      const int voxel = line * a.size.z + z;
      Packed* const target = a.ring + (row * a.ring_size.z + wrap(a.start.z + z, a.ring_size.z)) * CELLS + own;
      const Eight x = Eight::of(a.input[voxel * CELLS + own]);
      const Eight residual = Eight::of(a.residual ? a.residual[voxel * CELLS + own] : uint4{});
      const float weight = a.weights[voxel];
      Eight sum = Packed(*target).sums();
      const Eight features = x.normalised(affines, residual);
      UNROLL for (int i = 0; i < 8; ++i) sum.v[i] += weight * features.v[i];
      *target = Packed::of(sum);
    }
  }
}

struct ChooseArguments {
  const Packed* slab;
  const float4* vectors;  // (classes, CHANNELS)
  const short* ids;
  short* labels;          // dense
  Extent size;
  int ring_y, ring_z, classes;
};

// Each voxel gets the id of its largest logit, the first on a tie, or 0 where none is above 0.
extern "C" __global__ __launch_bounds__(THREADS) void choose(const ChooseArguments a) {
  constexpr int OWN_VOXELS = 2;
  SHARED_CELLS(cells);
  float4* const vectors = reinterpret_cast<float4*>(cells);
  const int voxels = a.size.x * a.size.y * a.size.z, first = blockIdx.x * OWN_VOXELS * THREADS + threadIdx.x;
  Eight features[OWN_VOXELS][CELLS];
  float best[OWN_VOXELS] = {};
  int winner[OWN_VOXELS];
  UNROLL for (int n = 0; n < OWN_VOXELS; ++n) {
    const int voxel = min(first + n * THREADS, voxels - 1), line = voxel / a.size.z;
    const long long row = line / a.size.y * a.ring_y + line % a.size.y;
    UNROLL for (int c = 0; c < CELLS; ++c) features[n][c] = Packed(a.slab[(row * a.ring_z + voxel % a.size.z) * CELLS + c]).sums();
    winner[n] = -1;
  }
  for (int start = 0; start < a.classes; start += CLASSES_AT_ONCE) {
    const int count = min(CLASSES_AT_ONCE, a.classes - start);
    __syncthreads();
    for (int i = threadIdx.x; i < count * (CHANNELS / 4); i += THREADS) vectors[i] = a.vectors[start * (CHANNELS / 4) + i];
    __syncthreads();
    for (int k = 0; k < count; ++k) {
      float logits[OWN_VOXELS] = {};
      UNROLL for (int i = 0; i < CHANNELS / 4; ++i) {
        const float4 w = vectors[k * (CHANNELS / 4) + i];
        UNROLL for (int n = 0; n < OWN_VOXELS; ++n) {
          const float* f = features[n][i / 2].v + i % 2 * 4;
          logits[n] = fmaf(f[3], w.w, fmaf(f[2], w.z, fmaf(f[1], w.y, fmaf(f[0], w.x, logits[n]))));
        }
      }
      UNROLL for (int n = 0; n < OWN_VOXELS; ++n)
        if (logits[n] > best[n]) best[n] = logits[n], winner[n] = start + k;
    }
  }
  UNROLL for (int n = 0; n < OWN_VOXELS; ++n)
    if (first + n * THREADS < voxels) a.labels[first + n * THREADS] = winner[n] < 0 ? 0 : a.ids[winner[n]];
}
