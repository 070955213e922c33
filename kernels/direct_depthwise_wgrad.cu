// The weight gradient of a depthwise layer, in either layout, reading x and dy once.
//
// A thread keeps the sums of R x S taps for CHANNELS neighbouring filters, and walks over tiles of TILE_H x TILE_W
// outputs with their windows in registers. A block has LANES such vectors side by side, and its other threads
// take other tiles. It adds them up and writes one float32 part for add_weight_parts.cu. A filter of more than R
// rows is cut into chunks along the grid's y.
// NCHW (CHANNELS = LANES = 1): rows are read in aligned pieces of X_PIECE and DY_PIECE elements. A piece is all
// image or all padding, and every window starts LEAD elements into one.
//
// VOLUMES: the filter's TAPS_D planes are further chunks. If SLIDING (depth stride and dilation of 1), a thread keeps
// the sums of them all instead. Its tile is then a run of planes, and each plane of x meets the last TAPS_D of dy.
#include "common/depthwise.cuh"
#include "common/strides.cuh"

#ifndef VOLUMES
#define VOLUMES 0
#define SLIDING 0
#define TAPS_D 1
#endif

struct Work {
  int tiles, parts, columns, has_bias;
  Divisor slabs, multiplier;
#if VOLUMES
  Depth depth;
#endif
};

constexpr int SLOTS = SLIDING ? TAPS_D : 1, KEPT_TAPS = SLOTS * TAPS;
constexpr int WORKERS = THREADS / LANES, SUMS = (KEPT_TAPS + 1) * CHANNELS;  // the bias's come last
static_assert(LANES <= 32 && (CHANNELS == 1 || X_PIECE * DY_PIECE == 1));

// COUNT pixels of a line, as they lie in memory.
template <int COUNT, int PIECE>
struct Line {
  Packed<CHANNELS * PIECE> pieces[ceil_div(COUNT, PIECE)];

  // `from` points at the column `left`, and the pixels lie `apart` columns of `column_bytes` apart.
  __device__ void load(const Element* from, bool valid, int left, int width, int apart, u32 column_bytes) {
    if (PIECE > 1) apart = PIECE;
#pragma unroll
    for (int i = 0; i < ceil_div(COUNT, PIECE); ++i)
      pieces[i] = load_or_zero<CHANNELS * PIECE>(advance(from, i, apart * column_bytes), valid & inside(left + i * apart, width));
  }

