// The three transforms of Winograd's F(TILE x TILE, 3x3), for TILE 2 or 4. Between them a GEMM kernel
// multiplies, treating each of the POINTS transformed positions as one group of a 1x1 convolution.
//
//   inputs:   [tile][point][channel]    stored type; channels padded with zeros to `pitch`
//   filters:  [point][filter][channel]  the same; in FP32, all high parts and then all low parts
//   products: [tile][point][filter]     float32
//
// A thread transforms one tile of one channel. NaN and infinity spread over the tiles that hold them.

#include "common/element.cuh"
#include "common/indexing.cuh"
#include "common/split_tf32.cuh"

constexpr int SIDE = TILE + 2, POINTS = SIDE * SIDE;

// Toom-Cook interpolation at 0, +-1 and infinity, or at 0, +-3/4, +-3/2 and infinity, which amplifies
// rounding half as much as the usual 0, +-1, +-2.
#if TILE == 2
// The input's transform is halved and the output's doubled, so that 16-bit inputs cannot overflow.
__device__ inline void expand_input(const float (&d)[4], float (&v)[4]) {
  v[0] = 0.5f * d[2] - 0.5f * d[0], v[1] = 0.5f * d[1] + 0.5f * d[2];
  v[2] = 0.5f * d[2] - 0.5f * d[1], v[3] = 0.5f * d[3] - 0.5f * d[1];
}
__device__ inline void expand_filter(const float (&g)[3], float (&u)[4]) {
  u[0] = -g[0], u[1] = 0.5f * (g[0] + g[2] + g[1]), u[2] = 0.5f * (g[0] + g[2] - g[1]), u[3] = g[2];
}
__device__ inline void contract(const float (&m)[4], float (&y)[2]) {
  y[0] = 2.0f * (m[0] + m[1] + m[2]), y[1] = 2.0f * (m[1] - m[2] + m[3]);
}
#else
constexpr float A = 0.75f, B = 1.5f, AA = A * A, BB = B * B;
__device__ inline void expand_input(const float (&d)[6], float (&v)[6]) {
  const float even_a = d[4] - BB * d[2], odd_a = d[3] - BB * d[1], even_b = d[4] - AA * d[2], odd_b = d[3] - AA * d[1];
  v[0] = AA * BB * d[0] - (AA + BB) * d[2] + d[4], v[5] = AA * BB * d[1] - (AA + BB) * d[3] + d[5];
  v[1] = even_a + A * odd_a, v[2] = even_a - A * odd_a, v[3] = even_b + B * odd_b, v[4] = even_b - B * odd_b;
}
__device__ inline void expand_filter(const float (&g)[3], float (&u)[6]) {
  constexpr float SCALE_A = 1 / (2 * AA * (AA - BB)), SCALE_B = 1 / (2 * BB * (BB - AA));
  const float even_a = g[0] + AA * g[2], even_b = g[0] + BB * g[2];
  u[0] = g[0] * (1 / (AA * BB)), u[5] = g[2];
  u[1] = SCALE_A * (even_a + A * g[1]), u[2] = SCALE_A * (even_a - A * g[1]);
  u[3] = SCALE_B * (even_b + B * g[1]), u[4] = SCALE_B * (even_b - B * g[1]);
}
__device__ inline void contract(const float (&m)[6], float (&y)[4]) {
  const float even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
  y[0] = m[0] + even_a + even_b, y[1] = A * odd_a + B * odd_b;
  y[2] = AA * even_a + BB * even_b, y[3] = A * AA * odd_a + B * BB * odd_b + m[5];
}
#endif

// Applies a one-dimensional transform to the rows and then to the columns.
template <int FROM, int TO>
__device__ __forceinline__ void transform(const float (&from)[FROM][FROM], float (&to)[TO][TO],
                                          void (&line)(const float (&)[FROM], float (&)[TO])) {
  float rows[FROM][TO];
#pragma unroll
  for (int i = 0; i < FROM; ++i) line(from[i], rows[i]);
#pragma unroll
  for (int j = 0; j < TO; ++j) {
    float column[FROM], result[TO];
#pragma unroll
    for (int i = 0; i < FROM; ++i) column[i] = rows[i][j];
    line(column, result);
#pragma unroll
    for (int i = 0; i < TO; ++i) to[i][j] = result[i];
  }
}

// A block takes 2^channel_bits channels of as many items (tiles or filters) as fill its threads.
struct Work {
  int items, pitch, channel_bits, nhwc;
  Divisor channel_blocks, tiles_w, tiles_h;

  __device__ bool locate(int& item, int& channel) const {
    item = blockIdx.x;
    channel = (channel_blocks.peel(item) << channel_bits) + (threadIdx.x & ((1 << channel_bits) - 1));
    item = item * (256 >> channel_bits) + (threadIdx.x >> channel_bits);
    return item < items && channel < pitch;
  }
};

