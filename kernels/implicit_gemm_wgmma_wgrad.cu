// The weight gradient as a matrix product for Hopper (sm_90a).
//
// Rows are a filter's terms (tap, channel), columns are one group's filters, and the reduction runs over the
// output's pixels, STEP at a time. A block takes one BM x BN tile over one part of the pixels. Blocks of one part
// are neighbours, so that they share its pixels in L2. One producer thread fills a ring of stages with TMA, and
// CONSUMERS warpgroups multiply. The result is KRSC: the gradient itself, or float32 for add_weight_parts.cu.
//
// x comes in boxes of X_BOX channels of one tap, unrolled from NHWC; a tap's channels are padded to whole boxes.
// dy comes in boxes of DY_BOX filters. Both then lie with a row for each pixel, and wgmma transposes them.
// DY_PLANAR: dy is NCHW, and each image is padded to whole steps. TF32 needs this: its x goes through registers.
// X_PLANAR: so is x, under 1x1 filters.
// TAPS > 1: one box of x with a small halo serves a whole filter row. Lines of both operands are padded with zeros,
//   which makes the next tap the same rows shifted. Boxes of 32 channels make a slab in pairs.
//   With DY_PLANAR, which needs a VOLUME, each line of dy stands for an image, and so is padded to whole steps.
//
// Rows and columns past the last multiply whatever lies in shared memory, and are never stored.
// The bias's gradient is the product of dy and ones, on mma.sync, in the blocks that have the first rows.
//
// The host defines BM, BN, X_BOX, DY_BOX, TAPS, CONSUMERS, BLOCKS_PER_SM, X_PLANAR, DY_PLANAR and SPARE_REGISTERS,
// and VOLUME for three dimensions.

#include "common/pipeline.cuh"
#include "common/gemm_output.cuh"
#include "common/mma.cuh"
#include "common/weight_depth.cuh"

struct Work {
  int stages, steps, part_steps;
  int boxes;                       // of x, in a whole filter
  int x_box_bytes, dy_box_bytes;   // a box of planes is cut short if the tensor has few
  int pointwise;                   // x is a plain matrix, which TMA reads faster than it unrolls
  int pitch_c, pitch_k;            // from one group to the next
  int image_pixels;                // DY_PLANAR: without the padding
  int bias_pitch;                  // from one filter's sum to the next, or 0 without a bias
  int stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  Divisor row_tiles, filter_tiles, groups, tap_boxes, image_steps, s, q, p;
#if VOLUME
  Depth depth;
  Divisor wave_parts;              // that run at the same time
#endif
};

constexpr int STEP = 128 / ELEMENT_BYTES, PRODUCTS = 4, DEPTH = STEP / PRODUCTS;
constexpr int SLABS = BM / 64 / CONSUMERS, WARPS = 4 * CONSUMERS;
constexpr int X_BOXES = BM / TAPS / X_BOX, DY_BOXES = ceil_div(BN, DY_BOX), SLAB_BOXES = 64 / X_BOX;
constexpr int X_BOX_BYTES = X_BOX * 128 + (TAPS > 1 ? 1024 : 0), DY_BOX_BYTES = DY_BOX * 128;
constexpr int X_BYTES = X_BOXES * X_BOX_BYTES, STAGE_BYTES = X_BYTES + DY_BOXES * DY_BOX_BYTES;
constexpr int X_ROW_BYTES = X_PLANAR ? 128 : X_BOX * ELEMENT_BYTES, DY_ROW_BYTES = DY_PLANAR ? 128 : DY_BOX * ELEMENT_BYTES;
constexpr int HEAD_BYTES = 1024, STRIPS = ceil_div(BN / 16, WARPS);  // of 16 filters, whose biases a warp sums
#define THROUGH_REGISTERS (ELEMENT_BYTES == 4 && !X_PLANAR)
static_assert(SLABS * 64 * CONSUMERS == BM && X_BOXES * X_BOX * TAPS == BM && STAGE_BYTES % 1024 == 0);
static_assert(PRECISION != FP32 && DY_PLANAR >= (X_PLANAR || ELEMENT_BYTES == 4) && (!THROUGH_REGISTERS || X_BOX == 32));
static_assert(TAPS == 1 || (X_BOX >= 32 && ELEMENT_BYTES == 2 && !X_PLANAR));

