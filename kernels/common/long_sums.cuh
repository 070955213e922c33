// Sums of any length. Tensor cores truncate as they add, and even rounded errors pile up, so with LONG_SUMS
// a kernel moves its running sums into totals every PART_TERMS terms and starts them afresh.
// The totals lie in local memory: they are seldom touched, and so any tile has room for them.
#pragma once

constexpr int PART_TERMS = 8192;

template <int ROWS, int COLUMNS>
struct Totals {
#if LONG_SUMS
  volatile float values[ROWS * COLUMNS];
  bool is_used = false;

  __device__ void take(float (&sums)[ROWS][COLUMNS]) {
    add_to(sums);
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) {
      values[i] = sums[i / COLUMNS][i % COLUMNS];
      sums[i / COLUMNS][i % COLUMNS] = 0.0f;
    }
    is_used = true;
  }

  __device__ void add_to(float (&sums)[ROWS][COLUMNS]) const {
    if (!is_used) return;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) sums[i / COLUMNS][i % COLUMNS] += values[i];
  }
#else
  __device__ void take(float (&)[ROWS][COLUMNS]) {}
  __device__ void add_to(float (&)[ROWS][COLUMNS]) const {}
#endif
};