#if PASS == 0
extern "C" __global__ void __launch_bounds__(256)
winograd_filters(const Element* w, Element* filters, const Shape shape, const Work work) {
  int filter, channel;
  const bool active = work.locate(filter, channel);
  wait_for_inputs();
  if (!active) return;
  w += (i64)filter * shape.c * 9 + (work.nhwc ? channel : channel * 9);
  float g[3][3], u[SIDE][SIDE];
#pragma unroll
  for (int i = 0; i < 9; ++i) g[i / 3][i % 3] = channel < shape.c ? to_float(w[i * (work.nhwc ? shape.c : 1)]) : 0.0f;
  transform(g, u, expand_filter);

  const i64 point_stride = (i64)shape.k * work.pitch;
  filters += (i64)filter * work.pitch + channel;
#pragma unroll
  for (int i = 0; i < POINTS; ++i) {
#if PRECISION == FP32
    split_weight(u[i / SIDE][i % SIDE], filters[i * point_stride], filters[(POINTS + i) * point_stride]);
#else
    filters[i * point_stride] = to_element(u[i / SIDE][i % SIDE]);
#endif
  }
}

#elif PASS == 1
extern "C" __global__ void __launch_bounds__(256)
winograd_inputs(const Element* x, Element* inputs, const Shape shape, const Work work) {
  int tile, channel;
  const bool active = work.locate(tile, channel);
  int n = tile;
  const int left = work.tiles_w.peel(n) * TILE - shape.pad_w, top = work.tiles_h.peel(n) * TILE - shape.pad_h;
  const i64 plane = (i64)shape.h * shape.w, pixel_stride = work.nhwc ? shape.c : 1;
  x += n * plane * shape.c + channel * (work.nhwc ? 1 : plane) + ((i64)top * shape.w + left) * pixel_stride;
  wait_for_inputs();
  if (!active) return;

  float d[SIDE][SIDE], v[SIDE][SIDE];
#pragma unroll
  for (int i = 0; i < SIDE; ++i, x += shape.w * pixel_stride)
#pragma unroll
    for (int j = 0; j < SIDE; ++j) {
      const bool exists = channel < shape.c && inside(top + i, shape.h) && inside(left + j, shape.w);
      d[i][j] = exists ? to_float(x[j * pixel_stride]) : 0.0f;
    }
  transform(d, v, expand_input);
  inputs += (i64)tile * POINTS * work.pitch + channel;
#pragma unroll
  for (int i = 0; i < POINTS; ++i) inputs[i * work.pitch] = to_element(v[i / SIDE][i % SIDE]);
}

#else
extern "C" __global__ void __launch_bounds__(256)
winograd_outputs(const float* products, const Element* bias, Element* y, const Shape shape,
                 const Work work AND_RESIDUAL) {
  [[maybe_unused]] const Residual residual = {y, first_residual};
  int tile, filter;
  const bool active = work.locate(tile, filter);
  int n = tile;
  const int left = work.tiles_w.peel(n) * TILE, top = work.tiles_h.peel(n) * TILE;
  const i64 plane = (i64)shape.p * shape.q, pixel_stride = work.nhwc ? shape.k : 1;
  y += n * plane * shape.k + filter * (work.nhwc ? 1 : plane) + ((i64)top * shape.q + left) * pixel_stride;
  products += (i64)tile * POINTS * shape.k + filter;
  wait_for_inputs();
  if (!active) return;

  float m[SIDE][SIDE], sums[TILE][TILE];
#pragma unroll
  for (int i = 0; i < POINTS; ++i) m[i / SIDE][i % SIDE] = products[i * shape.k];
  const float offset = load_bias(bias, filter);
  transform(m, sums, contract);
#if RESIDUAL
#pragma unroll
  for (int i = 0; i < TILE; ++i)
    residual.add_to(sums[i], [&](int j) { return y + ((i64)i * shape.q + j) * pixel_stride; },
                    [&](int j) { return (top + i < shape.p) & (left + j < shape.q); });
#endif
#pragma unroll
  for (int i = 0; i < TILE; ++i, y += shape.q * pixel_stride) {
    if (top + i >= shape.p) break;
    Vector<Element, TILE> row;
#pragma unroll
    for (int j = 0; j < TILE; ++j) row.at[j] = to_element(activate(sums[i][j] + offset));
    if (!work.nhwc && left + TILE <= shape.q && (u64)y % sizeof(row) == 0) {
      *(Vector<Element, TILE>*)y = row;
    } else {
#pragma unroll
      for (int j = 0; j < TILE; ++j)
        if (left + j < shape.q) y[j * pixel_stride] = row.at[j];
    }
  }
}
#endif
