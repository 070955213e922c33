// Implicit-GEMM convolution for Hopper (sm_90a).
//
// Rows are output pixels, columns are one group's filters, and the reduction runs in steps of ROW_BYTES of
// channels. Taps change fastest, so that what windows share is still in L2. One producer thread fills a ring
// of shared-memory stages with TMA, whose im2col mode unrolls and pads; CONSUMERS warpgroups multiply with
// wgmma. Every size is a run-time argument.
//
// x is NHWC and w is KRSC, each group's channels filling a multiple of 16 bytes; y is NHWC or NCHW.
// PLANAR: x is NCHW under 1x1 filters, and each image is padded to whole slabs of 64 rows.
// RAGGED: its channels or its planes fill no multiple of 16 bytes. Each group is then an image of the map, which
//   ends its channels with zeros. SHIFTED: it is the planes; see common/shifted_planes.cuh.
// FP32: w holds the K filters' TF32 high parts and then their low parts; x is split in registers.
// TAPS > 1: a step is a whole filter row. Output lines are padded to the input's width, which makes the next
//   tap the same rows shifted, so one load with a small halo serves all and L2 is read TAPS times less.
// PAIRED: a cluster of two takes neighbouring rows; each block fetches half of the weights for both.
// SPLIT: the blocks of a cluster share one tile's reduction. Otherwise blocks are persistent.
// RESIDENT: all of a block's tiles have the same filters. They arrive with the first tile and stay, behind the ring.
// TURNED: an input gradient on 16-bit weights as the forward layer has them, KRSC. Their filters are this kernel's
//   channels, so they come in boxes of W_BOX columns that wgmma transposes, and from the last tap to the first.
// PHASED: a strided input gradient, whose phases are neighbouring tiles; see common/phases.cuh.
// SPREAD > 1: a tile sums so many neighbouring phases, one after the other, and stores them together.
// VOLUME: images and filters have a depth, outside their height. Rows run on from plane to plane.
// RESIDUAL: the sums start as the residual. With a RESIDUAL_BOX it comes through the ring, and otherwise each
//   thread loads its own: see common/wgmma_residual.cuh and common/gemm_residual.cuh.
//
// TMA takes several times as long to fill with zeros as to load. So a group's last filters, if they are fewer
// than BN, come through a map with a smaller box, and the columns past them multiply whatever lies in shared
// memory and are never stored. Where the input's zeros allow it, a step's weights run on into the next tap.
//
// A group's last step may reach into the next group's channels, which meet zero weights: NaN and infinity
// can pass between neighbouring groups within a pixel's window.
//
// The host defines BM, BN, ROW_BYTES, TAPS, CONSUMERS, BLOCKS_PER_SM, PLANAR, PAIRED, SPLIT, RESIDENT
// and SPARE_REGISTERS; VOLUME, RAGGED, SHIFTED and RESIDUAL_BOX if they hold; and for an input gradient PHASED,
// SPREAD, and W_BOX if it is TURNED.

#include "common/wgmma_steps.cuh"
#include "common/gemm_residual.cuh"
#include "common/phases.cuh"
#include "common/split_output.cuh"

#ifndef SPREAD
#define SPREAD 1
#else
#include "common/spread_output.cuh"
#endif
#if RESIDUAL_BOX
#include "common/wgmma_residual.cuh"
#undef AND_RESIDUAL
#define AND_RESIDUAL , const __grid_constant__ TensorMap residual
#endif

struct Work {
  int stages, tiles, steps;  // PHASED: the steps of one tap
  int sides;         // that x's map unrolls; 0 for a plain matrix, which TMA reads faster
  int groups_first;  // neighbouring tiles differ in their group, not their rows
  int short_box;     // the filters that a block loads at once for a tile of fewer than BN
  int tap_channels;  // from one tap to the next if the weights' maps run them together, or else 0
  int group_c, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  Divisor split, filter_tiles, middle_tiles, taps, s, q, p;
#if VOLUME
  int stride_d, pad_d, dilation_d;
  Divisor r, o;
#endif
#if PHASED
  Phases phases;
  Divisor spreads;  // across one stride
  Divisor round;    // the tiles of one phase that the grid takes at once
#endif
#if RAGGED
  int groups, plane_pixels;
#endif
};

struct Tile {
  int row, group, filter, filters;  // `filter` counts over all groups; `filters` are left in this one
#if PHASED
  static_assert(TAPS == 1 && !SPLIT && !RESIDENT);
  int front, top, left;  // its first phase
#endif