using Ring = Stages<HEAD_BYTES, STAGE_BYTES>;

struct Tile {
  int first_box, column, group, part, first_step, steps;
  int stride = 1;  // from one of its steps to the next

  __device__ Tile(const Work& work) : part(blockIdx.x) {
    first_box = work.row_tiles.peel(part) * X_BOXES, column = work.filter_tiles.peel(part) * BN;
    group = work.groups.peel(part);
#if VOLUME
    // The parts of a wave take steps in turn. Side by side, each would keep several planes of its own in L2.
    int wave = part;
    const int turn = work.wave_parts.peel(wave), wave_steps = work.wave_parts.value * work.part_steps;
    const int shared_steps = min(wave_steps, work.steps - wave * wave_steps);
    stride = ceil_div(shared_steps, work.part_steps);
    first_step = wave * wave_steps + turn, steps = ceil_div(shared_steps - turn, stride);
#else
    first_step = part * work.part_steps, steps = min(work.part_steps, work.steps - first_step);
#endif
  }

  // Where a box of one of its slabs starts among a filter's padded terms.
  __device__ int row(int slab, int in_slab, const Work& work) const {
    if (TAPS == 1) return (first_box + in_slab) * X_BOX + slab * 64;
    int r = first_box + slab / TAPS * SLAB_BOXES + in_slab;
    const int box = work.tap_boxes.peel(r);
    return ((r * TAPS + slab % TAPS) * work.tap_boxes.value + box) * X_BOX;
  }
};

__device__ inline void produce(const TensorMap& x, const TensorMap& dy, Ring ring, const Tile& tile, const Work& work,
                               const Output& out) {
  int first_r = tile.first_box;
  const int first_box = work.tap_boxes.peel(first_r), first_s = work.s.peel(first_r);
  const int x_boxes = min(X_BOXES, work.boxes - tile.first_box);
  const int dy_boxes = min(DY_BOXES, ceil_div(out.group_k - tile.column, DY_BOX));
  const int filter = tile.group * work.pitch_k + tile.column;
  wait_for_inputs();

#pragma unroll 1
  for (int step = tile.first_step; step < tile.first_step + tile.steps * tile.stride; step += tile.stride, ring.advance()) {
    int image = step;
    const int in_image = DY_PLANAR ? work.image_steps.peel(image) * STEP : 0;
    const int pixel = DY_PLANAR ? image * work.image_pixels + in_image : step * STEP;
    int n = pixel;
    const int q = work.q.peel(n), p = work.p.peel(n);
    const int left = q * work.stride_w - work.pad_w, top = p * work.stride_h - work.pad_h;
#if VOLUME
    const int plane = n, front = work.depth.peel_front(n) - work.depth.pad, z = plane - n * work.depth.outputs.value;
#endif
    barrier_wait(ring.empty(), ring.phase ^ 1);
    barrier_expect(ring.full(), x_boxes * work.x_box_bytes + dy_boxes * work.dy_box_bytes);
#pragma unroll
    for (int i = 0; i < DY_BOXES; ++i) {
      if (i == dy_boxes) break;
      const u32 to = ring.data() + X_BYTES + i * DY_BOX_BYTES;
      if (TAPS == 1 && DY_PLANAR) load_tile(to, dy, ring.full(), in_image, filter, image);
      else if (TAPS == 1) load_tile(to, dy, ring.full(), filter + i * DY_BOX, pixel, 0);
#if VOLUME
      else if (DY_PLANAR) load_tile(to, dy, ring.full(), q, z * work.p.value + p, n * out.k + filter);
      else load_unrolled(to, dy, ring.full(), filter + i * DY_BOX, q, p, plane, 0, 0);
#else
      else load_unrolled(to, dy, ring.full(), filter + i * DY_BOX, q, p, n, 0, 0);
#endif
    }
#pragma unroll 1
    for (int i = 0, box = first_box, s = first_s, r = first_r; i < x_boxes; ++i) {
      const u32 to = ring.data() + i * X_BOX_BYTES;
      const int channel = tile.group * work.pitch_c + box * X_BOX;
      if (X_PLANAR) load_tile(to, x, ring.full(), in_image, channel, image);
      else if (work.pointwise) load_tile(to, x, ring.full(), channel, pixel, 0);
#if VOLUME
      else {
        int row = r;
        const int t = work.depth.peel_tap(row);
        load_unrolled(to, x, ring.full(), channel, left, top, front, n, s * work.dilation_w, row * work.dilation_h,
                      t * work.depth.dilation);
      }
#else
      else load_unrolled(to, x, ring.full(), channel, left, top, n, s * work.dilation_w, r * work.dilation_h);
#endif
      if (++box == work.tap_boxes.value) box = 0, ++s;
      if (s == work.s.value) s = 0, ++r;
    }
  }
}

