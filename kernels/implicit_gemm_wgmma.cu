// Implicit-GEMM convolution for Hopper (sm_90a).
//
// Rows are output pixels, columns are one group's filters, and the reduction runs in steps of ROW_BYTES of
// channels. Taps change fastest, so that what windows share is still in L2. One producer thread fills a ring
// of shared-memory stages with TMA, whose im2col mode unrolls and pads; CONSUMERS warpgroups multiply with
// wgmma. Every size is a run-time argument.
//
// x is NHWC and w is KRSC, each group's channels filling a multiple of 16 bytes; y is NHWC or NCHW.
// PLANAR: x is NCHW under 1x1 filters, and each image is padded to whole slabs of 64 rows.
// FP32: w holds the K filters' TF32 high parts and then their low parts; x is split in registers.
// TAPS > 1: a step is a whole filter row. Output lines are padded to the input's width, which makes the next
//   tap the same rows shifted, so one load with a small halo serves all and L2 is read TAPS times less.
// PAIRED: a cluster of two takes neighbouring rows; each block fetches half of the weights for both.
// SPLIT: the blocks of a cluster share one tile's reduction. Otherwise blocks are persistent.
// RESIDENT: all of a block's tiles have the same filters. They arrive with the first tile and stay, behind the ring.
//
// TMA takes several times as long to fill with zeros as to load. So a group's last filters, if they are fewer
// than BN, come through a map with a smaller box, and the columns past them multiply whatever lies in shared
// memory and are never stored. Where the input's zeros allow it, a step's weights run on into the next tap.
//
// A group's last step may reach into the next group's channels, which meet zero weights: NaN and infinity
// can pass between neighbouring groups within a pixel's window.
//
// The host defines BM, BN, ROW_BYTES, TAPS, CONSUMERS, BLOCKS_PER_SM, PLANAR, PAIRED, SPLIT, RESIDENT
// and SPARE_REGISTERS.

#include "common/hopper.cuh"
#include "common/gemm_output.cuh"
#include "common/long_sums.cuh"
#include "common/split_tf32.cuh"
#include "common/wgmma.cuh"

struct Work {
  int stages, tiles, steps;
  int pointwise;     // x is a plain matrix, which TMA reads faster than it unrolls
  int groups_first;  // neighbouring tiles differ in their group, not their rows
  int short_box;     // the filters that a block loads at once for a tile of fewer than BN
  int tap_channels;  // from one tap to the next if the weights' maps run them together, or else 0
  int group_c, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  Divisor split, filter_tiles, middle_tiles, taps, s, q, p;
};

constexpr int ROW_ELEMENTS = ROW_BYTES / ELEMENT_BYTES;
constexpr int PRODUCTS = ROW_BYTES / 32;  // wgmma takes 32 bytes of channels at a time
constexpr int SLABS = BM / 64 / CONSUMERS;
constexpr int SLAB_BYTES = 64 * ROW_BYTES, W_BYTES = BN * ROW_BYTES;
constexpr int X_BYTES = BM * ROW_BYTES + (TAPS > 1 ? 1024 : 0);
constexpr int W_TILES = PRECISION == FP32 ? 2 : TAPS, STAGE_BYTES = X_BYTES + (RESIDENT ? 0 : W_TILES * W_BYTES);
// Shared memory starts with the barriers and with two tiles' biases for each warpgroup; the ring follows.
constexpr int BARRIER_BYTES = 256, HEAD_BYTES = ceil_div(BARRIER_BYTES + CONSUMERS * 2 * BN * 4, 1024) * 1024;
constexpr int PLANE_PIXELS = 128 / ELEMENT_BYTES;  // PLANAR: one swizzled row of one channel
// wgmma cannot transpose 32-bit operands, nor split them.
#define THROUGH_REGISTERS (PRECISION == FP32 || (PLANAR && ELEMENT_BYTES == 4))
static_assert(SLABS * 64 * CONSUMERS == BM && STAGE_BYTES % 1024 == 0);
static_assert(PRECISION != FP32 || SLABS == 1);
static_assert(PAIRED + SPLIT + RESIDENT <= 1 && !(RESIDENT && LONG_SUMS));
constexpr int TEAM = PAIRED ? 2 : 1;  // blocks that walk over the tiles together
static_assert(TAPS == 1 || !(THROUGH_REGISTERS || SPLIT));

struct Tile {
  int row, group, filter, filters;  // `filter` counts over all groups; `filters` are left in this one

