// Both gradients of any legal problem, on CUDA cores and with no workspace.
//
// Layouts: either, for images and for filters, chosen at run time like every size. The arrays come in their
//          forward roles: `x` is written by the input gradient, `w` and `bias` by the weight gradient.
// Tiling:  a thread for each value of the input gradient; a block for each of the weight gradient.
// Limits:  none. NaN reaches only the results whose sum holds it.
#include "common/compensated_sum.cuh"
#include "common/element.cuh"
#include "common/indexing.cuh"
#include "common/strides.cuh"

// Returns the remainder and leaves the quotient in `number`.
__device__ inline int take(i64& number, int divisor) {
  const int remainder = number % divisor;
  number /= divisor;
  return remainder;
}

// The output that meets the input at `padded` under the tap `reach` into its window, or -1.
__device__ inline int output_at(int padded, int reach, int stride, int outputs) {
  const int start = padded - reach;
  return start >= 0 && start % stride == 0 && start / stride < outputs ? start / stride : -1;
}

extern "C" __global__ void __launch_bounds__(THREADS)
direct_dgrad(Element* x, const Element* w, const Element* bias, const Element* dy, Shape shape, int channels_last,
             int weights_channels_last AND_RESIDUAL) {
  const Strides in(channels_last, shape.c, shape.h, shape.w), out(channels_last, shape.k, shape.p, shape.q);
  const Strides filter(weights_channels_last, shape.group_c, shape.r, shape.s);
  wait_for_inputs();
  for (i64 at = (i64)blockIdx.x * THREADS + threadIdx.x; at < shape.n * in.n; at += (i64)gridDim.x * THREADS) {
    i64 n = at;
    int c = channels_last ? take(n, shape.c) : 0;
    const int column = take(n, shape.w), row = take(n, shape.h);
    if (!channels_last) c = take(n, shape.c);
    const int first_filter = c / shape.group_c * shape.group_k;
    CompensatedSum sum;
    for (int r = 0; r < shape.r; ++r) {
      const int p = output_at(row + shape.pad_h, r * shape.dilation_h, shape.stride_h, shape.p);
      for (int s = 0; s < shape.s && p >= 0; ++s) {
        const int q = output_at(column + shape.pad_w, s * shape.dilation_w, shape.stride_w, shape.q);
        if (q < 0) continue;
        const Element* const pixel = dy + out.at(n, first_filter, p, q);
        const Element* const tap = w + filter.at(first_filter, c % shape.group_c, r, s);
#pragma unroll 4
        for (int k = 0; k < shape.group_k; ++k) sum.add(to_float(pixel[k * out.c]), to_float(tap[k * filter.n]));
      }
    }
    if (RESIDUAL) sum.total += to_float(first_residual[at]);
    x[at] = to_element(activate(sum.total + load_bias(bias, c)));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
direct_wgrad(const Element* x, Element* w, Element* bias, const Element* dy, Shape shape, int channels_last,
             int weights_channels_last) {
  __shared__ float sums[THREADS];
  const Strides in(channels_last, shape.c, shape.h, shape.w), out(channels_last, shape.k, shape.p, shape.q);
  const Strides filter(weights_channels_last, shape.group_c, shape.r, shape.s);
  const i64 weights = shape.k * filter.n, pixels = (i64)shape.n * shape.p * shape.q;
  wait_for_inputs();
  for (i64 result = blockIdx.x; result < weights + (bias ? shape.k : 0); result += gridDim.x) {
    const bool is_bias = result >= weights;
    i64 k = result;
    const int s = take(k, shape.s), r = take(k, shape.r), c = take(k, shape.group_c);
    if (is_bias) k = result - weights;
    const int channel = k / shape.group_k * shape.group_c + c;
    CompensatedSum sum;
    for (i64 pixel = threadIdx.x; pixel < pixels; pixel += THREADS) {
      i64 n = pixel;
      const int q = take(n, shape.q), p = take(n, shape.p);
      const int row = p * shape.stride_h - shape.pad_h + r * shape.dilation_h;
      const int column = q * shape.stride_w - shape.pad_w + s * shape.dilation_w;
      if (is_bias || (inside(row, shape.h) && inside(column, shape.w)))
        sum.add(to_float(dy[out.at(n, k, p, q)]), is_bias ? 1.0f : to_float(x[in.at(n, channel, row, column)]));
    }
    sums[threadIdx.x] = sum.total;
    for (int half = THREADS / 2; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) *(is_bias ? bias + k : w + filter.at(k, c, r, s)) = to_element(sums[0]);
    __syncthreads();
  }
}
