// What the timer runs around a candidate: random operands, clock readings, and the check of its output.
//
// Tensors are dense, in the precision that the host defines; their layouts arrive as strides.
// The check shares no indexing with any algorithm, so that one mistake cannot hide in both.
#include "common/element.cuh"
#include "common/indexing.cuh"

constexpr int CLOCK_SLOTS = 15;
constexpr int MOST_THREADS = 256;  // that share one sum

struct Position { int outer, channel, row, column; };

struct Tensor {
  const Element* values;
  i64 outer, channel, row, column;  // strides

  __device__ double at(i64 i, i64 j, i64 y, i64 x) const {
    return to_float(values[i * outer + j * channel + y * row + x * column]);
  }
};

// The host passes structs as 32-bit words.
struct PackedStrides {
  u32 words[8];

  __device__ i64 at(int axis) const { return (i64)words[2 * axis + 1] << 32 | words[2 * axis]; }
  __device__ Tensor over(const Element* values) const { return {values, at(0), at(1), at(2), at(3)}; }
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

// Stores the total of the threads' sums, and `bias`, as the block's expected value.
__device__ inline void store_total(double sum, float bias, double* expected) {
  __shared__ double sums[MOST_THREADS];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (u32 thread = 1; thread < blockDim.x; ++thread) sum += sums[thread];
  expected[blockIdx.x] = sum + bias;
}

// The four kernels below give a written operand at each position, in float64 and before the activation.
// A block takes one position. All have the same parameters, starting with the problem's first two operands.

extern "C" __global__ void expected_output(
    const Element* first, const Element* second, const Element* bias, const Position* positions,
    double* expected, Shape shape, PackedStrides first_strides, PackedStrides second_strides) {
  const Tensor x = first_strides.over(first), w = second_strides.over(second);
  wait_for_inputs();
  const Position at = positions[blockIdx.x];
  const i64 first_c = (i64)(at.channel / shape.group_k) * shape.group_c;
  const i64 top = (i64)at.row * shape.stride_h - shape.pad_h;
  const i64 left = (i64)at.column * shape.stride_w - shape.pad_w;
  const u32 taps = shape.r * shape.s;
  double sum = 0.0;
  for (i64 term = threadIdx.x; term < (i64)shape.group_c * taps; term += blockDim.x) {
    const i64 c = term / taps;
    const u32 tap = term - c * taps, r = tap / shape.s, s = tap % shape.s;
    const i64 row = top + (i64)r * shape.dilation_h, column = left + (i64)s * shape.dilation_w;
    if (row < 0 || row >= shape.h || column < 0 || column >= shape.w) continue;
    sum += x.at(at.outer, first_c + c, row, column) * w.at(at.channel, c, r, s);
  }
  store_total(sum, load_bias(bias, at.channel), expected);
}

extern "C" __global__ void expected_input(
    const Element* first, const Element* second, const Element* bias, const Position* positions,
    double* expected, Shape shape, PackedStrides first_strides, PackedStrides second_strides) {
  const Tensor dy = first_strides.over(first), w = second_strides.over(second);
  wait_for_inputs();
  const Position at = positions[blockIdx.x];
  const i64 first_k = (i64)(at.channel / shape.group_c) * shape.group_k;
  const u32 taps = shape.r * shape.s;
  double sum = 0.0;
  for (i64 term = threadIdx.x; term < (i64)shape.group_k * taps; term += blockDim.x) {
    const i64 k = term / taps;
    const u32 tap = term - k * taps, r = tap / shape.s, s = tap % shape.s;
    // Where a window must start for this tap to meet the pixel.
    const i64 top = (i64)at.row + shape.pad_h - (i64)r * shape.dilation_h;
    const i64 left = (i64)at.column + shape.pad_w - (i64)s * shape.dilation_w;
    if (top < 0 || left < 0 || top % shape.stride_h || left % shape.stride_w) continue;
    const i64 p = top / shape.stride_h, q = left / shape.stride_w;
    if (p >= shape.p || q >= shape.q) continue;
    sum += dy.at(at.outer, first_k + k, p, q) * w.at(first_k + k, at.channel % shape.group_c, r, s);
  }
  store_total(sum, load_bias(bias, at.channel), expected);
}

extern "C" __global__ void expected_weight(
    const Element* first, const Element* second, const Element*, const Position* positions,
    double* expected, Shape shape, PackedStrides first_strides, PackedStrides second_strides) {
  const Tensor x = first_strides.over(first), dy = second_strides.over(second);
  wait_for_inputs();
  const Position at = positions[blockIdx.x];
  const i64 c = (i64)(at.outer / shape.group_k) * shape.group_c + at.channel;
  const i64 top = (i64)at.row * shape.dilation_h - shape.pad_h;
  const i64 left = (i64)at.column * shape.dilation_w - shape.pad_w;
  double sum = 0.0;
  for (i64 term = threadIdx.x; term < (i64)shape.n * shape.p * shape.q; term += blockDim.x) {
    const i64 q = term % shape.q, p = term / shape.q % shape.p, n = term / shape.q / shape.p;
    const i64 row = top + p * shape.stride_h, column = left + q * shape.stride_w;
    if (row < 0 || row >= shape.h || column < 0 || column >= shape.w) continue;
    sum += x.at(n, c, row, column) * dy.at(n, at.outer, p, q);
  }
  store_total(sum, 0.0f, expected);
}

extern "C" __global__ void expected_bias(
    const Element*, const Element* second, const Element*, const Position* positions,
    double* expected, Shape shape, PackedStrides, PackedStrides second_strides) {
  const Tensor dy = second_strides.over(second);
  wait_for_inputs();
  const int k = positions[blockIdx.x].outer;
  double sum = 0.0;
  for (i64 term = threadIdx.x; term < (i64)shape.n * shape.p * shape.q; term += blockDim.x) {
    sum += dy.at(term / shape.q / shape.p, k, term / shape.q % shape.p, term % shape.q);
  }
  store_total(sum, 0.0f, expected);
}

// Follows the kernel that gave the `expected` sums at these offsets, at any rank. A block takes one.
extern "C" __global__ void add_residual(const Element* residual, const i64* offsets, double* expected) {
  wait_for_inputs();
  expected[blockIdx.x] += to_float(residual[offsets[blockIdx.x]]);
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
