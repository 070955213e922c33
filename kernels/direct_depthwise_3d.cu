// Depthwise convolution of volumes, in either layout. Filters are K x TAPS_D x R x S in either weight layout.
//
// A thread has a tile of the plane as in the 2-D kernels, and steps through the input's planes under it.
// SLIDING (depth stride and dilation of 1): it computes a run of output planes, and reads each input plane once.
// It keeps all the taps, and the sums of the TAPS_D planes that a step touches; the step completes the first of those.
// Otherwise it computes one output plane, and each step loads one plane of the filter. TURNED and UP_D are as in 2-D.
//
// CHANNELS_LAST: a thread has WIDTH neighbouring filters, which read INPUTS channels. A block takes a slab of `lanes`
// such vectors over several tiles, and keeps the slab's filters in shared memory. In NCHW, `slabs` counts the filters.
#if CHANNELS_LAST
#include "common/depthwise.cuh"

constexpr int FILTERS = WIDTH, STORE_WIDTH = WIDTH, LEAD = 0;
constexpr int ROW_REGISTERS = COLUMNS * ceil_div(INPUTS * ELEMENT_BYTES, 4);
static_assert(INPUTS == WIDTH || INPUTS == 1);
#else
#include "common/depthwise_row.cuh"

constexpr int FILTERS = 1, INPUTS = 1;
constexpr int ROW_REGISTERS = WIDTH == 1 ? COLUMNS : ceil_div(COLUMNS * ELEMENT_BYTES, 4) + 1;
static_assert(TILE_W % STORE_WIDTH == 0 && (STORE_WIDTH == 1 || SPACING_W == 1));
#endif

constexpr int SLOTS = SLIDING ? TAPS_D : 1, AHEAD = SLIDING ? ROWS : rows_ahead(ROW_REGISTERS);
constexpr int FILTER_TAPS = TAPS_D * TAPS, PITCH = FILTER_TAPS | 1;  // odd, so that lanes read different banks
static_assert(!SLIDING || UP_D == 1);

using Tap = Vector<float, FILTERS>;

// The inputs under a tile in one plane. Their rows must be loaded in order: `line` points at the next.
struct Window {
  const Element* line;
#if CHANNELS_LAST
  Packed<INPUTS> rows[ROWS][COLUMNS];

  __device__ float get(int row, int column, int input) const { return rows[row][column].get(input); }
#else
  Row rows[ROWS];

  __device__ float get(int row, int column, int) const { return rows[row].get(column); }
#endif

  __device__ void load_row(int row, int top, int left, const Shape& shape) {
    const bool valid = inside(top + row * shape.dilation_h, shape.h);
#if CHANNELS_LAST
    const Element* from = line;
#pragma unroll
    for (int column = 0; column < COLUMNS; ++column, from = displace(from, shape.dilation_w * shape.c))
      rows[row][column] = load_or_zero<INPUTS>(from, valid & inside(left + column * shape.dilation_w, shape.w));
#else
    rows[row].load(line, valid, left, shape.w);
#endif
    line = displace(line, shape.dilation_h * shape.w * (CHANNELS_LAST ? shape.c : 1));
  }
};

