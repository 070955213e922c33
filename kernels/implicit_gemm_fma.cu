// Implicit-GEMM convolution on the CUDA cores, for GPUs whose tensor cores are no help. It has no workspace.
//
// Rows are output pixels and columns are one group's filters. The reduction follows the weights' own order,
// KCRS or KRSC, so that they are a plain matrix; x and y are read and written as they lie, NHWC or NCHW.
// A block computes a BM x BN tile in steps of BK terms, and a thread TM x TN of it, in squares of 4 x 4.
// While one step is multiplied from shared memory, the next one travels through registers.
// NaN reaches only the outputs whose window holds it.
//
// The host defines BM, BN, BK, TM, TN and BLOCKS_PER_SM.

#include "common/gemm_output.cuh"
#include "common/long_sums.cuh"

struct Work {
  int h, w, c, group_c, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  int terms;
  int groups_first;  // neighbouring tiles differ in their group, not their rows
  Divisor inner_channels;  // of a filter's terms: all of them in KRSC, one in KCRS
  Divisor filter_tiles, middle_tiles, r, s, q, p;
};

using Quad = Vector<float, 4>;
constexpr int THREADS = 256;
// A thread fetches every eighth term of every 32nd row and filter.
constexpr int TERMS = BK / 8, ROWS = BM / 32, FILTERS = BN / 32;
constexpr int X_PITCH = BM + 4, W_PITCH = BN + 4;  // the padding spreads the eight terms over all banks
static_assert(BM / TM * (BN / TN) == THREADS && TM % 4 == 0 && TN % 4 == 0 && BK % 8 == 0 && BN % 32 == 0);

struct alignas(16) Stage { float x[BK][X_PITCH], w[BK][W_PITCH]; };

// Where the i-th of a thread's COUNT rows or columns lies, among SIDE, when it is the `place`-th thread that way.
template <int SIDE, int COUNT>
__device__ inline int spread(int place, int i) { return i / 4 * (SIDE * 4 / COUNT) + place * 4 + i % 4; }

__device__ inline void multiply(float (&sums)[TM][TN], const Stage& stage, int down, int across) {
#pragma unroll
  for (int term = 0; term < BK; ++term) {
    Quad x[TM / 4], w[TN / 4];
#pragma unroll
    for (int i = 0; i < TM; i += 4) x[i / 4] = *(const Quad*)&stage.x[term][spread<BM, TM>(down, i)];
#pragma unroll
    for (int j = 0; j < TN; j += 4) w[j / 4] = *(const Quad*)&stage.w[term][spread<BN, TN>(across, j)];
#pragma unroll
    for (int i = 0; i < TM; ++i)
#pragma unroll
      for (int j = 0; j < TN; ++j) sums[i][j] = fmaf(x[i / 4].at[i % 4], w[j / 4].at[j % 4], sums[i][j]);
  }
}

