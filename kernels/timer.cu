// What the timer runs around a candidate: random operands, clock readings, and the check of its output.
//
// Tensors are dense, in the precision that the host defines; their layouts arrive as strides.
// The check shares no indexing with any algorithm, so that one mistake cannot hide in both.
#include "common/element.cuh"
#include "common/indexing.cuh"

constexpr int CLOCK_SLOTS = 15;

struct Strides { i64 outer, channel, row, column; };
struct Position { int n, k, p, q; };

// The host passes structs as 32-bit words.
struct PackedStrides {
  u32 words[8];

  __device__ i64 at(int axis) const { return (i64)words[2 * axis + 1] << 32 | words[2 * axis]; }
  __device__ Strides unpack() const { return {at(0), at(1), at(2), at(3)}; }
};

__device__ inline i64 thread_index() { return (i64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline i64 thread_count() { return (i64)gridDim.x * blockDim.x; }

// Appends the time to log[1..]; log[0] counts the readings.
extern "C" __global__ void read_clock(u64* log) {
  wait_for_inputs();
  const u64 now = global_time_ns(), count = log[0];
  if (count < CLOCK_SLOTS) log[1 + count] = now;
  log[0] = count + 1;
}

// Normal numbers: SplitMix64 of the index, then Box and Muller's transform.
extern "C" __global__ void fill_normal(Element* values, i64 pairs, int seed, float scale) {
  wait_for_inputs();
  for (i64 pair = thread_index(); pair < pairs; pair += thread_count()) {
    u64 bits = (pair + ((u64)seed << 48)) * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBull;
    bits ^= bits >> 31;
    const float uniform = ((u32)(bits >> 41) + 0.5f) / (1 << 23);  // never 0 or 1
    const float radius = scale * sqrtf(-2.0f * logf(uniform)), angle = (u32)bits * 1.4629181e-9f;
    values[2 * pair] = to_element(radius * __cosf(angle));
    values[2 * pair + 1] = to_element(radius * __sinf(angle));
  }
}

// The forward output at each position in float64, before the activation. One warp a position.
extern "C" __global__ void reference_at(
    const Element* x, const Element* w, const Element* bias, const Position* positions, double* expected,
    Shape shape, PackedStrides packed_x, PackedStrides packed_w) {
  __shared__ double sums[32];
  const Strides in = packed_x.unpack(), filter = packed_w.unpack();
  wait_for_inputs();
  const Position at = positions[blockIdx.x];
  x += at.n * in.outer + (i64)(at.k / shape.group_k) * shape.group_c * in.channel;
  w += at.k * filter.outer;
  const i64 top = (i64)at.p * shape.stride_h - shape.pad_h, left = (i64)at.q * shape.stride_w - shape.pad_w;
  const u32 taps = shape.r * shape.s;
  double sum = 0.0;
  for (i64 term = threadIdx.x; term < (i64)shape.group_c * taps; term += 32) {
    const i64 c = term / taps;
    const u32 tap = term - c * taps, r = tap / shape.s, s = tap % shape.s;
    const i64 row = top + (i64)r * shape.dilation_h, column = left + (i64)s * shape.dilation_w;
    if (row < 0 || row >= shape.h || column < 0 || column >= shape.w) continue;
    sum += (double)to_float(x[c * in.channel + row * in.row + column * in.column]) *
           to_float(w[c * filter.channel + r * filter.row + s * filter.column]);
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (int lane = 1; lane < 32; ++lane) sum += sums[lane];
  expected[blockIdx.x] = sum + load_bias(bias, at.k);
}

// `band` is the output with guards on both sides, all of whose bits were set before the candidate ran.
// Raises flags[0] if an output is not finite, and flags[1] if a guard has changed.
extern "C" __global__ void inspect(
    const Element* band, i64 band_vectors, i64 first_output, i64 outputs, const i64* offsets,
    int offset_count, float* values, u32* flags) {
  constexpr u32 ALL_BITS = ELEMENT_BYTES == 2 ? 0xFFFF : 0xFFFFFFFF;
  constexpr u32 EXPONENT = PRECISION == FP16 ? 0x7C00 : PRECISION == BF16 ? 0x7F80 : 0x7F800000;
  wait_for_inputs();
  for (i64 index = thread_index(); index < offset_count; index += thread_count()) {
    values[index] = to_float(band[first_output + offsets[index]]);
  }
  bool not_finite = false, overrun = false;
  for (i64 index = thread_index(); index < band_vectors; index += thread_count()) {
    const Vector<u32, 4> words = reinterpret_cast<const Vector<u32, 4>*>(band)[index];
    const i64 first = index * VECTOR_ELEMENTS - first_output;
    const int valid = first < 0 || first >= outputs ? 0 : outputs - first > 8 ? 8 : (int)(outputs - first);
#pragma unroll
    for (int e = 0; e < VECTOR_ELEMENTS; ++e) {
      const u32 bits = words.at[e * ELEMENT_BYTES / 4] >> (e * ELEMENT_BYTES % 4 * 8) & ALL_BITS;
      not_finite |= e < valid && (bits & EXPONENT) == EXPONENT;
      overrun |= e >= valid && bits != ALL_BITS;
    }
  }
  if (not_finite) flags[0] = 1;
  if (overrun) flags[1] = 1;
}
