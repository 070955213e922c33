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
// The host also defines BM, BN, WARPS_DOWN, WARPS_ACROSS, STAGES and BLOCKS_PER_SM.

#include "common/indexing.cuh"
#include "common/mma.cuh"
#include "common/split_tf32.cuh"

struct Work {
  int h, w, c, k;        // c and k count the padding of all groups, which planes do not have
  int pitch_c, pitch_k;  // those of one group
  int group_c, group_k, pixels, part_pixels, terms, columns, has_bias;
  int stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  Divisor groups, filter_tiles, column_tiles, tap_vectors, s, q, p, plane;
};

constexpr int THREADS = 32 * WARPS_DOWN * WARPS_ACROSS, STEP = 128 / ELEMENT_BYTES, DEPTH = 32 / ELEMENT_BYTES;
constexpr int DOWN = BM / WARPS_DOWN / 16, ACROSS = BN / WARPS_ACROSS / 8;  // a warp's products
// Eight threads copy 128 neighbouring bytes of a pixel, and then the next 128.
constexpr int RUN = 8 * VECTOR_ELEMENTS, DY_RUNS = ceil_div(BM, RUN), X_RUNS = BN / RUN;
static_assert(BM % (16 * WARPS_DOWN) == 0 && BN % (16 * WARPS_ACROSS) == 0 && BN % RUN == 0 && STEP % (THREADS / 8) == 0);

// One step of an operand in shared memory, with WIDTH filters or terms. The padding avoids bank conflicts.
template <int WIDTH, int PIECE>
struct Staged {
  static constexpr int PITCH = PIECE ? STEP + VECTOR_ELEMENTS : WIDTH + 8, ELEMENTS = PITCH * (PIECE ? WIDTH : STEP);

  __device__ static int at(int pixel, int column) { return PIECE ? column * PITCH + pixel : pixel * PITCH + column; }

  // 16 columns of DEPTH pixels: a whole first operand, or two second ones.
  template <bool IS_FIRST>
  __device__ static void load_fragment(u32 (&values)[4], const Element* corner) {
    const int lane = threadIdx.x % 32;
    const int later = IS_FIRST ? lane / 16 : lane / 8 % 2, further = IS_FIRST ? lane / 8 % 2 : lane / 16;
    if constexpr (PIECE > 0) {
      load_matrices(values, shared_address(corner + at(VECTOR_ELEMENTS * later, lane % 8 + 8 * further)));
    } else if constexpr (ELEMENT_BYTES == 2) {
      load_matrices_turned(values, shared_address(corner + at(lane % 8 + 8 * later, 8 * further)));
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i)
        values[i] = *(const u32*)(corner + at(lane % 4 + 4 * (IS_FIRST ? i / 2 : i % 2), lane / 4 + 8 * (IS_FIRST ? i % 2 : i / 2)));
    }
    round_operands(values);
  }

  // `from` is the tile's first plane in the first image. An image has `planes`, of which the tile takes `count`.
  __device__ static void copy_planes(Element* to, const Element* from, int planes, int count, int first_pixel, int end_pixel,
                                     const Divisor& plane) {
    if constexpr (PIECE > 0) {
      constexpr int ACROSS = STEP / PIECE, DOWN = THREADS / ACROSS;
      const int pixel = threadIdx.x % ACROSS * PIECE, first = threadIdx.x / ACROSS;
      int n = first_pixel + pixel;
      const bool exists = n < end_pixel;
      const int in_plane = plane.peel(n);
      from += ((i64)n * planes + first) * plane.value + in_plane;
      const u32 address = shared_address(to + at(pixel, first));
#pragma unroll
      for (int row = 0; row < WIDTH; row += DOWN, from = displace(from, DOWN * plane.value))
        if (first + row < min(count, WIDTH)) copy_async<PIECE * ELEMENT_BYTES>(address + row * PITCH * ELEMENT_BYTES, from, exists);
    }
  }
};

using Dy = Staged<BM, DY_PIECE>;
using X = Staged<BN, X_PIECE>;
constexpr int STAGE_ELEMENTS = Dy::ELEMENTS + X::ELEMENTS;

// A fragment with, for FP32, the parts of it that the two corrections take.
struct Fragment {
  u32 whole[4], finite[4], low[4];

  __device__ void split() {
#pragma unroll
    for (int i = 0; i < 4; ++i) split_input(whole[i], finite[i], low[i]);
  }
};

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
      for (int e = 0; e < 2 * DOWN; ++e) {
        const int i = e / 2, half = e % 2 * 2;
        float* const d = sums.weights[i][j + e % 2];
        if (PRECISION == FP32) mma(d, a[i].low, b.finite + half), mma(d, a[i].finite, b.low + half);
        mma(d, a[i].whole, b.whole + half);
      }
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
#pragma unroll
  for (int i = 0; i < X_RUNS; ++i) {
    const int column = first_column + i * RUN + mine;
    int r = column / VECTOR_ELEMENTS;
    channel[i] = group * work.pitch_c + work.tap_vectors.peel(r) * VECTOR_ELEMENTS;
    across[i] = work.s.peel(r) * work.dilation_w;
    down[i] = column < work.terms ? r * work.dilation_h : -1;
  }
  dy += DY_PIECE ? (i64)(group * work.group_k + first_filter) * work.plane.value : group * work.pitch_k + first_filter + mine;
  if (X_PIECE) x += (i64)(group * work.group_c + first_column) * work.plane.value;

  Element* const stages = (Element*)dynamic_shared();
  const auto copy_step = [&](int step, int stage) {
    Element* const staged = stages + stage * STAGE_ELEMENTS;
    Dy::copy_planes(staged, dy, work.k, work.group_k - first_filter, first_pixel + step * STEP, end_pixel, work.plane);
    X::copy_planes(staged + Dy::ELEMENTS, x, work.c, work.group_c - first_column, first_pixel + step * STEP, end_pixel, work.plane);
#pragma unroll
    for (int pass = 0; pass < STEP; pass += THREADS / 8) {
      const int row = pass + threadIdx.x / 8, pixel = first_pixel + step * STEP + row;
      const bool exists = pixel < end_pixel;
      int n = min(pixel, end_pixel - 1);
      const int left = work.q.peel(n) * work.stride_w - work.pad_w, top = work.p.peel(n) * work.stride_h - work.pad_h;
#pragma unroll
      for (int i = 0; i < DY_RUNS && !DY_PIECE; ++i)
        if (i * RUN + mine < BM)
          copy_async<16>(shared_address(staged + Dy::at(row, i * RUN + mine)), dy + (i64)pixel * work.k + i * RUN,
                         exists && first_filter + i * RUN + mine < work.pitch_k);
#pragma unroll
      for (int i = 0; i < X_RUNS && !X_PIECE; ++i) {
        const int line = top + down[i], place = left + across[i];
        const bool present = exists && down[i] >= 0 && inside(line, work.h) && inside(place, work.w);
        const u32 source = ((u32)n * work.h + line) * work.w + place;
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
