// The timer's check of a 3-D problem: a written operand at sampled offsets, in float64 and before the activation.
//
// A block takes one offset. All four kernels have the same parameters, starting with the problem's first two
// operands. The check shares no indexing with any algorithm, so that one mistake cannot hide in both.
#include "common/element.cuh"
#include "common/volume.cuh"

constexpr int MOST_THREADS = 256;  // that share one sum

// A place in an array of five dimensions, or its sizes.
struct Index { i64 outer, channel, z, y, x; };

// The host passes structs as 32-bit words.
struct Strides {
  u32 words[10];

  __device__ i64 of(int axis) const { return (i64)words[2 * axis + 1] << 32 | words[2 * axis]; }
  __device__ double read(const Element* values, Index at) const {
    return to_float(values[at.outer * of(0) + at.channel * of(1) + at.z * of(2) + at.y * of(3) + at.x * of(4)]);
  }
};

__device__ inline i64 count(Index sizes) { return sizes.outer * sizes.channel * sizes.z * sizes.y * sizes.x; }

// Of the element at `offset` in a dense array.
__device__ inline Index place(i64 offset, Index sizes, bool channels_last = false) {
  const i64 voxels = sizes.z * sizes.y * sizes.x, within = offset % (sizes.channel * voxels);
  const i64 voxel = channels_last ? within / sizes.channel : within % voxels;
  const i64 channel = channels_last ? within % sizes.channel : within / voxels;
  return {offset / (sizes.channel * voxels), channel, voxel / sizes.x / sizes.y, voxel / sizes.x % sizes.y, voxel % sizes.x};
}

__device__ inline Index taps(const Volume& v, i64 outer, i64 channels) {
  return {outer, channels, v.depth.taps, v.height.taps, v.width.taps};
}

__device__ inline Index outputs(const Volume& v, i64 channels) {
  return {v.n, channels, v.depth.outputs, v.height.outputs, v.width.outputs};
}

// Whether the tap meets the input under this output, and where.
__device__ inline bool find_input(const Axis& axis, i64 output, i64 tap, i64& input) {
  input = output * axis.stride + tap * axis.dilation - axis.pad;
  return input >= 0 && input < axis.inputs;
}

// Whether the tap meets this input under an output, and which.
__device__ inline bool find_output(const Axis& axis, i64 input, i64 tap, i64& output) {
  const i64 start = input + axis.pad - tap * axis.dilation;
  output = start / axis.stride;
  return start >= 0 && start % axis.stride == 0 && output < axis.outputs;
}

// Fills the sides of `found`, along each axis in turn.
template <bool (*find)(const Axis&, i64, i64, i64&)>
__device__ inline bool meets(const Volume& v, Index at, Index tap, Index& found) {
  return find(v.depth, at.z, tap.z, found.z) && find(v.height, at.y, tap.y, found.y) && find(v.width, at.x, tap.x, found.x);
}

// Stores `start` plus the term at each place of an array of `sizes`, as the block's expected value.
template <typename Term>
__device__ inline void store_sum(double* expected, double start, Index sizes, Term term) {
  __shared__ double sums[MOST_THREADS];
  double sum = 0.0;
  for (i64 number = threadIdx.x; number < count(sizes); number += blockDim.x) sum += term(place(number, sizes));
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x != 0) return;
  for (u32 thread = 0; thread < blockDim.x; ++thread) start += sums[thread];
  expected[blockIdx.x] = start;
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
expected_output(const Element* x, const Element* w, const Element* bias, const i64* offsets, int channels_last,
                double* expected, Volume v, Strides x_strides, Strides w_strides) {
  wait_for_inputs();
  const Index at = place(offsets[blockIdx.x], outputs(v, v.k), channels_last);
  store_sum(expected, load_bias(bias, at.channel), taps(v, 1, v.group_c), [&](Index tap) {
    Index in = {at.outer, at.channel / v.group_k * v.group_c + tap.channel};
    tap.outer = at.channel;
    return meets<find_input>(v, at, tap, in) ? x_strides.read(x, in) * w_strides.read(w, tap) : 0.0;
  });
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
expected_input(const Element* dy, const Element* w, const Element* bias, const i64* offsets, int channels_last,
               double* expected, Volume v, Strides dy_strides, Strides w_strides) {
  wait_for_inputs();
  const Index sizes = {v.n, v.c, v.depth.inputs, v.height.inputs, v.width.inputs};
  const Index at = place(offsets[blockIdx.x], sizes, channels_last);
  store_sum(expected, load_bias(bias, at.channel), taps(v, v.group_k, 1), [&](Index tap) {
    tap.outer += at.channel / v.group_c * v.group_k;
    tap.channel = at.channel % v.group_c;
    Index out = {at.outer, tap.outer};
    return meets<find_output>(v, at, tap, out) ? dy_strides.read(dy, out) * w_strides.read(w, tap) : 0.0;
  });
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
expected_weight(const Element* x, const Element* dy, const Element*, const i64* offsets, int channels_last,
                double* expected, Volume v, Strides x_strides, Strides dy_strides) {
  wait_for_inputs();
  const Index tap = place(offsets[blockIdx.x], taps(v, v.k, v.group_c), channels_last);
  store_sum(expected, 0.0, outputs(v, 1), [&](Index out) {
    Index in = {out.outer, tap.outer / v.group_k * v.group_c + tap.channel};
    out.channel = tap.outer;
    return meets<find_input>(v, out, tap, in) ? x_strides.read(x, in) * dy_strides.read(dy, out) : 0.0;
  });
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS)
expected_bias(const Element*, const Element* dy, const Element*, const i64* offsets, int, double* expected, Volume v,
              Strides, Strides dy_strides) {
  wait_for_inputs();
  const i64 k = offsets[blockIdx.x];
  store_sum(expected, 0.0, outputs(v, 1), [&](Index out) {
    out.channel = k;
    return dy_strides.read(dy, out);
  });
}
