// The kernels around the transforms of an overlap-save convolution.
//
// Layouts: either, chosen at run time. A plane is one channel of one tile, as height x width floats;
//          planes lie as [tile][channel], and the filters' as [filter][channel of the group].
// Spectra: cuFFT transforms a plane in place as height x width / 2 complex numbers, so one kind of plan
//          serves both directions. `fft_multiply` separates the even and odd columns that this mixes.
// Limits:  the width is a multiple of 4, and a launch has under 2^31 threads. NaN or infinity spoils
//          the tiles that hold it, and a tile never spans two samples.
#include "common/element.cuh"
#include "common/indexing.cuh"
#include "common/strides.cuh"

constexpr int THREADS = 256;

__device__ inline int thread_index() { return blockIdx.x * THREADS + threadIdx.x; }

#ifndef PRODUCT_TILES

struct Tiling {
  int height, width;
  int outputs_h, outputs_w;  // of one tile
  Divisor down, across;      // tiles in an image
};

// The order of a launch's threads, from the fastest. A few channels come first in NHWC, so that whole
// sectors move on the image's side as well as on the planes'.
struct Order {
  Divisor near_channels, columns, rows, far_channels;
  int count;  // tiles, or filters
};

// A thread's four values. `item` counts from the launch's first tile or filter.
struct Place {
  int channel, column, row, item;

  __device__ explicit Place(const Order& order) : item(thread_index()) {
    channel = order.near_channels.peel(item);
    column = order.columns.peel(item);
    row = order.rows.peel(item);
    channel += order.far_channels.peel(item) * order.near_channels.value;
  }

  __device__ i64 plane(int channels, const Tiling& tiling) const {
    return ((i64)item * channels + channel) * (tiling.height * tiling.width);
  }
};

// The sample of a tile, and its first output.
struct Origin {
  int n, p, q;

  __device__ Origin(const Tiling& tiling, int tile) : n(tile) {
    q = tiling.across.peel(n) * tiling.outputs_w;
    p = tiling.down.peel(n) * tiling.outputs_h;
  }
};

// Dilates, scales and pads the filters.
extern "C" __global__ void __launch_bounds__(THREADS)
fft_filters(const Element* w, float* planes, Shape shape, Tiling tiling, Order order, int channels_last,
            float scale) {
  const Place at(order);
  const Strides strides(channels_last, shape.group_c, shape.r, shape.s);
  const int r = at.row / shape.dilation_h;
  wait_for_inputs();
  if (at.item >= order.count || at.channel >= shape.group_c) return;
  Vector<float, 4> values = {};
  if (r < shape.r && r * shape.dilation_h == at.row) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = 4 * at.column + i, s = column / shape.dilation_w;
      if (s < shape.s && s * shape.dilation_w == column)
        values.at[i] = scale * to_float(w[strides.at(at.item, at.channel, r, s)]);
    }
  }
  *(Vector<float, 4>*)(planes + at.plane(shape.group_c, tiling) + at.row * tiling.width + 4 * at.column) = values;
}

