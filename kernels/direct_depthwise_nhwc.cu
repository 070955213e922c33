// Depthwise convolution, NHWC. Filters are K x R x S in either weight layout.
//
// A thread computes TILE_H x TILE_W pixels of WIDTH neighbouring filters, reading its window straight
// into registers, row by row. A block takes a slab of `lanes` (at most MOST_LANES) such vectors over
// several tiles; the slab's filters pass through shared memory, since lanes' taps lie R x S apart.
// INPUTS is WIDTH, or 1 when a channel multiplier makes the thread's filters share one channel.
// ROLLED keeps the loop over filter rows, for filters too large to unroll.
#include "common/depthwise.cuh"

static_assert(INPUTS == WIDTH || INPUTS == 1);
static_assert(!ROLLED || TILE_H == 1);
static_assert(WIDTH % SOURCES == 0);

constexpr int RESULTS = WIDTH / SOURCES;  // channels that a thread writes

__device__ inline void widen(float (&values)[COLUMNS][INPUTS], const Packed<INPUTS> (&row)[COLUMNS]) {
#pragma unroll
  for (int e = 0; e < COLUMNS * INPUTS; ++e) values[e / INPUTS][e % INPUTS] = row[e / INPUTS].get(e % INPUTS);
}

// One filter row, whose weights are `tap(filter, s)`, over one row of the window.
template <typename Tap>
__device__ inline void add_row(float (&sums)[TILE_W][RESULTS], const float (&values)[COLUMNS][INPUTS], Tap tap) {
#pragma unroll
  for (int s = 0; s < S; ++s)
#pragma unroll
    for (int v = 0; v < WIDTH; ++v)
#pragma unroll
      for (int j = 0; j < TILE_W; ++j)
        if (meets_pixel(j, s)) sums[j][v / SOURCES] += values[column_under(j, s)][v % INPUTS] * tap(v, s);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) direct_depthwise_nhwc(
    const Element* x, const Element* w, const Element* bias, Element* y, Shape shape, Axis down, Axis across,
    Divisor slabs, Divisor lanes, Divisor multiplier, int block_tiles AND_RESIDUAL) {
  int block = blockIdx.x, tile = threadIdx.x;
  const int slab_k = slabs.peel(block) * lanes.value * WIDTH, lane = lanes.peel(tile);
  const int k = slab_k + lane * WIDTH;
  int n = block * block_tiles + tile;
  const int q = across.peel(n, TILE_W), p = down.peel(n, TILE_H);
  const bool active = tile < block_tiles && n < shape.n && k < shape.k;

  const int top = p / UP_H * shape.stride_h - shape.pad_h, left = q / UP_W * shape.stride_w - shape.pad_w;
  const int channel = INPUTS == 1 ? multiplier.divide(k) : k;
  const char* corner = (const char*)(x + (((i64)n * shape.h + top) * shape.w + left) * shape.c + channel);
  const int column_bytes = shape.dilation_w * shape.c * ELEMENT_BYTES;
  const int row_bytes = shape.dilation_h * shape.w * shape.c * ELEMENT_BYTES;
  const auto load_row = [&](Packed<INPUTS>(&values)[COLUMNS], int row) {
    const bool valid = active & inside(top + row * shape.dilation_h, shape.h);
    const char* from = advance(corner, row, row_bytes);
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column) {
      const bool present = valid & inside(left + column * shape.dilation_w, shape.w);
      values[column] = load_or_zero<INPUTS>(advance(from, column, column_bytes), present);
    }
  };

  const int out_channels = shape.k / SOURCES, out_channel = k / SOURCES;
  char* out = (char*)(y + (((i64)n * shape.p + p) * shape.q + q) * out_channels + out_channel);
  const int out_column_bytes = across.spacing.value * out_channels * ELEMENT_BYTES;
  const int out_row_bytes = down.spacing.value * shape.q * out_channels * ELEMENT_BYTES;
  float sums[TILE_H][TILE_W][RESULTS] = {};
  const auto store_row = [&](int i) {
    const bool valid = active & (p + i * down.spacing.value < shape.p);
    char* to = advance(out, i, out_row_bytes);
#pragma unroll
    for (int j = 0; j < TILE_W; ++j) {
      const Packed<RESULTS> values = finish<RESULTS>(sums[i][j]);
      if (valid & (q + j * across.spacing.value < shape.q)) *(Packed<RESULTS>*)advance(to, j, out_column_bytes) = values;
    }
  };

  const Packed<WIDTH>* slab = (const Packed<WIDTH>*)(w + slab_k * TAPS) + threadIdx.x;
  Packed<WIDTH>* staged = (Packed<WIDTH>*)dynamic_shared();
  const int pieces = min(lanes.value, (shape.k - slab_k) / WIDTH) * TAPS - (int)threadIdx.x;
  const Packed<WIDTH>* filters = staged + lane * TAPS;

  // Filters, bias, residual and as much of the window as fits are all in flight at once.
  constexpr int AHEAD = ROLLED ? 1 : rows_ahead(COLUMNS * ceil_div(INPUTS * ELEMENT_BYTES, 4));
  constexpr int ROUNDS = ROLLED ? 1 : ceil_div(MOST_LANES * TAPS, THREADS);
  Packed<INPUTS> window[ROLLED ? 1 : ROWS][COLUMNS];
  Packed<WIDTH> passing[ROUNDS];
  if (never(corner, slab, out)) return;
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) passing[i] = load_or_zero<WIDTH>(slab + i * THREADS, i * THREADS < pieces);
  const Packed<RESULTS> biases = load_or_zero<RESULTS>(bias + out_channel, active & (bias != nullptr));
