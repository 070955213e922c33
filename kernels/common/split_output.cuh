// Stores a tile whose reduction the blocks of a cluster have shared. The host defines BM and BN.
//
// The tile is dealt out among the cluster in units of 8 columns. Each block sends every unit to its owner,
// which adds the parts in rank order, so that the result does not depend on timing.
#pragma once
#include "common/gemm_output.cuh"
#include "common/hopper.cuh"

constexpr int UNITS = BN / 8, UNIT_BYTES = BM * 8 * sizeof(float);

// Of `tile` it reads the first `row` and `filter`, and how many `filters` exist.
template <typename Tile>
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