// Stores a square whose corner is (row, filter), and of whose columns `filters` exist.
template <typename Sum>
__device__ inline void store_square(Sum sum, Result* y, const Output& out, int row, int filter, int filters) {
  y += filter * (NCHW_OUTPUT ? (i64)out.pixels : 1);
#pragma unroll
  for (int line = 0; line < 4; ++line) {
    Vector<Result, 4> run;
#pragma unroll
    for (int i = 0; i < 4; ++i) run.at[i] = to_result(NCHW_OUTPUT ? sum(i, line) : sum(line, i));
    // An NHWC line is one row, and an NCHW line one filter.
    const auto place = [&](int i) -> Result* {
      const int column = NCHW_OUTPUT ? line : i;
      const i64 offset = out.offset(row + (NCHW_OUTPUT ? i : line));
      return offset >= 0 && column < filters ? y + offset + column * (NCHW_OUTPUT ? (i64)out.pixels : 1) : nullptr;
    };
    if (out.vector >= 4) {
      if (Result* const to = place(0)) *(Vector<Result, 4>*)to = run;
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (Result* const to = place(i)) *to = run.at[i];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
implicit_gemm_fma(const Element* x, const Element* w, const Element* bias, Result* y, const Work work,
                  const Output out AND_RESIDUAL) {
  __shared__ Stage stages[2];
  int index = blockIdx.x;
  const int column = work.filter_tiles.peel(index) * BN, middle = work.middle_tiles.peel(index);
  const int first_row = (work.groups_first ? index : middle) * BM, group = work.groups_first ? middle : index;
  const int filter = group * out.group_k + column, filters = out.group_k - column;

  // Neighbouring threads follow memory. Rows and filters past the end repeat the last one.
  const int w_term = threadIdx.x % 8, w_filter = threadIdx.x / 8;
  const int x_term = NCHW_INPUT ? threadIdx.x / 32 : w_term, x_row = NCHW_INPUT ? threadIdx.x % 32 : w_filter;
  const int channel_step = NCHW_INPUT ? work.h * work.w : 1, pixel_step = NCHW_INPUT ? 1 : work.c;
  const Element* window[ROWS];
  int top[ROWS], left[ROWS];
#pragma unroll
  for (int i = 0; i < ROWS; ++i) {
    int n = min(first_row + x_row + 32 * i, out.rows - 1);
    left[i] = work.q.peel(n) * work.stride_w - work.pad_w;
    top[i] = work.p.peel(n) * work.stride_h - work.pad_h;
    window[i] = x + (i64)n * work.c * work.h * work.w + (i64)group * work.group_c * channel_step +
                ((i64)top[i] * work.w + left[i]) * pixel_step;
  }
  w += (i64)filter * work.terms;

  Element inputs[TERMS][ROWS], weights[TERMS][FILTERS];
  const auto fetch = [&](int first_term) {
#pragma unroll
    for (int t = 0; t < TERMS; ++t) {
      int term = first_term + 8 * t + x_term;
      const bool exists = term < work.terms;
      const int inner_channel = work.inner_channels.peel(term);
      const int across = work.s.peel(term) * work.dilation_w, down = work.r.peel(term) * work.dilation_h;
      const i64 tap = (i64)(inner_channel + term) * channel_step + ((i64)down * work.w + across) * pixel_step;
#pragma unroll
      for (int i = 0; i < ROWS; ++i)
        inputs[t][i] = exists & inside(top[i] + down, work.h) & inside(left[i] + across, work.w) ? window[i][tap] : Element(0);
      term = first_term + 8 * t + w_term;
#pragma unroll
      for (int j = 0; j < FILTERS; ++j)
        weights[t][j] = term < work.terms ? w[min(w_filter + 32 * j, filters - 1) * work.terms + term] : Element(0);
    }
  };

  const int down = NCHW_OUTPUT ? threadIdx.x % (BM / TM) : threadIdx.x / (BN / TN);
  const int across = NCHW_OUTPUT ? threadIdx.x / (BM / TM) : threadIdx.x % (BN / TN);
  wait_for_inputs();
  fetch(0);
  float sums[TM][TN];
#pragma unroll
  for (int j = 0; j < TN; ++j) {
    const float start = load_bias(bias, filter + min(spread<BN, TN>(across, j), filters - 1));
#pragma unroll
    for (int i = 0; i < TM; ++i) sums[i][j] = start;
  }

  Totals<TM, TN> totals;
#pragma unroll 1
  for (int term = 0; term < work.terms;) {
    Stage& stage = stages[term / BK % 2];
#pragma unroll
    for (int t = 0; t < TERMS; ++t) {
#pragma unroll
      for (int i = 0; i < ROWS; ++i) stage.x[8 * t + x_term][x_row + 32 * i] = to_float(inputs[t][i]);
#pragma unroll
      for (int j = 0; j < FILTERS; ++j) stage.w[8 * t + w_term][w_filter + 32 * j] = to_float(weights[t][j]);
    }
    __syncthreads();  // this step has arrived, and everyone is done with the other stage
    fetch(term += BK);
    multiply(sums, stage, down, across);
    if (LONG_SUMS && term % PART_TERMS == 0) totals.take(sums);
  }
  totals.add_to(sums);

#if RESIDUAL
#pragma unroll
  for (int i = 0; i < TM; ++i) {
    const i64 offset = out.offset(first_row + spread<BM, TM>(down, i)), step = NCHW_OUTPUT ? out.pixels : 1;
    Residual{y, first_residual}.add_to(
        sums[i], [&](int j) { return y + offset + (filter + spread<BN, TN>(across, j)) * step; },
        [&](int j) { return (offset >= 0) & (spread<BN, TN>(across, j) < filters); });
  }
#endif
#pragma unroll
  for (int i = 0; i < TM; i += 4)
#pragma unroll
    for (int j = 0; j < TN; j += 4) {
      const int skipped = spread<BN, TN>(across, j);
      store_square([&](int row, int column) { return sums[i + row][j + column]; }, y, out,
                   first_row + spread<BM, TM>(down, i), filter + skipped, filters - skipped);
    }
}