  __device__ Tile(int index, const Work& work, const Output& out) {
#if PHASED  // phases differ in their work, so a block takes another one in each round
    left = work.spreads.peel(index), top = work.phases.down.stride.peel(index);
    front = work.phases.peel_front(index);
    int turn = work.round.divide(index) + (front * work.phases.down.stride.value + top) * work.spreads.value + left;
    left = work.spreads.peel(turn) * SPREAD, top = work.phases.down.stride.peel(turn);
    front = work.phases.peel_front(turn);
#endif
    const int column = work.filter_tiles.peel(index) * BN, middle = work.middle_tiles.peel(index);
    row = ((work.groups_first ? index : middle) * TEAM + blockIdx.x % TEAM) * BM;
    group = work.groups_first ? middle : index;
    filter = group * out.group_k + column;
    filters = out.group_k - column;
  }

#if PHASED
  __device__ Output place(const Output& out, int phase) const { return out.of_phase(front, top, left + phase); }
#else
  __device__ const Output& place(const Output& out, int) const { return out; }
#endif
};

// One of a tile's taps: how far it lies from its window's corner, and which of the filter's it is.
struct Tap {
  int down, across, index, deep = 0;
};

// The taps that one of a tile's sums runs over.
struct Window {
  const Work& work;

#if PHASED
  Taps down, across;
#if VOLUME
  Taps deep;
#endif

  __device__ Window(const Tile& tile, int phase, const Work& work)
      : work(work), down(work.phases.down.taps_of(tile.top)), across(work.phases.across.taps_of(tile.left + phase)) {
#if VOLUME
    deep = work.phases.deep.taps_of(tile.front);
#endif
  }
  __device__ int columns() const { return across.count; }
#if VOLUME
  __device__ int taps() const { return deep.count * down.count * across.count; }
#else
  __device__ int taps() const { return down.count * across.count; }
#endif
  // A phase without taps takes one step on which nothing is loaded, and then drops its sums.
  __device__ int steps(int of_one_tap) const { return max(1, taps() * of_one_tap); }
  __device__ bool is_empty() const { return taps() == 0; }
  __device__ Tap at(int, int r, int s) const {
    const int row = down.first + r * work.phases.down.jump.value, column = across.first + s * work.phases.across.jump.value;
    return {down.offset + r * work.dilation_h, across.offset + s * work.dilation_w, row * work.phases.across.taps + column};
  }
#else
  __device__ Window(const Tile&, int, const Work& work) : work(work) {}
  __device__ int columns() const { return work.s.value; }
  __device__ int taps() const { return work.taps.value; }
  __device__ int steps(int of_all) const { return of_all; }
  __device__ bool is_empty() const { return false; }
  __device__ Tap at(int tap, int r, int s) const { return {r * work.dilation_h, s * work.dilation_w, tap}; }
#endif

  // `t` counts the planes of taps, each of so many `rows`.
#if VOLUME && PHASED
  __device__ int rows() const { return down.count; }
  __device__ Tap at(int tap, int t, int r, int s) const {
    const Tap flat = at(tap, r, s);
    const int before = work.phases.rows_before(deep, t) * work.phases.across.taps;
    return {flat.down, flat.across, before + flat.index, deep.offset + t * work.dilation_d};
  }
#elif VOLUME
  __device__ int rows() const { return work.r.value; }
  __device__ Tap at(int tap, int t, int r, int s) const {
    return {r * work.dilation_h, s * work.dilation_w, tap, t * work.dilation_d};
  }
#else
  __device__ Tap at(int tap, int, int r, int s) const { return at(tap, r, s); }
#endif
};

// The tiles and reduction steps that this block works on.
struct Share {
  int first_tile, rank = 0, first_step = 0, steps;

  __device__ Share(const Work& work) : first_tile(blockIdx.x / TEAM), steps(work.steps) {
    if (!SPLIT) return;
    rank = work.split.peel(first_tile);
    first_step = work.split.divide(rank * work.steps);
    steps = work.split.divide((rank + 1) * work.steps) - first_step;
  }
};

__device__ inline void load_weights(u32 to, const TensorMap& w, u32 barrier, int x, int y, int z) {
  if (PAIRED) load_tile_for_pair(to, w, barrier, x, y, z);
  else load_tile(to, w, barrier, x, y, z);
}