  __device__ Tile(int index, const Work& work, const Output& out) {
    const int column = work.filter_tiles.peel(index) * BN, middle = work.middle_tiles.peel(index);
    row = ((work.groups_first ? index : middle) * TEAM + blockIdx.x % TEAM) * BM;
    group = work.groups_first ? middle : index;
    filter = group * out.group_k + column;
    filters = out.group_k - column;
  }
};

// Each stage has a barrier that says it is full and one that says it is empty.
struct Ring {
  u32 base;
  int stages, stage = 0, phase = 0;

  __device__ u32 full() const { return base + 16 * stage; }
  __device__ u32 empty() const { return full() + 8; }
  __device__ u32 data() const { return base + HEAD_BYTES + stage * STAGE_BYTES; }
  __device__ u32 weights(int step) const {
    return RESIDENT ? base + HEAD_BYTES + stages * STAGE_BYTES + step * W_TILES * W_BYTES : data() + X_BYTES;
  }
  __device__ void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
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

__device__ inline void produce(const TensorMap& x, const TensorMap& whole_w, const TensorMap& short_w, Ring ring,
                               const Share& share, const Work& work, const Output& out) {
  int index = share.first_tile;
  do {
    const Tile tile(index, work, out);
    int n = tile.row, channel_step = share.first_step;
    const int left = work.q.peel(n) * work.stride_w - work.pad_w, top = work.p.peel(n) * work.stride_h - work.pad_h;
    int tap = work.taps.peel(channel_step), r = tap, s = work.s.peel(r);
    const bool needs_weights = !RESIDENT || index == share.first_tile, is_short = tile.filters < BN;
    const TensorMap& w = is_short ? short_w : whole_w;
    const int box = is_short ? work.short_box : BN / TEAM, skipped = blockIdx.x % TEAM * box;
    const int step_bytes = X_BYTES + (needs_weights ? W_TILES * TEAM * box * ROW_BYTES : 0);
    if (index == share.first_tile) wait_for_inputs();

    for (int step = 0; step < share.steps; ++step, ring.advance()) {
      const int channel = channel_step * ROW_ELEMENTS, x_channel = tile.group * work.group_c + channel;
      barrier_wait(ring.empty(), ring.phase ^ 1);
      barrier_expect(ring.full(), step_bytes);
      if (PLANAR) {
#pragma unroll
        for (int i = 0; i < BM; i += PLANE_PIXELS) {
          int image = tile.row + i;
          const int pixel = out.image_rows.peel(image);
          load_tile(ring.data() + i * ROW_BYTES, x, ring.full(), pixel, x_channel, image);
        }
      } else if (work.pointwise) {
        load_tile(ring.data(), x, ring.full(), x_channel, tile.row, 0);
      } else {
        load_unrolled(ring.data(), x, ring.full(), x_channel, left, top, n, s * work.dilation_w, r * work.dilation_h);
      }
#pragma unroll
      for (int i = 0; i < W_TILES && needs_weights; ++i) {
        const int filter = tile.filter + skipped + i / TAPS * out.k;
        const int w_channel = channel + (tap + i % TAPS) * work.tap_channels, w_tap = work.tap_channels ? 0 : tap + i % TAPS;
        const u32 to = ring.weights(step) + i * W_BYTES + skipped * ROW_BYTES;
        if (PAIRED) load_tile_for_pair(to, w, ring.full(), w_channel, w_tap, filter);
        else load_tile(to, w, ring.full(), w_channel, w_tap, filter);
      }
      if ((s += TAPS) == work.s.value) s = 0, ++r;
      if ((tap += TAPS) == work.taps.value) tap = 0, r = 0, ++channel_step;
    }
  } while (!SPLIT && (index += gridDim.x / TEAM) < work.tiles);
  // This block must outlive its partner's last signals to it.
  for (int i = 0; PAIRED && i < ring.stages; ++i, ring.advance()) barrier_wait(ring.empty(), ring.phase ^ 1);
}

// Each consumer warp tells every producer that fills the stage.
__device__ inline void release(u32 empty) {
  const int lane = threadIdx.x % 32;
  if (PAIRED && lane < TEAM) barrier_arrive_at(lane, empty);
  if (!PAIRED && lane == 0) barrier_arrive(empty);
}

#if THROUGH_REGISTERS
// This thread's part of a slab: rows lane / 4 and + 8 of its warp's 16, channels lane % 4 and + 4 of each 8.
__device__ inline void load_fragments(u32 (&a)[PRODUCTS][4], u32 slab) {
  const int lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16;
#pragma unroll
  for (int k = 0; k < PRODUCTS; ++k) {
    if (PLANAR) {
      const int swap = lane & 1;  // odd lanes read their channels in the other order, to spread over all banks
      u32 read[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = first_row + lane / 4 + i % 2 * 8, channel = lane % 4 + (i / 2 ^ swap) * 4;
        const u32 at = slab + row / 32 * 32 * ROW_BYTES + channel * 128 + (row % 32 * 4 ^ channel * 16);
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(read[i]) : "r"(at + k * 1024) : "memory");
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) a[k][i] = swap ? read[i ^ 2] : read[i];
    } else {
      const int line = (first_row + lane % 16) * ROW_BYTES, swizzle = line / 128 % (ROW_BYTES / 16);
      load_matrices(a[k], slab + line + ((2 * k + lane / 16) ^ swizzle) * 16);
    }
  }
}
#endif

