// A tile's NHWC residual passes through the ring ahead of its operands, in boxes of BM rows and RESIDUAL_BOX filters.
// So it is on its way while the tile before is stored, and takes no registers and no shared memory of its own.
#pragma once
#include "common/gemm_output.cuh"
#include "common/packed.cuh"
#include "common/wgmma_steps.cuh"

constexpr int BOX_ROW_BYTES = RESIDUAL_BOX * ELEMENT_BYTES, BOX_BYTES = BM * BOX_ROW_BYTES;
constexpr int STAGE_COLUMNS = STAGE_BYTES / BOX_BYTES * RESIDUAL_BOX;
static_assert(!NCHW_OUTPUT && BN % RESIDUAL_BOX == 0 && BOX_ROW_BYTES <= ROW_BYTES);

// Boxes past a group's last filter are left out: their columns are never stored.
// PADDED_LINES: each line is an image of the map, and TMA pads it as it does the input's.
__device__ inline void produce_residual(const TensorMap& residual, Ring& ring, const Output& out, int row, int filter,
                                        int filters) {
  const int across = PADDED_LINES ? out.line_rows.peel(row) : 0;
#pragma unroll 1
  for (int first = 0; first < BN; first += STAGE_COLUMNS, ring.advance()) {
    const int boxes = max(0, ceil_div(min(min(filters, BN) - first, STAGE_COLUMNS), RESIDUAL_BOX));
    barrier_wait(ring.empty(), ring.phase ^ 1);
    barrier_expect(ring.full(), boxes * BOX_BYTES);
#pragma unroll 1
    for (int box = 0; box < boxes; ++box) {
      const u32 to = ring.data() + box * BOX_BYTES;
      const int column = filter + first + box * RESIDUAL_BOX;
      if (PADDED_LINES) load_unrolled(to, residual, ring.full(), column, across, 0, row, 0, 0);
      else load_tile(to, residual, ring.full(), column, row, 0);
    }
  }
}

__device__ inline void consume_residual(float (&sums)[SLABS][BN / 2], Ring& ring, int warpgroup) {
  const int row = warpgroup * SLABS * 64 + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  const int line = row * BOX_ROW_BYTES, swizzle = line / 128 % (BOX_ROW_BYTES / 16) * 16;  // the same 8 rows on
  const int corner = (line + threadIdx.x % 4 * 2 * ELEMENT_BYTES) ^ swizzle;
#pragma unroll
  for (int first = 0; first < BN; first += STAGE_COLUMNS, ring.advance()) {
    const int own = ring.data() - ring.base + corner;
    barrier_wait(ring.full(), ring.phase);
#pragma unroll
    for (int column = 0; column < STAGE_COLUMNS && first + column < BN; column += 8) {
      const unsigned char* const from =
          dynamic_shared() + (own ^ column % RESIDUAL_BOX * ELEMENT_BYTES) + column / RESIDUAL_BOX * BOX_BYTES;
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i) {
        const auto pair = *(const Packed<2>*)(from + (i / 2 * 64 + i % 2 * 8) * BOX_ROW_BYTES);
        float* const to = sums[i / 2] + (first + column) / 2 + i % 2 * 2;
        to[0] += pair.get(0), to[1] += pair.get(1);
      }
    }
    order_with_copy_engine();
    __syncwarp();
    release(ring.empty());
  }
}