#pragma unroll
  for (int row = 0; row < AHEAD; ++row) load_row(window[row], row);
#if RESIDUAL
#pragma unroll
  for (int e = 0; e < TILE_H * TILE_W; ++e) {
    const int i = e / TILE_W, j = e % TILE_W;
    const bool exists = active & (p + i * down.spacing.value < shape.p) & (q + j * across.spacing.value < shape.q);
    add_residuals<RESULTS>(sums[i][j], {y, first_residual}, advance(advance(out, i, out_row_bytes), j, out_column_bytes), exists);
  }
#endif
  __syncwarp();  // keeps the stores below, which wait for their data, behind the last load
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) staged[threadIdx.x + i * THREADS] = passing[i];
#if ROLLED
#pragma unroll 8
  for (int at = THREADS; at < pieces; at += THREADS) staged[threadIdx.x + at] = slab[at];
#endif
  __syncthreads();

#pragma unroll
  for (int e = 0; e < TILE_H * TILE_W * RESULTS; ++e) {
    float& sum = sums[e / RESULTS / TILE_W][e / RESULTS % TILE_W][e % RESULTS];
    sum = RESIDUAL ? sum + biases.get(e % RESULTS) : biases.get(e % RESULTS);
  }

  float values[COLUMNS][INPUTS];
#if ROLLED
#pragma unroll 1
  for (int r = 0; r < R; ++r) {
    if (r > 0) load_row(window[0], r);
    if (!inside(top + r * shape.dilation_h, shape.h)) continue;
    widen(values, window[0]);
    add_row(sums[0], values, [&](int v, int s) { return to_float(((const Element*)filters)[v * TAPS + tap_at(r, s)]); });
  }
  store_row(0);
#else
  float taps[WIDTH * TAPS];
#pragma unroll
  for (int e = 0; e < TAPS; ++e) {
    const Packed<WIDTH> piece = filters[e];
#pragma unroll
    for (int v = 0; v < WIDTH; ++v) taps[e * WIDTH + v] = piece.get(v);
  }
#pragma unroll
  for (int row = 0; row < ROWS; ++row) {
    widen(values, window[row]);
#pragma unroll
    for (int i = 0; i < TILE_H; ++i) {
      const int r = filter_row(row, i);
      if (!inside(r, R)) continue;
      add_row(sums[i], values, [&](int v, int s) { return taps[v * TAPS + tap_at(r, s)]; });
      if (r + UP_H >= R) store_row(i);
    }
    if (row + AHEAD < ROWS) load_row(window[row + AHEAD], row + AHEAD);
  }
#endif
}