// Copies the filters of `lanes` lanes to shared memory, as [lane][tap][filter].
__device__ inline const Tap* stage(const Element* filters, int lanes) {
  constexpr int BATCH = 16 / FILTERS;  // taps that a thread has in flight
  Tap* staged = (Tap*)dynamic_shared();
#pragma unroll 1
  for (u32 first = threadIdx.x; first < lanes * FILTER_TAPS; first += BATCH * THREADS) {
    Tap passing[BATCH];
#pragma unroll
    for (int e = 0; e < BATCH * FILTERS; ++e) {
      const u32 at = first + e / FILTERS * THREADS, lane = at / FILTER_TAPS;
      const Element* from = filters + (at + lane * (FILTERS - 1) * FILTER_TAPS);
      passing[e / FILTERS].at[e % FILTERS] = load_or_zero<1>(from + e % FILTERS * FILTER_TAPS, lane < lanes).get(0);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const u32 at = first + i * THREADS, lane = at / FILTER_TAPS;
      if (lane < lanes) staged[at + lane * (PITCH - FILTER_TAPS)] = passing[i];
    }
  }
  __syncthreads();
  return staged;
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) direct_depthwise_3d(
    const Element* x, const Element* w, const Element* bias, Element* y, Shape shape, Axis down, Axis across, Depth depth,
    Divisor slabs, Divisor lanes, Divisor multiplier, int block_tiles AND_RESIDUAL) {
  const Residual residual = {y, first_residual};
#if CHANNELS_LAST
  int block = blockIdx.x, tile = threadIdx.x;
  const int slab_k = slabs.peel(block) * lanes.value * FILTERS, lane = lanes.peel(tile), k = slab_k + lane * FILTERS;
  int n = block * block_tiles + tile;
  const int q = across.peel(n, TILE_W), p = down.peel(n, TILE_H), o = depth.runs.peel(n) * depth.run;
  const bool active = tile < block_tiles && n < shape.n && k < shape.k;
  const int in_pixel = shape.c, out_pixel = shape.k, spacing_w = across.spacing.value;
  const i64 in_volume = n, out_volume = n;
  x += multiplier.divide(k), y += k;
#else
  int n = blockIdx.x * THREADS + threadIdx.x;
  const int q = SPACING_W == 1 ? across.tiles.peel(n) * TILE_W : across.peel(n, TILE_W);
  const int p = down.peel(n, TILE_H), o = depth.runs.peel(n) * depth.run;
  const i64 in_volume = multiplier.divide(n), out_volume = n;
  const int k = slabs.peel(n);
  const bool active = n < shape.n;
  constexpr int in_pixel = 1, out_pixel = 1, spacing_w = SPACING_W;
#endif

  // Step t reads the plane z. Those in the padding, or between a turned input's planes, are left out,
  // except where a sliding thread has an output to complete.
  int t = 0, z = o * depth.stride - depth.pad;
#pragma unroll 1
  while (t < TAPS_D - SLIDING && (z < 0 || z % UP_D)) ++t, z += depth.dilation;
  z /= UP_D;
  const int steps = SLIDING ? TAPS_D - 1 + min(depth.run, depth.outputs - o) : TAPS_D;

  const int top = p / UP_H * shape.stride_h - shape.pad_h, left = q / UP_W * shape.stride_w - shape.pad_w - LEAD;
  const Element* corner = x + (((in_volume * depth.inputs + z) * shape.h + top) * shape.w + left) * in_pixel;
  const i64 step_elements = (i64)depth.dilation * shape.h * shape.w * in_pixel;

  // The first sums' plane lies before a sliding thread's run until step TAPS_D - 1.
  const int first_plane = SLIDING ? o + t - (TAPS_D - 1) : o;
  Element* out = y + (((out_volume * depth.outputs + first_plane) * shape.p + p) * shape.q + q) * out_pixel;
  float sums[SLOTS][TILE_H][TILE_W * FILTERS];
  enum Action { add_residual, store };  // NVRTC 13.0 takes a generic lambda for host code
  const auto each_result = [&](bool is_kept, Action action) {
    Element* line = out;
#pragma unroll
    for (int i = 0; i < TILE_H; ++i, line = displace(line, down.spacing.value * shape.q * out_pixel)) {
      const bool valid = is_kept & (p + i * down.spacing.value < shape.p);
      Element* to = line;
#pragma unroll
      for (int j = 0; j < TILE_W; j += STORE_WIDTH / FILTERS) {
        float* run = &sums[0][i][j * FILTERS];
        const bool exists = valid & (q + j * spacing_w < shape.q);
        if (action == add_residual) {
          add_residuals<STORE_WIDTH>(run, residual, to, exists);
        } else {
          const Packed<STORE_WIDTH> values = finish<STORE_WIDTH>(run);
          if (exists) *(Packed<STORE_WIDTH>*)to = values;
        }
        to = CHANNELS_LAST ? displace(to, spacing_w * out_pixel) : to + STORE_WIDTH * spacing_w;
      }
    }
  };

  if (never(corner, w, out)) return;
  wait_for_inputs();
  const Packed<FILTERS> biases = load_or_zero<FILTERS>(bias + k, active & (bias != nullptr));
#if CHANNELS_LAST
  const Tap* filter = stage(w + slab_k * FILTER_TAPS, min(lanes.value, (shape.k - slab_k) / FILTERS)) + lane * PITCH;
  const auto read_tap = [&](int at) { return filter[at]; };
#else
  const auto read_tap = [&](int at) { return Tap{to_float((w + k * FILTER_TAPS)[at])}; };
#endif
  if (!active) return;

  Tap taps[SLOTS][TAPS];
  const auto load_taps = [&](int slot, int plane) {
#pragma unroll
    for (int e = 0; e < TAPS; ++e) taps[slot][e] = read_tap((TURNED ? TAPS_D - 1 - plane : plane) * TAPS + e);
  };
  const auto restart = [&](int slot) {
#pragma unroll
    for (int e = 0; e < TILE_H * TILE_W * FILTERS; ++e) sums[slot][e % TILE_H][e / TILE_H] = biases.get(e / TILE_H % FILTERS);
  };
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (SLIDING) load_taps(slot, TAPS_D - 1 - slot);
    restart(slot);
  }
  if (RESIDUAL && !SLIDING) each_result(true, add_residual);

