// The stages of implicit_gemm_wgmma.cu, whose macros it reads: what one holds, and how the consumers multiply it.
#pragma once
#include "common/indexing.cuh"
#include "common/pipeline.cuh"
#include "common/split_tf32.cuh"

#ifndef W_BOX
#define W_BOX 0
#endif

constexpr int ROW_ELEMENTS = ROW_BYTES / ELEMENT_BYTES;
constexpr int PRODUCTS = ROW_BYTES / 32;  // wgmma takes 32 bytes of channels at a time
constexpr int SLABS = BM / 64 / CONSUMERS;
#if SHIFTED
#include "common/shifted_planes.cuh"
constexpr int SLAB_BYTES = 4 * QUARTER_BYTES, X_LOADED_BYTES = BM / 64 * SHIFTED_PIXELS * ROW_BYTES;
constexpr int X_BYTES = ceil_div(BM / 64 * SLAB_BYTES, 1024) * 1024;
constexpr int PLANE_PIXELS = 64;
#else
constexpr int SLAB_BYTES = 64 * ROW_BYTES;
constexpr int X_BYTES = BM * ROW_BYTES + (TAPS > 1 ? 1024 : 0), X_LOADED_BYTES = X_BYTES;
constexpr int PLANE_PIXELS = 128 / ELEMENT_BYTES;  // PLANAR: one swizzled row of one channel
#endif
constexpr int W_BYTES = BN * ROW_BYTES;
constexpr int W_TILES = PRECISION == FP32 ? 2 : TAPS, STAGE_BYTES = X_BYTES + (RESIDENT ? 0 : W_TILES * W_BYTES);
// Shared memory starts with the barriers and with two tiles' biases for each warpgroup; the ring follows.
constexpr int BARRIER_BYTES = 256, HEAD_BYTES = ceil_div(BARRIER_BYTES + CONSUMERS * 2 * BN * 4, 1024) * 1024;
// wgmma cannot transpose 32-bit operands, nor split them.
#define THROUGH_REGISTERS (PRECISION == FP32 || (PLANAR && ELEMENT_BYTES == 4))
static_assert(SLABS * 64 * CONSUMERS == BM && STAGE_BYTES % 1024 == 0);
static_assert(PRECISION != FP32 || SLABS == 1);
static_assert(PAIRED + SPLIT + RESIDENT <= 1 && !(RESIDENT && LONG_SUMS));
constexpr bool TURNED = W_BOX > 0;
constexpr int W_ROW_BYTES = TURNED ? W_BOX * ELEMENT_BYTES : ROW_BYTES, W_BOX_BYTES = (TURNED ? W_BOX : 8) * ROW_BYTES;
constexpr int TEAM = PAIRED ? 2 : 1;  // blocks that walk over the tiles together
static_assert(TAPS == 1 || !(THROUGH_REGISTERS || SPLIT));

struct Ring : Stages<HEAD_BYTES, STAGE_BYTES> {
  __device__ u32 weights(int step) const {
    return RESIDENT ? base + HEAD_BYTES + stages * STAGE_BYTES + step * W_TILES * W_BYTES : data() + X_BYTES;
  }
};

// Each consumer warp tells every producer that fills the stage.
__device__ inline void release(u32 empty) {
  const int lane = threadIdx.x % 32;
  if (PAIRED && lane < TEAM) barrier_arrive_at(lane, empty);
  if (!PAIRED && lane == 0) barrier_arrive(empty);
}

#if THROUGH_REGISTERS
// This thread's part of a slab.
__device__ inline void load_fragments(u32 (&a)[PRODUCTS][4], u32 slab, [[maybe_unused]] int skew) {
#if SHIFTED
  load_shifted_fragments(a, slab + skew);
#else
  if (PLANAR) return load_turned_fragments(a, slab);
  const int lane = threadIdx.x % 32, line = (threadIdx.x % 128 / 32 * 16 + lane % 16) * ROW_BYTES;
#pragma unroll
  for (int k = 0; k < PRODUCTS; ++k)
    load_matrices(a[k], slab + line + ((2 * k + lane / 16) ^ line / 128 % (ROW_BYTES / 16)) * 16);
#endif
}
#endif

// Adds `steps` stages to the sums, handing each stage back once it has been read.
// `skew` is the rows from one tap to the next, or if SHIFTED this thread's `shifted_corner`.
__device__ inline void multiply(float (&sums)[SLABS][BN / 2], Ring& ring, int steps, int warpgroup, int skew) {
  [[maybe_unused]] u32 previous = 0;
  __builtin_assume(steps > 0);  // a path around the loop would make the assembler serialise the products
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.advance()) {
    const u32 slabs = ring.data() + warpgroup * SLABS * SLAB_BYTES;
    const u64 w = operand<W_ROW_BYTES, W_BOX_BYTES>(ring.weights(step));
    barrier_wait(ring.full(), ring.phase);
#if PRECISION == FP32
    // Tensor cores truncate as they add, so each step sums on its own, small terms first.
    u32 high[PRODUCTS][4], finite[PRODUCTS][4], low[PRODUCTS][4];
    float partial[BN / 2];
    load_fragments(high, slabs, skew);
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
    for (int slab = 0; slab < SLABS; ++slab) load_fragments(a[slab], slabs + slab * SLAB_BYTES, skew);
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
      const int slab = i % SLABS, k = i / SLABS % PRODUCTS, tap = i / SLABS / PRODUCTS;
      const u32 x_bytes = slab * SLAB_BYTES + k * (PLANAR ? 16 * 128 : 32) + tap * skew * ROW_BYTES;
      const u32 w_bytes = tap * W_BYTES + k * (TURNED ? 16 * W_ROW_BYTES : 32);
      wgmma_shared<PLANAR, TURNED>(sums[slab], x + x_bytes / 16, w + w_bytes / 16);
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
