// What the wgmma kernels share: the ring of shared-memory stages, and the ways to read and to sum its operands.
#pragma once
#include "common/hopper.cuh"
#include "common/long_sums.cuh"
#include "common/wgmma.cuh"

// Each stage has a barrier that says it is full and one that says it is empty. They lie in the head.
template <int HEAD_BYTES, int STAGE_BYTES>
struct Stages {
  u32 base;
  int stages, stage = 0, phase = 0;

  __device__ u32 full() const { return base + 16 * stage; }
  __device__ u32 empty() const { return full() + 8; }
  __device__ u32 data() const { return base + HEAD_BYTES + stage * STAGE_BYTES; }
  __device__ void advance() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }

  // By the first warp. A stage is empty once so many warps have released it.
  __device__ void set_up(int readers) const {
    if (threadIdx.x >= stages) return;
    barrier_init(base + 16 * threadIdx.x, 1);
    barrier_init(base + 16 * threadIdx.x + 8, readers);
  }
};

// Describes an operand whose swizzled rows are SWIZZLE bytes long, in groups of 8. The swizzle is a function of the
// address, so an operand may start at any row. A transposed one that is wider than a row goes on NEXT_BYTES later.
template <int SWIZZLE, int NEXT_BYTES = 8 * SWIZZLE>
__device__ inline u64 operand(u32 address) {
  static_assert(SWIZZLE == 128 || SWIZZLE == 64 || SWIZZLE == 32);
  constexpr u64 next = NEXT_BYTES / 16, group = 8 * SWIZZLE / 16, mode = SWIZZLE == 128 ? 1 : SWIZZLE == 64 ? 2 : 3;
  return (u64)((address & 0x3FFFF) >> 4) | next << 16 | group << 32 | mode << 62;
}

// wgmma cannot transpose 32-bit operands, so threads do. A slab lies as two halves of 32 of its rows, with a
// swizzled line for each term. A thread takes rows lane / 4 and + 8 of its warp's 16, terms lane % 4 and + 4 of each 8.
template <int PRODUCTS>
__device__ inline void load_turned_fragments(u32 (&a)[PRODUCTS][4], u32 slab) {
  const int lane = threadIdx.x % 32, first_row = threadIdx.x % 128 / 32 * 16;
#pragma unroll
  for (int k = 0; k < PRODUCTS; ++k) {
    const int swap = lane & 1;  // odd lanes read their terms in the other order, to spread over all banks
    u32 read[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = first_row + lane / 4 + i % 2 * 8, term = lane % 4 + (i / 2 ^ swap) * 4;
      read[i] = load_shared(slab + row / 32 * 1024 * PRODUCTS + term * 128 + (row % 32 * 4 ^ term * 16) + k * 1024);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) a[k][i] = swap ? read[i ^ 2] : read[i];
  }
}

// Calls `multiply(steps)`, which adds so many stages to the sums: once, or with LONG_SUMS for every PART_STEPS.
template <int PART_STEPS, int SLABS, int SUMS, typename Multiply>
__device__ inline void sum_in_parts(float (&sums)[SLABS][SUMS], int steps, Multiply multiply) {
  Totals<SLABS, SUMS> totals;
#pragma unroll 1
  for (;; steps -= PART_STEPS) {
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) pin(sums[slab]);
    multiply(LONG_SUMS ? min(steps, PART_STEPS) : steps);
#pragma unroll
    for (int slab = 0; slab < SLABS && LONG_SUMS; ++slab) pin(sums[slab]);
    if (!LONG_SUMS || steps <= PART_STEPS) return totals.add_to(sums);
    totals.take(sums);
  }
}
