// The operands of a weight gradient on mma.sync, whose sums run over STEP pixels at a time. The host defines THREADS.
#pragma once
#include "common/indexing.cuh"
#include "common/mma.cuh"
#include "common/split_tf32.cuh"

constexpr int STEP = 128 / ELEMENT_BYTES, DEPTH = 32 / ELEMENT_BYTES;  // DEPTH pixels make one product

// One step of an operand in shared memory, with WIDTH filters or terms. The padding avoids bank conflicts.
// It has a row for each pixel, or with PIECE > 0 for each NCHW plane, which is copied so many pixels at a time.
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
      for (int i = 0; i < 4; ++i) {
        const int pixel = lane % 4 + 4 * (IS_FIRST ? i / 2 : i % 2), column = lane / 4 + 8 * (IS_FIRST ? i % 2 : i / 2);
        values[i] = *(const u32*)(corner + at(pixel, column));
      }
    }
    round_operands(values);
  }

  // `from` is the tile's first channel in the first pixel. A pixel has `channels`, of which the tile takes `count`.
  __device__ static void copy_rows(Element* to, const Element* from, int channels, int count, int first_pixel,
                                   int end_pixel) {
    constexpr int IN_ROW = WIDTH / VECTOR_ELEMENTS;
    from += (i64)first_pixel * channels;
#pragma unroll
    for (int first = 0; first < STEP * IN_ROW; first += THREADS) {
      const int row = (first + threadIdx.x) / IN_ROW, column = (first + threadIdx.x) % IN_ROW * VECTOR_ELEMENTS;
      if (row < STEP && column < count)
        copy_async<16>(shared_address(to + at(row, column)), from + row * (u32)channels + column,
                       first_pixel + row < end_pixel);
    }
  }

  // `from` is the tile's first plane in the first image. An image has `planes`, of which the tile takes `count`.
  __device__ static void copy_planes(Element* to, const Element* from, int planes, int count, int first_pixel, int end_pixel,
                                     const Divisor& plane) {
    if constexpr (PIECE > 0) {
      constexpr int IN_ROW = STEP / PIECE, AT_ONCE = THREADS / IN_ROW;
      const int pixel = threadIdx.x % IN_ROW * PIECE, first = threadIdx.x / IN_ROW;
      int n = first_pixel + pixel;
      const bool exists = n < end_pixel;
      const int in_plane = plane.peel(n);
      from += ((i64)n * planes + first) * plane.value + in_plane;
      const u32 address = shared_address(to + at(pixel, first));
#pragma unroll
      for (int row = 0; row < WIDTH; row += AT_ONCE, from = displace(from, AT_ONCE * plane.value))
        if (first + row < min(count, WIDTH))
          copy_async<PIECE * ELEMENT_BYTES>(address + row * PITCH * ELEMENT_BYTES, from, exists);
    }
  }

  // In either layout; `first` counts channels.
  __device__ static void copy(Element* to, const Element* from, int channels, int first, int count, int first_pixel,
                              int end_pixel, const Divisor& plane) {
    if (PIECE) copy_planes(to, from + (i64)first * plane.value, channels, count, first_pixel, end_pixel, plane);
    else copy_rows(to, from + first, channels, count, first_pixel, end_pixel);
  }
};

// A fragment with, for FP32, the parts of it that the two corrections take.
struct Fragment {
  u32 whole[4], finite[4], low[4];

  __device__ void split() {
#pragma unroll
    for (int i = 0; i < 4; ++i) split_input(whole[i], finite[i], low[i]);
  }
};

// d += a * the `half`th second operand of b. Small terms come first.
__device__ inline void multiply(float* d, const Fragment& a, const Fragment& b, int half) {
  if (PRECISION == FP32) mma(d, a.low, b.finite + 2 * half), mma(d, a.finite, b.low + 2 * half);
  mma(d, a.whole, b.whole + 2 * half);
}