  __device__ float get(int pixel, int channel) const { return pieces[pixel / PIECE].get(pixel % PIECE + channel); }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
direct_depthwise_wgrad(const Element* x, const Element* dy, float* parts, Shape shape, Axis down, Axis across, const Work work) {
  __shared__ float totals[SUMS][LANES];
  int part = blockIdx.x;
  // The blocks that read the same tiles for other planes of the filter run together, and meet in L2.
  const int first_plane = SLOTS < TAPS_D ? part % TAPS_D : 0;
  part /= TAPS_D / SLOTS;
  const int lane = threadIdx.x % LANES, slab_k = work.slabs.peel(part) * LANES * CHANNELS, k = slab_k + lane * CHANNELS;
  const int first_row = blockIdx.y * R;
#if VOLUMES
  const Depth depth = work.depth;
#else
  constexpr Depth depth = {1, 1, 1, 0, 1, 1};
#endif
  const Strides in(CHANNELS_LAST, shape.c, (i64)depth.inputs * shape.h, shape.w);
  const Strides out(CHANNELS_LAST, shape.k, (i64)depth.outputs * shape.p, shape.q);
  float sums[SUMS] = {};
  wait_for_inputs();

#pragma unroll 1
  for (int tile = part * WORKERS + threadIdx.x / LANES; tile < work.tiles && k < shape.k; tile += work.parts * WORKERS) {
    int n = tile;
    const int q = across.peel(n, TILE_W), p = down.peel(n, TILE_H), o = VOLUMES ? depth.runs.peel(n) * depth.run : 0;
    const int front = o * depth.stride - depth.pad + first_plane * depth.dilation;
    const int top = p * shape.stride_h - shape.pad_h + first_row * shape.dilation_h;
    const int left = q * shape.stride_w - shape.pad_w - LEAD;
    const Element* corner = x + in.at(n, work.multiplier.divide(k), top, left) + front * (shape.h * in.h);
    const Element* first = dy + out.at(n, k, p, q) + o * (shape.p * out.h);
    const int run = SLIDING ? min(depth.run, depth.outputs - o) : 1;
    float earlier[SLOTS][TILE_H][TILE_W * CHANNELS] = {};  // dy of so many steps ago

#if SLIDING
#pragma unroll 1
    for (int step = 0; step < run + SLOTS - 1; ++step, corner += shape.h * in.h, first += shape.p * out.h)
#else
    constexpr int step = 0;
#endif
    {
      Line<TILE_W, DY_PIECE> outputs[TILE_H];
      Line<LEAD + COLUMNS, X_PIECE> window[ROWS];
      const auto load_row = [&](int row) {
        bool valid = inside(top + row * shape.dilation_h, shape.h);
        if (VOLUMES) valid &= inside(front + step, depth.inputs);
        window[row].load(advance(corner, row, shape.dilation_h * in.h * ELEMENT_BYTES), valid, left, shape.w, shape.dilation_w,
                         in.w * ELEMENT_BYTES);
      };
      const auto output_at = [&](int slot, int i, int j, int channel) {
        return slot ? earlier[slot][i][j * CHANNELS + channel] : outputs[i].get(j, channel);
      };
      constexpr int AHEAD = rows_ahead(ceil_div(LEAD + COLUMNS, X_PIECE) * ceil_div(CHANNELS * X_PIECE * ELEMENT_BYTES, 4));
#pragma unroll
      for (int i = 0; i < TILE_H; ++i)
        outputs[i].load(advance(first, i, down.spacing.value * out.h * ELEMENT_BYTES),
                        (step < run) & (p + i * down.spacing.value < shape.p), q, shape.q, across.spacing.value, out.w * ELEMENT_BYTES);
#pragma unroll
      for (int row = 0; row < AHEAD; ++row) load_row(row);

#pragma unroll
      for (int e = 0; e < TILE_H * TILE_W * CHANNELS; ++e)
        sums[KEPT_TAPS * CHANNELS + e % CHANNELS] += outputs[e / CHANNELS / TILE_W].get(e / CHANNELS % TILE_W, e % CHANNELS);
#pragma unroll
      for (int row = 0; row < ROWS; ++row) {
#pragma unroll
        for (int i = 0; i < TILE_H; ++i) {
          const int r = row - i * STEP_H;
          if (!inside(r, R)) continue;
#pragma unroll
          for (int e = 0; e < TILE_W * SLOTS * S * CHANNELS; ++e) {
            const int channel = e % CHANNELS, s = e / CHANNELS % S, slot = e / CHANNELS / S % SLOTS, j = e / CHANNELS / S / SLOTS;
            sums[((slot * R + r) * S + s) * CHANNELS + channel] +=
                output_at(slot, i, j, channel) * window[row].get(LEAD + j * STEP_W + s, channel);
          }
        }
        if (row + AHEAD < ROWS) load_row(row + AHEAD);
      }
#pragma unroll
      for (int slot = SLOTS - 1; slot > 0; --slot)
#pragma unroll
        for (int e = 0; e < TILE_H * TILE_W * CHANNELS; ++e) {
          const int i = e % TILE_H, at = e / TILE_H;
          earlier[slot][i][at] = output_at(slot - 1, i, at / CHANNELS, at % CHANNELS);
        }
    }
  }

#pragma unroll
  for (int e = 0; e < SUMS; ++e)
#pragma unroll
    for (int flip = 16; flip >= LANES; flip /= 2) sums[e] += __shfl_xor_sync(~0u, sums[e], flip);
#pragma unroll 1
  for (int warp = 0; warp < THREADS / 32; ++warp) {
    if (threadIdx.x == 32 * warp + lane) {
#pragma unroll
      for (int e = 0; e < SUMS; ++e) totals[e][lane] = warp ? totals[e][lane] + sums[e] : sums[e];
    }
    __syncthreads();
  }

  // A sliding thread has all the filter's rows, so its taps lie in order.
  const int plane_end = (first_plane + SLOTS) * shape.r * S, first_tap = (first_plane * shape.r + first_row) * S;
  for (int at = threadIdx.x; at < SUMS * LANES; at += THREADS) {
    const int tap = at % (KEPT_TAPS + 1), filter = at / (KEPT_TAPS + 1);
    const int column = tap < KEPT_TAPS ? first_tap + tap : TAPS_D * shape.r * S;
    const bool is_kept = tap < KEPT_TAPS ? column < plane_end : work.has_bias && first_plane == 0 && first_row == 0;
    if (is_kept && slab_k + filter < shape.k)
      parts[((i64)part * shape.k + slab_k + filter) * work.columns + column] = totals[tap * CHANNELS + filter % CHANNELS][filter / CHANNELS];
  }
}