// A thread keeps the sums of the filters lane / 4 and + 8 in each of its warp's strips.
__device__ inline void sum_biases(float (&biases)[STRIPS][2], u32 dy) {
  const int lane = threadIdx.x % 32;
  const u32 ones[2] = {ONES, ONES};
#pragma unroll
  for (int i = 0; i < STRIPS; ++i) {
    const int first = (i * WARPS + threadIdx.x / 32) * 16;
    if (first >= BN) break;
    float sums[4] = {};
#pragma unroll
    for (int k = 0; k < PRODUCTS; ++k) {
      const int filter = first + (DY_PLANAR ? lane % 16 : lane & 8);
      const int pixel = k * DEPTH + lane / 16 * VECTOR_ELEMENTS + (DY_PLANAR ? 0 : lane % 8);
      const u32 at = DY_PLANAR ? filter * DY_ROW_BYTES + pixel * ELEMENT_BYTES
                               : filter / DY_BOX * DY_BOX_BYTES + pixel * DY_ROW_BYTES + filter % DY_BOX * ELEMENT_BYTES;
      u32 values[4];
      const u32 swizzled = dy + (at ^ (at >> 3 & (DY_ROW_BYTES - 16)));
      if (DY_PLANAR) load_matrices(values, swizzled);
      else load_matrices_turned(values, swizzled);
      mma(sums, values, ones);
    }
    biases[i][0] += sums[0], biases[i][1] += sums[2];
  }
}

// Adds `steps` stages to the sums, handing each stage back once it has been read.
__device__ inline void multiply(float (&sums)[SLABS][BN / 2], float (&biases)[STRIPS][2], bool sums_bias, Ring& ring,
                                int steps, const u32 (&slabs)[SLABS]) {
  const auto release = [](u32 empty) {
    if (threadIdx.x % 32 == 0) barrier_arrive(empty);
  };
  [[maybe_unused]] u32 previous = 0;
  __builtin_assume(steps > 0);  // a path around the loop would make the assembler serialise the products
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const u64 dy = operand<DY_ROW_BYTES, DY_BOX_BYTES>(ring.data() + X_BYTES);
    barrier_wait(ring.full(), ring.phase);
    if (sums_bias) sum_biases(biases, ring.data() + X_BYTES);
#if THROUGH_REGISTERS
    u32 x[SLABS][PRODUCTS][4];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) load_turned_fragments(x[slab], ring.data() + slabs[slab]);
#pragma unroll
    for (int i = 0; i < SLABS * PRODUCTS; ++i) pin(x[i % SLABS][i / SLABS]);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < SLABS * PRODUCTS; ++i) wgmma_registers(sums[i % SLABS], x[i % SLABS][i / SLABS], dy + i / SLABS * 2, 1);
    wgmma_end<0>();
    release(ring.empty());
