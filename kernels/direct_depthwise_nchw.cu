// Depthwise convolution, NCHW. Filters are K x R x S in either weight layout.
//
// A thread computes TILE_H x TILE_W outputs of one plane, reading its window straight into registers,
// row by row; neighbours' overlap is served by L1. Tiles are numbered through all planes, so a small
// plane leaves no lane idle. There is no shared memory and no barrier.
// STORE_WIDTH divides Q.
#include "common/depthwise_row.cuh"

static_assert(TILE_W % STORE_WIDTH == 0 && (STORE_WIDTH == 1 || SPACING_W == 1));

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) direct_depthwise_nchw(
    const Element* x, const Element* w, const Element* bias, Element* y, Shape shape, Axis down, Axis across,
    Divisor filters, Divisor multiplier AND_RESIDUAL) {
  int plane = blockIdx.x * blockDim.x + threadIdx.x;
  const int q = SPACING_W == 1 ? across.tiles.peel(plane) * TILE_W : across.peel(plane, TILE_W);
  const int p = down.peel(plane, TILE_H);
  int n = plane;
  const int k = filters.peel(n);

  const int top = p / UP_H * shape.stride_h - shape.pad_h, left = q / UP_W * shape.stride_w - shape.pad_w - LEAD;
  const Element* corner = x + ((i64)multiplier.divide(plane) * SOURCES * shape.h + top) * shape.w + left;
  const int row_bytes = shape.dilation_h * shape.w * ELEMENT_BYTES;
  const int out_row_bytes = down.spacing.value * shape.q * ELEMENT_BYTES;
  const Element* filter = w + k * SOURCES * TAPS;
  Element* out = y + ((i64)plane * shape.p + p) * shape.q + q;
  Row window[ROWS];
  const auto load_row = [&](int row) {
    window[row].load(advance(corner, row, row_bytes), inside(top + row * shape.dilation_h, shape.h), left, shape.w);
  };

  // Filter, bias, residual and as much of the window as fits are all in flight at once.
  constexpr int AHEAD = rows_ahead(WIDTH == 1 ? COLUMNS : ceil_div(COLUMNS * ELEMENT_BYTES, 4) + 1);
  if (never(corner, filter, out)) return;
  wait_for_inputs();
  if (n >= shape.n) return;
  float sums[TILE_H][TILE_W];
#if SOURCES > 1
#pragma unroll
  for (int source = 0; source < SOURCES; ++source, corner += (i64)shape.h * shape.w, filter += TAPS)
#else
  constexpr int source = 0;
#endif
  {
#pragma unroll
    for (int row = 0; row < AHEAD; ++row) load_row(row);
    float taps[TAPS];
#pragma unroll
    for (int e = 0; e < TAPS; ++e) taps[e] = to_float(filter[e]);
    if (source == 0) {
      const float start = load_or_zero<1>(bias + k, bias != nullptr).get(0);
#pragma unroll
      for (int e = 0; e < TILE_H * TILE_W; ++e) sums[e / TILE_W][e % TILE_W] = start;
#if RESIDUAL
#pragma unroll
      for (int e = 0; e < TILE_H * TILE_W; e += STORE_WIDTH) {
        const int i = e / TILE_W, j = e % TILE_W;
        const bool exists = (p + i * down.spacing.value < shape.p) & (q + j * SPACING_W < shape.q);
        add_residuals<STORE_WIDTH>(&sums[i][j], {y, first_residual}, advance(out, i, out_row_bytes) + j * SPACING_W, exists);
      }
#endif
    }

#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float values[COLUMNS];
#pragma unroll
      for (int column = 0; column < COLUMNS; ++column) values[column] = window[row].get(column);
#pragma unroll
      for (int i = 0; i < TILE_H; ++i) {
        const int r = filter_row(row, i);
        if (!inside(r, R)) continue;
#pragma unroll
        for (int s = 0; s < S; ++s)
#pragma unroll
          for (int j = 0; j < TILE_W; ++j)
            if (meets_pixel(j, s)) sums[i][j] += values[column_under(j, s)] * taps[tap_at(r, s)];
        if (r + UP_H < R || source < SOURCES - 1) continue;
#pragma unroll
        for (int j = 0; j < TILE_W; j += STORE_WIDTH) {
          const Packed<STORE_WIDTH> values = finish<STORE_WIDTH>(&sums[i][j]);
          if ((p + i * down.spacing.value < shape.p) & (q + j * SPACING_W < shape.q))
            *(Packed<STORE_WIDTH>*)(advance(out, i, out_row_bytes) + j * SPACING_W) = values;
        }
      }
      if (row + AHEAD < ROWS) load_row(row + AHEAD);
    }
  }
}
