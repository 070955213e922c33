// The weight gradient as a matrix product for sm_80 and later, on mma.sync and cp.async.
//
// Rows are one group's filters, columns are their terms (tap, channel), and the reduction runs over the output's
// pixels, STEP at a time. A block takes one BM x BN tile over one part of the pixels, and writes float32 sums for
// add_weight_parts.cu. Blocks of one part are neighbours, so that they share its pixels in L2.
//
// x and dy are NHWC, each group's channels filling a multiple of 16 bytes. Both lie in shared memory with a row
// for each pixel, so the tensor cores get them transposed: by ldmatrix for 16 bits, and value by value for 32.
// DY_PIECE > 0: dy is NCHW instead, and is copied in pieces of so many pixels to a row for each filter.
// X_PIECE > 0: so is x, under 1x1 filters.
// NARROW: a pixel of x is shorter than a cache line, and L1 serves what its windows share.
// The bias's gradient is the product of dy and a column of ones.
//
// The host also defines BM, BN, THREADS, WARPS_DOWN, STAGES and BLOCKS_PER_SM, and VOLUME for three dimensions.

#include "common/pixel_steps.cuh"
#include "common/weight_depth.cuh"

struct Work {
  int h, w, c, k;        // c and k count the padding of all groups, which planes do not have
  int pitch_c, pitch_k;  // those of one group
  int group_k, pixels, part_pixels, terms, columns, has_bias;
  int stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  Divisor groups, filter_tiles, column_tiles, tap_vectors, s, q, p, plane;
#if VOLUME
  Depth depth;
#endif
};

constexpr int WARPS_ACROSS = THREADS / 32 / WARPS_DOWN;
constexpr int DOWN = BM / WARPS_DOWN / 16, ACROSS = BN / WARPS_ACROSS / 8;  // a warp's products
// Eight threads copy 128 neighbouring bytes of a pixel, and then the next 128.
constexpr int RUN = 8 * VECTOR_ELEMENTS, X_RUNS = BN / RUN;
static_assert(BM % (16 * WARPS_DOWN) == 0 && BN % (16 * WARPS_ACROSS) == 0 && BN % RUN == 0 && STEP % (THREADS / 8) == 0);

using Dy = Staged<BM, DY_PIECE>;
using X = Staged<BN, X_PIECE>;
constexpr int STAGE_ELEMENTS = Dy::ELEMENTS + X::ELEMENTS;

struct Sums {
  float weights[DOWN][ACROSS][4], bias[DOWN][4];
};