// Adds `steps` stages to the sums, handing each stage back once it has been read.
__device__ inline void multiply(float (&sums)[SLABS][BN / 2], Ring& ring, int steps, int warpgroup, int tap_rows) {
  [[maybe_unused]] u32 previous = 0;
  __builtin_assume(steps > 0);  // a path around the loop would make the assembler serialise the products
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const u32 slabs = ring.data() + warpgroup * SLABS * SLAB_BYTES;
    const u64 w = operand<ROW_BYTES>(ring.weights(step));
    barrier_wait(ring.full(), ring.phase);
#if PRECISION == FP32
    // Tensor cores truncate as they add, so each step sums on its own, small terms first.
    u32 high[PRODUCTS][4], finite[PRODUCTS][4], low[PRODUCTS][4];
    float partial[BN / 2];
    load_fragments(high, slabs);
#pragma unroll
    for (int k = 0; k < PRODUCTS; ++k) {
#pragma unroll
      for (int i = 0; i < 4; ++i) split_input(high[k][i], finite[k][i], low[k][i]);
      pin(high[k]), pin(finite[k]), pin(low[k]);
    }
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < PRODUCTS; ++k) {
      wgmma_registers(partial, low[k], w + 2 * k, k > 0);
      wgmma_registers(partial, finite[k], w + W_BYTES / 16 + 2 * k, 1);
    }
#pragma unroll
    for (int k = 0; k < PRODUCTS; ++k) wgmma_registers(partial, high[k], w + 2 * k, 1);
    wgmma_end<0>();
    release(ring.empty());
    pin(partial);
#pragma unroll
    for (int i = 0; i < BN / 2; ++i) sums[0][i] += partial[i];
#elif THROUGH_REGISTERS
    u32 a[SLABS][PRODUCTS][4];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) load_fragments(a[slab], slabs + slab * SLAB_BYTES);
#pragma unroll
    for (int i = 0; i < SLABS * PRODUCTS; ++i) pin(a[i % SLABS][i / SLABS]);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < SLABS * PRODUCTS; ++i) wgmma_registers(sums[i % SLABS], a[i % SLABS][i / SLABS], w + i / SLABS * 2, 1);
    wgmma_end<0>();
    release(ring.empty());
#else
    const u64 x = operand<PLANAR ? 128 : ROW_BYTES>(slabs);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < TAPS * PRODUCTS * SLABS; ++i) {
      // The swizzle is a function of the address, so an operand may start at any row.
      const int slab = i % SLABS, k = i / SLABS % PRODUCTS, tap = i / SLABS / PRODUCTS;
      const u32 x_bytes = slab * SLAB_BYTES + k * (PLANAR ? 16 * 128 : 32) + tap * tap_rows * ROW_BYTES;
      wgmma_shared<PLANAR>(sums[slab], x + x_bytes / 16, w + (tap * W_BYTES + k * 32) / 16);
    }
    wgmma_end<1>();  // this step stays in flight; the one before is done
    if (step > 0) release(previous);
    previous = ring.empty();
#endif
  }
#if !THROUGH_REGISTERS
  wgmma_wait<0>();
  release(previous);
#endif
}

__device__ inline void multiply_in_parts(float (&sums)[SLABS][BN / 2], Ring& ring, int steps, int warpgroup, int tap_rows) {
  constexpr int PART_STEPS = PART_TERMS / ROW_ELEMENTS / TAPS;
  Totals<SLABS, BN / 2> totals;
#pragma unroll 1
  for (;; steps -= PART_STEPS) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) pin(sums[slab]);
    multiply(sums, ring, LONG_SUMS ? min(steps, PART_STEPS) : steps, warpgroup, tap_rows);