// `start` may fill stages ahead of a tile's own.
template <typename Start>
__device__ inline void produce(const TensorMap& x, const TensorMap& whole_w, const TensorMap& short_w, Ring ring,
                               const Share& share, const Work& work, const Output& out, Start start) {
  int index = share.first_tile, phase = 0;
  do {
    const Tile tile(index, work, out);
    const Window window(tile, phase, work);
    int n = tile.row, channel_step = share.first_step;
    const int left = work.q.peel(n) * work.stride_w - work.pad_w, top = work.p.peel(n) * work.stride_h - work.pad_h;
    int tap = work.taps.peel(channel_step), r = tap, s = work.s.peel(r), t = 0;
#if VOLUME
    const int front = work.o.peel(n) * work.stride_d - work.pad_d;
    t = r, r = work.r.peel(t);
#endif
    const bool needs_weights = !RESIDENT || index == share.first_tile, is_short = !TURNED && tile.filters < BN;
    const TensorMap& w = is_short ? short_w : whole_w;
    const int box = is_short ? work.short_box : BN / TEAM, skipped = blockIdx.x % TEAM * box;
    const int columns = TURNED ? min(BN, (tile.filters + W_BOX - 1) & -W_BOX) : TEAM * box;
    const int step_bytes = X_LOADED_BYTES + (needs_weights ? W_TILES * columns * ROW_BYTES : 0);
    if (index == share.first_tile) wait_for_inputs();
    start(ring, tile);

    for (int step = 0; step < window.steps(share.steps); ++step, ring.advance()) {
      const Tap at = window.at(tap, t, r, s);
      const int channel = channel_step * ROW_ELEMENTS, x_channel = tile.group * work.group_c + channel;
      barrier_wait(ring.empty(), ring.phase ^ 1);
      barrier_expect(ring.full(), window.is_empty() ? 0 : step_bytes);
      if (window.is_empty()) continue;
      if (PLANAR) {
#pragma unroll
        for (int i = 0; i < BM; i += PLANE_PIXELS) {
          int image = tile.row + i;
          const int pixel = out.image_rows.peel(image);
#if SHIFTED
          load_shifted(ring.data() + i / 64 * SLAB_BYTES, x, ring.full(), pixel, channel,
                       image * work.groups + tile.group, work.plane_pixels);
#elif RAGGED
          load_tile(ring.data() + i * ROW_BYTES, x, ring.full(), pixel, channel, image * work.groups + tile.group);
#else
          load_tile(ring.data() + i * ROW_BYTES, x, ring.full(), pixel, x_channel, image);
#endif
        }
      } else if (work.sides == 0) {
        load_tile(ring.data(), x, ring.full(), x_channel, tile.row, 0);
      } else {
#if VOLUME
        load_unrolled(ring.data(), x, ring.full(), x_channel, left, top, front, n, at.across, at.down, at.deep);
#else
        if (work.sides == 1) load_unrolled(ring.data(), x, ring.full(), x_channel, left, n, at.across);
        else load_unrolled(ring.data(), x, ring.full(), x_channel, left, top, n, at.across, at.down);
#endif
      }
#pragma unroll
      for (int i = 0; i < W_TILES && needs_weights; ++i) {
        const u32 to = ring.weights(step) + i * W_BYTES;
        const int w_tap = at.index + i % TAPS;
        if constexpr (TURNED) {
          const int first = (work.taps.value - 1 - w_tap) * work.tap_channels + out.group_k - tile.filters;
          const int line = blockIdx.x % TEAM * (ROW_ELEMENTS / TEAM);
#pragma unroll
          for (int column = 0; column < BN; column += W_BOX)
            if (column < columns)
              load_weights(to + column * ROW_BYTES + line * W_ROW_BYTES, w, ring.full(), first + column,
                           channel + line, tile.group);
        } else {
          load_weights(to + skipped * ROW_BYTES, w, ring.full(), channel + w_tap * work.tap_channels,
                       work.tap_channels ? 0 : w_tap, tile.filter + skipped + i / TAPS * out.k);
        }
      }
      if ((s += TAPS) == window.columns()) s = 0, ++r;
#if VOLUME
      if (r == window.rows()) r = 0, ++t;
#endif
      if ((tap += TAPS) == window.taps()) tap = 0, t = 0, r = 0, ++channel_step;
    }
  } while ((phase = (phase + 1) % SPREAD) || (!SPLIT && (index += gridDim.x / TEAM) < work.tiles));
  // This block must outlive its partner's last signals to it.
  for (int i = 0; PAIRED && i < ring.stages; ++i, ring.advance()) barrier_wait(ring.empty(), ring.phase ^ 1);
}

// A warpgroup fetches a tile's biases one tile ahead, so that the products never wait for them.
struct Biases {
  const Element* all;  // or null
  Element held[ceil_div(BN, 128)];

  __device__ void fetch(const Tile& tile) {
#pragma unroll
    for (int i = 0, column = threadIdx.x % 128; i < ceil_div(BN, 128); ++i, column += 128)
      held[i] = column < min(BN, tile.filters) ? all[tile.filter + column] : Element(0);
  }

  __device__ void stage(float* staged) const {
#pragma unroll
    for (int i = 0, column = threadIdx.x % 128; i < ceil_div(BN, 128); ++i, column += 128)
      if (column < BN) staged[column] = to_float(held[i]);
  }
};

