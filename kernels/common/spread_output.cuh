// Stores SPREAD neighbouring phases of a strided input gradient together, so that NCHW results leave in runs.
// Alone, a phase writes only a little of each sector. The host defines SPREAD.
#pragma once
#include "common/gemm_output.cuh"

constexpr int SPREAD_PIXELS = 64 * SPREAD, SPREAD_COLUMNS = 128 / SPREAD / sizeof(Result) < 16 ? 8 : 16;
constexpr int SPREAD_PITCH = SPREAD_PIXELS + 16 / sizeof(Result) * SPREAD;  // the padding avoids bank conflicts
static_assert(NCHW_OUTPUT && SPREAD_COLUMNS * SPREAD_PITCH * sizeof(Result) <= STAGING_BYTES);

// Copies staged results out, V at a time. `out` is that of the first phase.
template <int V>
__device__ inline void drain_spread(const Result* staged, Result* y, const Output& out, int row, int filters, int thread) {
  constexpr int ACROSS = SPREAD_PIXELS / V, DOWN = 128 / ACROSS;
  const int pixel = thread % ACROSS * V, first = thread / ACROSS;
  Output phase = out;
  phase.left += pixel % SPREAD;
  const i64 offset = phase.offset(row + pixel / SPREAD);
  if (offset >= 0)
    copy_lines<typename Bits<V * sizeof(Result)>::Type, SPREAD_COLUMNS, DOWN, SPREAD_PITCH>(
        staged + first * SPREAD_PITCH + pixel, y + offset + (i64)first * out.pixels, out.pixels, filters - first);
}

// As `store_slab`, for that slab of each phase.
template <int SLABS, int SUMS, typename Sync>
__device__ inline void store_spread(const float (&sums)[SPREAD][SLABS][SUMS], int slab, Result* staging, Result* y,
                                    const Output& out, int row, int filter, int filters, Sync sync) {
  constexpr int WIDEST = 16 / sizeof(Result), LEAST = SPREAD / 2;
  const int thread = threadIdx.x % 128, lane = thread % 32;
  Result* const mine = staging + lane % 4 * 2 * SPREAD_PITCH + (thread / 32 * 16 + lane / 4) * SPREAD;
#pragma unroll
  for (int column = 0; column < 2 * SUMS; column += SPREAD_COLUMNS) {
    sync();
#pragma unroll
    for (int i = 0; i < SPREAD_COLUMNS / 2; ++i) {
      Vector<Result, SPREAD> run;
#pragma unroll
      for (int phase = 0; phase < SPREAD; ++phase) run.at[phase] = to_result(sums[phase][slab][column / 2 + i]);
      *(Vector<Result, SPREAD>*)(mine + (i / 4 * 8 + i % 2) * SPREAD_PITCH + i / 2 % 2 * 8 * SPREAD) = run;
    }
    sync();
    Result* const to = y + (i64)(filter + column) * out.pixels;
    if (out.vector >= WIDEST) drain_spread<WIDEST>(staging, to, out, row, filters - column, thread);
    else if (out.vector >= 2 * LEAST) drain_spread<2 * LEAST>(staging, to, out, row, filters - column, thread);
    else drain_spread<LEAST>(staging, to, out, row, filters - column, thread);
  }
}