__device__ inline void multiply_stage(Sums& sums, const Element* dy, const Element* x, bool sums_bias) {
#pragma unroll
  for (int row = 0; row < STEP; row += DEPTH) {
    Fragment a[DOWN];
#pragma unroll
    for (int i = 0; i < DOWN; ++i) Dy::load_fragment<true>(a[i].whole, dy + Dy::at(row, 16 * i)), a[i].split();
#pragma unroll
    for (int j = 0; j < ACROSS; j += 2) {
      Fragment b;
      X::load_fragment<false>(b.whole, x + X::at(row, 8 * j)), b.split();
#pragma unroll
      for (int e = 0; e < 2 * DOWN; ++e) multiply(sums.weights[e / 2][j + e % 2], a[e / 2], b, e % 2);
    }
    if (!sums_bias) continue;
    const u32 ones[2] = {ONES, ONES};
#pragma unroll
    for (int i = 0; i < DOWN; ++i) {
      if (PRECISION == FP32) mma(sums.bias[i], a[i].low, ones);
      mma(sums.bias[i], a[i].whole, ones);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
implicit_gemm_mma_wgrad(const Element* x, const Element* dy, float* parts, const Work work) {
  int part = blockIdx.x;
  const int first_column = work.column_tiles.peel(part) * BN, first_filter = work.filter_tiles.peel(part) * BM;
  const int group = work.groups.peel(part);
  const int first_pixel = part * work.part_pixels, end_pixel = min(first_pixel + work.part_pixels, work.pixels);

  // Where this thread's vectors lie from a window's corner. `down` is negative past the last term.
  const int mine = threadIdx.x % 8 * VECTOR_ELEMENTS;
  int down[X_RUNS], across[X_RUNS], channel[X_RUNS];
  [[maybe_unused]] int behind[X_RUNS];
#pragma unroll
  for (int i = 0; i < X_RUNS; ++i) {
    const int column = first_column + i * RUN + mine;
    int r = column / VECTOR_ELEMENTS;
    channel[i] = group * work.pitch_c + work.tap_vectors.peel(r) * VECTOR_ELEMENTS;
    across[i] = work.s.peel(r) * work.dilation_w;
#if VOLUME
    behind[i] = work.depth.peel_tap(r) * work.depth.dilation;
#endif
    down[i] = column < work.terms ? r * work.dilation_h : -1;
  }

  Element* const stages = (Element*)dynamic_shared();
  const auto copy_step = [&](int step, int stage) {
    Element* const staged = stages + stage * STAGE_ELEMENTS;
    const int first = first_pixel + step * STEP;
    Dy::copy(staged, dy, work.k, group * work.pitch_k + first_filter, work.pitch_k - first_filter, first, end_pixel,
             work.plane);
    if (X_PIECE)
      return X::copy(staged + Dy::ELEMENTS, x, work.c, group * work.pitch_c + first_column, work.pitch_c - first_column,
                     first, end_pixel, work.plane);
#pragma unroll
    for (int pass = 0; pass < STEP; pass += THREADS / 8) {
      const int row = pass + threadIdx.x / 8, pixel = first + row;
      const bool exists = pixel < end_pixel;
      int n = min(pixel, end_pixel - 1);
      const int left = work.q.peel(n) * work.stride_w - work.pad_w, top = work.p.peel(n) * work.stride_h - work.pad_h;
#if VOLUME
      const int front = work.depth.peel_front(n) - work.depth.pad;
#endif
#pragma unroll
      for (int i = 0; i < X_RUNS; ++i) {
        const int line = top + down[i], place = left + across[i];
        bool present = exists && down[i] >= 0 && inside(line, work.h) && inside(place, work.w);
        u32 plane = n;
#if VOLUME
        present &= inside(front + behind[i], work.depth.inputs);
        plane = plane * work.depth.inputs + front + behind[i];
#endif
        const u32 source = (plane * work.h + line) * work.w + place;
        copy_async<16, NARROW>(shared_address(staged + Dy::ELEMENTS + X::at(row, i * RUN + mine)),
                               x + (u64)source * (u32)work.c + channel[i], present);
      }
    }
  };

  const int steps = ceil_div(end_pixel - first_pixel, STEP), warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int warp_filter = warp / WARPS_ACROSS * DOWN * 16, warp_column = warp % WARPS_ACROSS * ACROSS * 8;
  const bool sums_bias = work.has_bias && first_column + warp_column == 0;
  wait_for_inputs();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < steps) copy_step(step, step);
    commit_copies();
  }
  Sums sums = {};
#pragma unroll 1
  for (int step = 0, stage = 0; step < steps; ++step, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this step has arrived, and everyone is done with the stage before it
    if (step + STAGES - 1 < steps) copy_step(step + STAGES - 1, stage == 0 ? STAGES - 1 : stage - 1);
    commit_copies();
    const Element* const staged = stages + stage * STAGE_ELEMENTS;
    Sums partial = {};  // FP32: tensor cores truncate as they add, so each step sums on its own
    multiply_stage(PRECISION == FP32 ? partial : sums, staged + Dy::at(0, warp_filter),
                   staged + Dy::ELEMENTS + X::at(0, warp_column), sums_bias);
#pragma unroll
    for (int e = 0; e < 4 * DOWN && PRECISION == FP32; ++e) {
      sums.bias[e / 4][e % 4] += partial.bias[e / 4][e % 4];
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) sums.weights[e / 4][j][e % 4] += partial.weights[e / 4][j][e % 4];
    }
  }

#pragma unroll
  for (int e = 0; e < 2 * DOWN; ++e) {
    const int i = e / 2, half = e % 2, filter = first_filter + warp_filter + 8 * e + lane / 4;
    if (filter >= work.group_k) continue;
    float* const row = parts + (((i64)part * work.groups.value + group) * work.group_k + filter) * work.columns;
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) {
      const int column = first_column + warp_column + 8 * j + lane % 4 * 2;
      if (column < work.terms)
        *(Vector<float, 2>*)(row + column) = {sums.weights[i][j][2 * half], sums.weights[i][j][2 * half + 1]};
    }
    if (sums_bias && lane % 4 == 0) row[work.terms] = sums.bias[i][2 * half];
  }
}