#pragma unroll 1
  for (; t < steps && (SLIDING || z < depth.inputs); t += UP_D, z += depth.dilation, corner += step_elements) {
    Window window;
    window.line = corner;
    // The branch also keeps the loads together. The assembler would spread them over the step, and wait for each lot.
    if (!SLIDING || inside(z, depth.inputs)) {
#pragma unroll
      for (int row = 0; row < AHEAD; ++row) window.load_row(row, top, left, shape);
    } else {
      window = {};
    }
    if (!SLIDING) load_taps(0, t);
    if (RESIDUAL && SLIDING) each_result(t >= TAPS_D - 1, add_residual);  // in flight with the window
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
      float values[COLUMNS][INPUTS];
#pragma unroll
      for (int e = 0; e < COLUMNS * INPUTS; ++e) values[e / INPUTS][e % INPUTS] = window.get(row, e / INPUTS, e % INPUTS);
#pragma unroll
      for (int e = 0; e < TILE_H * SLOTS * S; ++e) {
        const int s = e % S, slot = e / S % SLOTS, i = e / S / SLOTS, r = filter_row(row, i);
        if (!inside(r, R)) continue;
#pragma unroll
        for (int v = 0; v < FILTERS; ++v)
#pragma unroll
          for (int j = 0; j < TILE_W; ++j)
            if (meets_pixel(j, s))
              sums[slot][i][j * FILTERS + v] += values[column_under(j, s)][v % INPUTS] * taps[slot][tap_at(r, s)].at[v];
      }
      if (row + AHEAD < ROWS) window.load_row(row + AHEAD, top, left, shape);
    }
    if (SLIDING) {
      each_result(t >= TAPS_D - 1, store);
      out += (i64)shape.p * shape.q * out_pixel;
#pragma unroll
      for (int e = 0; e < (SLOTS - 1) * TILE_H * TILE_W * FILTERS; ++e) {
        const int i = e % TILE_H, at = e / TILE_H % (TILE_W * FILTERS), slot = e / (TILE_H * TILE_W * FILTERS);
        sums[slot][i][at] = sums[slot + 1][i][at];
      }
      restart(SLOTS - 1);
    }
  }
  if (!SLIDING) each_result(true, store);
}