// Cuts the padded input into overlapping tiles; a thread takes four columns.
extern "C" __global__ void __launch_bounds__(THREADS)
fft_gather(const Element* x, float* planes, Shape shape, Tiling tiling, Order order, int channels_last,
           int first_tile) {
  const Place at(order);
  const Strides strides(channels_last, shape.c, shape.h, shape.w);
  const Origin origin(tiling, first_tile + min(at.item, order.count - 1));
  const u32 row = (u32)(origin.p * shape.stride_h - shape.pad_h) + at.row;
  const u32 column = (u32)(origin.q * shape.stride_w - shape.pad_w) + 4 * at.column;
  wait_for_inputs();
  if (at.item >= order.count || at.channel >= shape.c) return;
  Vector<float, 4> values = {};
  if (inside(row, shape.h)) {
    const Element* line = x + strides.at(origin.n, at.channel, row, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (inside(column + i, shape.w)) values.at[i] = to_float(line[(column + i) * strides.w]);
  }
  *(Vector<float, 4>*)(planes + at.plane(shape.c, tiling) + at.row * tiling.width + 4 * at.column) = values;
}

// Stores the outputs that did not wrap around and that the stride keeps; a thread takes four rows.
extern "C" __global__ void __launch_bounds__(THREADS)
fft_scatter(const float* planes, const Element* bias, Element* y, Shape shape, Tiling tiling, Order order,
            int channels_last, int first_tile AND_RESIDUAL) {
  const Place at(order);
  const Strides strides(channels_last, shape.k, shape.p, shape.q);
  const Origin origin(tiling, first_tile + min(at.item, order.count - 1));
  const int first_row = 4 * at.row, rows = min(tiling.outputs_h, shape.p - origin.p) - first_row;
  wait_for_inputs();
  if (at.item >= order.count || at.channel >= shape.k || at.column >= shape.q - origin.q) return;
  const float* from = planes + at.plane(shape.k, tiling) + at.column * shape.stride_w;
  const float offset = load_bias(bias, at.channel);
  float values[4] = {};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (i < rows) values[i] = from[(first_row + i) * shape.stride_h * tiling.width];
  Element* to = y + strides.at(origin.n, at.channel, origin.p, origin.q + at.column);
  Residual{y, first_residual}.add_to(values, [&](int i) { return to + (first_row + i) * strides.h; },
                                     [&](int i) { return i < rows; });
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (i < rows) to[(first_row + i) * strides.h] = to_element(activate(values[i] + offset));
}

#else

// A real plane's spectrum at the frequencies (u, v) and (u, v + width / 2).
struct Pair { float2 low, high; };

__device__ inline float2 times(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }

// sum += a * conj(b): the conjugate makes it a correlation.
__device__ inline void correlate(float2& sum, float2 a, float2 b) {
  sum = {fmaf(a.x, b.x, fmaf(a.y, b.y, sum.x)), fmaf(a.y, b.x, fmaf(-a.x, b.y, sum.y))};
}

// Twice the Pair, from the transform of (even columns + i odd columns) at (u, v) and at (-u, -v).
__device__ inline Pair separate(float2 here, float2 mirror, float2 twiddle) {
  const float2 even = {here.x + mirror.x, here.y - mirror.y};
  const float2 odd = times({here.y + mirror.y, mirror.x - here.x}, twiddle);
  return {{even.x + odd.x, even.y + odd.y}, {even.x - odd.x, even.y - odd.y}};
}

// Twice the inverse of that.
__device__ inline void merge(Pair pair, float2 twiddle, float2& here, float2& mirror) {
  const float2 even = {pair.low.x + pair.high.x, pair.low.y + pair.high.y};
  const float2 odd = times({pair.low.x - pair.high.x, pair.low.y - pair.high.y}, {twiddle.x, -twiddle.y});
  here = {even.x - odd.y, even.y + odd.x};
  mirror = {even.x + odd.y, odd.x - even.y};
}

// Sums over a group's channels. A thread takes one frequency and its mirror image, for PRODUCT_TILES
// tiles and PRODUCT_FILTERS filters. With one channel and one filter to a group it may work in place.
extern "C" __global__ void __launch_bounds__(THREADS)
fft_multiply(const float2* inputs, const float2* filters, float2* outputs, Shape shape, int height,
             Divisor columns, Divisor frequency_blocks, Divisor tile_blocks, Divisor filter_blocks, int tiles) {
  int group = thread_index() / 32;
  const int first_tile = tile_blocks.peel(group) * PRODUCT_TILES;
  const int skipped = filter_blocks.peel(group) * PRODUCT_FILTERS;
  const int here = frequency_blocks.peel(group) * 32 + threadIdx.x % 32;
  int u = here;
  const int v = columns.peel(u), mirror = (u ? height - u : 0) * columns.value + (v ? columns.value - v : 0);
  const i64 plane = height * columns.value;
  float2 twiddle;
  sincospif(-(float)v / columns.value, &twiddle.y, &twiddle.x);
  wait_for_inputs();
  if ((i64)group * shape.group_k >= shape.k || 2 * u > height || mirror < here) return;

  // Tiles and filters past the end repeat the last one, and are not stored.
  const int first_filter = group * shape.group_k + skipped;
  const int last_tile = tiles - 1 - first_tile, last_filter = shape.group_k - 1 - skipped;
  inputs += ((i64)first_tile * shape.c + group * shape.group_c) * plane;
  filters += (i64)first_filter * shape.group_c * plane;
  Pair sums[PRODUCT_TILES][PRODUCT_FILTERS] = {};
  for (int c = 0; c < shape.group_c; ++c, inputs += plane, filters += plane) {
    Pair input[PRODUCT_TILES];
#pragma unroll
    for (int t = 0; t < PRODUCT_TILES; ++t) {
      const float2* from = inputs + min(t, last_tile) * (shape.c * plane);
      input[t] = separate(from[here], from[mirror], twiddle);
    }
#pragma unroll
    for (int f = 0; f < PRODUCT_FILTERS; ++f) {
      const float2* from = filters + min(f, last_filter) * (shape.group_c * plane);
      const Pair filter = separate(from[here], from[mirror], twiddle);
#pragma unroll
      for (int t = 0; t < PRODUCT_TILES; ++t) {
        correlate(sums[t][f].low, input[t].low, filter.low);
        correlate(sums[t][f].high, input[t].high, filter.high);
      }
    }
  }

#pragma unroll
  for (int t = 0; t < PRODUCT_TILES; ++t)
#pragma unroll
    for (int f = 0; f < PRODUCT_FILTERS; ++f) {
      if (t > last_tile || f > last_filter) continue;
      float2* to = outputs + ((i64)(first_tile + t) * shape.k + first_filter + f) * plane;
      merge(sums[t][f], twiddle, to[here], to[mirror]);
    }
}

#endif