#else
    constexpr int X_PRODUCT_BYTES = X_PLANAR ? 32 : DEPTH * X_ROW_BYTES;
    constexpr int DY_PRODUCT_BYTES = DY_PLANAR ? 32 : DEPTH * DY_ROW_BYTES;
    u64 x[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) x[slab] = operand<X_ROW_BYTES, X_BOX_BYTES>(ring.data() + slabs[slab]);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < SLABS * PRODUCTS; ++i) {
      const int slab = i % SLABS, k = i / SLABS;
      wgmma_shared<!X_PLANAR, !DY_PLANAR>(sums[slab], x[slab] + k * X_PRODUCT_BYTES / 16, dy + k * DY_PRODUCT_BYTES / 16);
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

// For a slab whose boxes lie apart in the filter: each thread stores its own two rows.
__device__ inline void store_boxes(const float (&sums)[BN / 2], Result* w, const Tile& tile, int slab, int filter,
                                   int filters, const Work& work, const Output& out) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half;
    const i64 offset = out.offset(tile.row(slab, row / X_BOX, work) + row % X_BOX);
#pragma unroll
    for (int j = 0, column = threadIdx.x % 4 * 2; j < BN / 8; ++j, column += 8)
      store_pair(w, out, offset, filter + column, filters - column, sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]);
  }
}

__device__ inline void consume(Ring ring, const Tile& tile, int warpgroup, Result* w, Result* bias, const Work& work,
                               const Output& out) {
  const bool sums_bias = work.bias_pitch && tile.first_box == 0;
  float sums[SLABS][BN / 2] = {}, biases[STRIPS][2] = {};
  u32 slabs[SLABS];  // where they lie in a stage
#pragma unroll
  for (int i = 0, slab = warpgroup * SLABS; i < SLABS; ++i, ++slab)
    slabs[i] = slab / TAPS * SLAB_BOXES * X_BOX_BYTES + slab % TAPS * work.dilation_w * X_ROW_BYTES;
  wait_for_inputs();
  sum_in_parts<PART_TERMS / STEP>(sums, tile.steps, [&](int steps) {
    multiply(sums, biases, sums_bias, ring, steps, slabs);
  });

  const int filter = tile.group * out.group_k + tile.column, filters = out.group_k - tile.column;
  const i64 part_at = (i64)tile.part * out.k * out.pixels;
#pragma unroll
  for (int i = 0; i < 2 * STRIPS; ++i) {
    const int column = (i / 2 * WARPS + threadIdx.x / 32) * 16 + i % 2 * 8 + threadIdx.x % 32 / 4;
    if (sums_bias && threadIdx.x % 4 == 0 && column < min(BN, filters))
      bias[part_at + (i64)(filter + column) * work.bias_pitch] = to_result(biases[i / 2][i % 2]);
  }
  sync_warpgroups(CONSUMERS);  // the results are staged where the operands were
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) {
    pin(sums[slab]);
    if constexpr (TAPS > 1 && SLAB_BOXES > 1)
      store_boxes(sums[slab], w + part_at, tile, warpgroup * SLABS + slab, filter, filters, work, out);
    else
      store_slab(sums[slab], (Result*)(dynamic_shared() + HEAD_BYTES + warpgroup * STAGING_BYTES), w + part_at, out,
                 tile.row(warpgroup * SLABS + slab, 0, work), filter, filters, [&] { sync_warpgroup(warpgroup); });
  }
}

// `out` takes a filter for a plane of an NCHW image, and a tap for a padded line of it.
// With SPARE_REGISTERS the producer is a whole warpgroup, which hands its registers to the consumers.
extern "C" __global__ void __launch_bounds__(CONSUMERS * 128 + (SPARE_REGISTERS ? 128 : 32), BLOCKS_PER_SM)
implicit_gemm_wgmma_wgrad(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy, Result* w,
                          Result* bias, const __grid_constant__ Work work, const __grid_constant__ Output out) {
  static_assert(NCHW_OUTPUT && PADDED_LINES && (!SPARE_REGISTERS || (CONSUMERS == 2 && BLOCKS_PER_SM == 1)));
  const Ring ring = {__shfl_sync(~0u, shared_address(dynamic_shared()), 0), work.stages};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), warpgroup = warp / 4;
  const Tile tile(work);

  if (threadIdx.x == CONSUMERS * 128) prefetch(x), prefetch(dy);
  if (warp == 0) ring.set_up(WARPS), publish_barriers();
  __syncthreads();
  if (warpgroup == CONSUMERS) {
    if (SPARE_REGISTERS) give_registers();
    if (warp == WARPS && elected()) produce(x, dy, ring, tile, work, out);
  } else {
    if (SPARE_REGISTERS) take_registers();
    consume(ring, tile, warpgroup, w, bias, work, out);
  }
}