#pragma unroll
    for (int slab = 0; slab < SLABS && LONG_SUMS; ++slab) pin(sums[slab]);
    if (!LONG_SUMS || steps <= PART_STEPS) return totals.add_to(sums);
    totals.take(sums);
  }
}

// The tile is dealt out among the cluster in units of 8 columns. Each block sends every unit to its owner,
// which adds the parts in rank order, so that the result does not depend on timing.
constexpr int UNITS = BN / 8, UNIT_BYTES = BM * 8 * sizeof(float);

__device__ inline void reduce_and_store(const float (&sums)[BN / 2], unsigned char* inbox, u32 arrived, int rank,
                                        int split, Result* y, const Tile& tile, const Output& out) {
  inbox += threadIdx.x * 16;
  int owner = 0, slot = rank;
#pragma unroll
  for (int unit = 0; unit < UNITS; ++unit) {
    send(owner, shared_address(inbox) + slot * UNIT_BYTES, arrived, sums + 4 * unit);
    if (++owner == split) owner = 0, slot += split;
  }
  const int row = tile.row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const i64 upper = out.offset(row), lower = out.offset(row + 8);
  barrier_wait(arrived, 0);
  for (int unit = rank; unit < UNITS; unit += split) {
    float4 total = {};
#pragma unroll 4
    for (int part = 0; part < split; ++part, inbox += UNIT_BYTES) {
      const float4 value = *(const float4*)inbox;
      total.x += value.x, total.y += value.y, total.z += value.z, total.w += value.w;
    }
    const int column = unit * 8 + threadIdx.x % 4 * 2;
    store_pair(y, out, upper, tile.filter + column, tile.filters - column, total.x, total.y);
    store_pair(y, out, lower, tile.filter + column, tile.filters - column, total.z, total.w);
  }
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
                    const __grid_constant__ Work work, const __grid_constant__ Output out) {
  static_assert(!SPLIT || SLABS == 1);
  static_assert(!SPARE_REGISTERS || (CONSUMERS == 2 && BLOCKS_PER_SM == 1));
  // The shuffle keeps the address in a register; otherwise the compiler derives it anew in every step.
  Ring ring = {__shfl_sync(~0u, shared_address(dynamic_shared()), 0), work.stages};
  unsigned char* const after_ring = dynamic_shared() + HEAD_BYTES + work.stages * STAGE_BYTES +
                                    (RESIDENT ? work.steps * W_TILES * W_BYTES : 0);
  const u32 arrived = ring.base + BARRIER_BYTES - 8;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
  const Share share(work);

  if (threadIdx.x == CONSUMERS * 128) {
    prefetch(x);
    if (out.group_k >= BN) prefetch(whole_w);
    if (work.short_box) prefetch(short_w);
  }
  if (warp == 0) {
    if (threadIdx.x < work.stages) {
      barrier_init(ring.base + 16 * threadIdx.x, 1);
      barrier_init(ring.base + 16 * threadIdx.x + 8, TEAM * CONSUMERS * 4);
    }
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
    if (SPARE_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == CONSUMERS * 4 && elected()) produce(x, whole_w, short_w, ring, share, work, out);
  } else {
    if (SPARE_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    wait_for_inputs();
    int index = share.first_tile, turn = 0;
    Biases biases = {share.rank == 0 ? bias : nullptr};
    if (biases.all) biases.fetch(Tile(index, work, out));
    do {
      float sums[SLABS][BN / 2];
      float* const staged = (float*)(dynamic_shared() + BARRIER_BYTES) + (warpgroup * 2 + (turn ^= 1)) * BN;
      if (biases.all) {
        const int next = index + gridDim.x / TEAM;
        biases.stage(staged);
        if (!SPLIT && next < work.tiles) biases.fetch(Tile(next, work, out));
        sync_warpgroup(warpgroup);
      }
      start_sums(sums, biases.all != nullptr, staged);
      const Tile tile(index, work, out);
      multiply_in_parts(sums, ring, share.steps, warpgroup, work.dilation_w);
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        pin(sums[slab]);
        if (SPLIT)
          reduce_and_store(sums[slab], after_ring, arrived, share.rank, work.split.value, y, tile, out);
        else
          store_slab(sums[slab], (Result*)(after_ring + warpgroup * STAGING_BYTES), y, out,
                     tile.row + (warpgroup * SLABS + slab) * 64, tile.filter, tile.filters,
                     [&] { sync_warpgroup(warpgroup); });
      }
    } while (!SPLIT && (index += gridDim.x / TEAM) < work.tiles);
  }
}
