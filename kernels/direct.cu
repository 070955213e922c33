// Direct convolution of any legal problem, on CUDA cores and with no workspace.
//
// Layouts: either, for images and for filters, chosen at run time like every size.
// Tiling:  a block takes THREADS x PIXELS consecutive output pixels, counted across samples, and
//          FILTERS filters of one group; a thread keeps PIXELS x FILTERS sums. The terms of a sum go
//          in stages of THREADS, whose weights and input offsets wait in shared memory.
// Limits:  none. NaN reaches only the outputs whose window holds it.
#include "common/element.cuh"
#include "common/indexing.cuh"
#include "common/strides.cuh"

constexpr int THREADS = 128;
constexpr int BATCH = PIXELS == 1 ? 8 : 4;  // terms whose loads are in flight together

// Where a term's input lies, from the corner of the window.
struct alignas(16) Tap {
  i64 offset;
  u32 row, column;
};

constexpr u32 NO_ROW = 1u << 31;  // outside the image from any corner

// Returns the remainder and leaves the quotient in `number`.
__device__ inline int peel(i64& number, int divisor) {
  const i64 quotient = number / divisor;
  const int remainder = number - quotient * divisor;
  number = quotient;
  return remainder;
}

extern "C" __global__ void __launch_bounds__(THREADS)
direct(const Element* x, const Element* w, const Element* bias, Element* y, Shape shape,
       int channels_last, int weights_channels_last, int filter_blocks, i64 tiles AND_RESIDUAL) {
  __shared__ Tap taps[THREADS];
  __shared__ Vector<float, FILTERS> weights[THREADS];
  const Strides in(channels_last, shape.c, shape.h, shape.w), out(channels_last, shape.k, shape.p, shape.q);
  const Strides filter(weights_channels_last, shape.group_c, shape.r, shape.s);
  const i64 pixels = (i64)shape.n * shape.p * shape.q, terms = filter.n;
  const int groups = shape.k / shape.group_k;
  wait_for_inputs();

  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    i64 pixel_block = tile;
    const int skipped = peel(pixel_block, filter_blocks) * FILTERS, group = peel(pixel_block, groups);
    const int first_filter = group * shape.group_k + skipped, filters = min(FILTERS, shape.group_k - skipped);
    const i64 first_pixel = pixel_block * (THREADS * PIXELS) + threadIdx.x;

    // Pixels and filters past the end repeat the last one, and are not stored.
    i64 corner[PIXELS], target[PIXELS];
    int top[PIXELS], left[PIXELS];
#pragma unroll
    for (int i = 0; i < PIXELS; ++i) {
      i64 n = min(first_pixel + i * THREADS, pixels - 1);
      const int q = peel(n, shape.q), p = peel(n, shape.p);
      top[i] = p * shape.stride_h - shape.pad_h;
      left[i] = q * shape.stride_w - shape.pad_w;
      corner[i] = in.at(n, group * shape.group_c, top[i], left[i]);
      target[i] = out.at(n, first_filter, p, q);
    }

    float total[PIXELS][FILTERS] = {}, partial[PIXELS][FILTERS] = {};
    for (i64 first_term = 0; first_term < terms; first_term += THREADS) {
      // Each thread looks up one term. They follow the input's memory order, to reuse its cache lines.
      const int count = min(terms - first_term, (i64)THREADS);
      Tap tap = {0, NO_ROW, 0};
      Vector<float, FILTERS> weight = {};
      if (threadIdx.x < count) {
        i64 term = first_term + threadIdx.x;
        const int inner_channel = channels_last ? peel(term, shape.group_c) : 0;
        const int s = peel(term, shape.s), r = peel(term, shape.r), c = inner_channel + term;
        tap.row = r * shape.dilation_h;
        tap.column = s * shape.dilation_w;
        tap.offset = in.at(0, c, tap.row, tap.column);
#pragma unroll
        for (int f = 0; f < FILTERS; ++f)
          weight.at[f] = to_float(w[filter.at(first_filter + min(f, filters - 1), c, r, s)]);
      }
      __syncthreads();
      taps[threadIdx.x] = tap;
      weights[threadIdx.x] = weight;
      __syncthreads();

#pragma unroll 1
      for (int first = 0; first < count; first += BATCH) {
        Element values[BATCH][PIXELS];
#pragma unroll
        for (int t = 0; t < BATCH; ++t) {
          tap = taps[first + t];
#pragma unroll
          for (int i = 0; i < PIXELS; ++i) {
            const bool valid = inside(top[i] + tap.row, shape.h) & inside(left[i] + tap.column, shape.w);
            values[t][i] = valid ? x[corner[i] + tap.offset] : Element(0);
          }
        }
#pragma unroll
        for (int t = 0; t < BATCH; ++t) {
          weight = weights[first + t];
#pragma unroll
          for (int i = 0; i < PIXELS; ++i)
#pragma unroll
            for (int f = 0; f < FILTERS; ++f)
              partial[i][f] = fmaf(to_float(values[t][i]), weight.at[f], partial[i][f]);
        }
      }

      // What the total cannot absorb starts the next stage, so the error does not grow with the length.
#pragma unroll
      for (int i = 0; i < PIXELS; ++i)
#pragma unroll
        for (int f = 0; f < FILTERS; ++f) {
          const float sum = total[i][f] + partial[i][f];
          partial[i][f] = isfinite(sum) ? partial[i][f] - (sum - total[i][f]) : 0.0f;
          total[i][f] = sum;
        }
    }

#if RESIDUAL
#pragma unroll
    for (int i = 0; i < PIXELS; ++i)
      Residual{y, first_residual}.add_to(total[i], [&](int f) { return y + target[i] + f * out.c; },
                                         [&](int f) { return f < filters; });
#endif
#pragma unroll
    for (int f = 0; f < FILTERS; ++f) {
      if (f >= filters) break;
      const float offset = load_bias(bias, first_filter + f);
#pragma unroll
      for (int i = 0; i < PIXELS; ++i)
        if (first_pixel + i * THREADS < pixels)
          y[target[i] + f * out.c] = to_element(activate(total[i][f] + offset));
    }
  }
}