// With SPARE_REGISTERS the producer is a whole warpgroup, which hands its registers to the consumers.
extern "C" __global__ void __launch_bounds__(CONSUMERS * 128 + (SPARE_REGISTERS ? 128 : 32), BLOCKS_PER_SM)
implicit_gemm_wgmma(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap whole_w,
                    const __grid_constant__ TensorMap short_w, const Element* bias, Result* y,
                    const __grid_constant__ Work work, const __grid_constant__ Output out AND_RESIDUAL) {
  static_assert(!SPLIT || SLABS == 1);
  static_assert(!SPARE_REGISTERS || (CONSUMERS == 2 && BLOCKS_PER_SM == 1));
  // The shuffle keeps the address in a register; otherwise the compiler derives it anew in every step.
  Ring ring = {{__shfl_sync(~0u, shared_address(dynamic_shared()), 0), work.stages}};
  unsigned char* const after_ring = dynamic_shared() + HEAD_BYTES + work.stages * STAGE_BYTES +
                                    (RESIDENT ? work.steps * W_TILES * W_BYTES : 0);
  const u32 arrived = ring.base + BARRIER_BYTES - 8;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
  const Share share(work);

  if (threadIdx.x == CONSUMERS * 128) {
    prefetch(x);
    if (TURNED || out.group_k >= BN) prefetch(whole_w);
    if (work.short_box) prefetch(short_w);
#if RESIDUAL_BOX
    prefetch(residual);
#endif
  }
  if (warp == 0) {
    ring.set_up(TEAM * CONSUMERS * 4);
    if (SPLIT && threadIdx.x == 0) barrier_init(arrived, 1);
    publish_barriers();
  }
  __syncthreads();
  if (SPLIT && threadIdx.x == 0) {
    const int owned = work.split.divide(UNITS - share.rank + work.split.value - 1);
    barrier_expect(arrived, owned * work.split.value * UNIT_BYTES);
  }
  if (SPLIT || PAIRED) __syncwarp(), sync_cluster();

  if (warpgroup == CONSUMERS) {
    if (SPARE_REGISTERS) give_registers();
    if (warp == CONSUMERS * 4 && elected())
      produce(x, whole_w, short_w, ring, share, work, out, [&](Ring& ring, const Tile& tile) {
#if RESIDUAL_BOX
        if (share.rank == 0) produce_residual(residual, ring, out, tile.row, tile.filter, tile.filters);
#endif
      });
  } else {
    if (SPARE_REGISTERS) take_registers();
    wait_for_inputs();
    int index = share.first_tile, turn = 0;
#if SHIFTED
    const int skew = shifted_corner(work.plane_pixels);
#else
    const int& skew = work.dilation_w;
#endif
    Biases biases = {share.rank == 0 ? bias : nullptr};
    if (biases.all) biases.fetch(Tile(index, work, out));
    do {
      float sums[SPREAD][SLABS][BN / 2];
      float* const staged = (float*)(dynamic_shared() + BARRIER_BYTES) + (warpgroup * 2 + (turn ^= 1)) * BN;
      if (biases.all) {
        const int next = index + gridDim.x / TEAM;
        biases.stage(staged);
        if (!SPLIT && next < work.tiles) biases.fetch(Tile(next, work, out));
        sync_warpgroup(warpgroup);
      }
      const Tile tile(index, work, out);
      const auto start = [&](int phase) {
#if RESIDUAL_BOX
        start_sums(sums[phase], biases.all != nullptr, staged);
        if (share.rank == 0) consume_residual(sums[phase], ring, warpgroup);
#else
        start_sums(sums[phase], biases.all != nullptr, staged, first_residual, tile.place(out, phase),
                   tile.row + warpgroup * SLABS * 64, tile.filter, share.rank == 0 ? tile.filters : 0);
#endif
      };
#pragma unroll
      for (int phase = 0; phase < SPREAD; ++phase) {
        const Window window(tile, phase, work);
        start(phase);
        sum_in_parts<PART_TERMS / ROW_ELEMENTS / TAPS>(sums[phase], window.steps(share.steps), [&](int steps) {
          multiply(sums[phase], ring, steps, warpgroup, skew);
        });
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) pin(sums[phase][slab]);
        if (window.is_empty()) start(phase);
      }
      const Output& place = tile.place(out, 0);
      Result* const staging = (Result*)(after_ring + warpgroup * STAGING_BYTES);
      const auto sync = [&] { sync_warpgroup(warpgroup); };
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        const int row = tile.row + (warpgroup * SLABS + slab) * 64;
#if SPREAD > 1
        store_spread(sums, slab, staging, y, place, row, tile.filter, tile.filters, sync);
#else
        if (SPLIT) reduce_and_store(sums[0][slab], after_ring, arrived, share.rank, work.split.value, y, tile, out);
        else store_slab(sums[0][slab], staging, y, place, row, tile.filter, tile.filters, sync);
#endif
      }
    } while (!SPLIT && (index += gridDim.x / TEAM) < work.tiles);
  }
}
