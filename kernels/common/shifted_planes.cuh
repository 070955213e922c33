// Brings 32-bit NCHW planes of any size to wgmma, although TMA's strides and boxes keep to multiples of 16 bytes.
//
// Four planes together are such a multiple, so a row of the map is four channels, one after the other. A slab comes
// in four boxes, each of every fourth channel. A box starts up to three pixels early, to be aligned, and threads skip
// those as they load their fragments: all of a thread's terms lie in the same box. The host defines ROW_BYTES.
#pragma once
#include "common/element.cuh"
#include "common/hopper.cuh"
#include "common/indexing.cuh"

constexpr int SHIFTED_PIXELS = 68, LINE_BYTES = 4 * SHIFTED_PIXELS;
constexpr int QUARTER_BYTES = ceil_div(ROW_BYTES / 16 * LINE_BYTES, 128) * 128;
static_assert(ELEMENT_BYTES == 4);

// `pixel` and `channel` are multiples of four. What lies past a plane's end meets only rows that are never stored.
__device__ inline void load_shifted(u32 to, const TensorMap& x, u32 barrier, int pixel, int channel, int image,
                                    int plane_pixels) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    load_tile(to + i * QUARTER_BYTES, x, barrier, (i * plane_pixels & ~3) + pixel, channel / 4, image);
}

// Bytes from a slab's start to this thread's first term.
__device__ inline int shifted_corner(int plane_pixels) {
  const int quarter = threadIdx.x % 4, row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  return quarter * QUARTER_BYTES + (row + (quarter * plane_pixels & 3)) * 4;
}

// In the order of `load_turned_fragments`. All boxes start in the same bank, so odd lanes begin with the second half.
template <int PRODUCTS>
__device__ inline void load_shifted_fragments(u32 (&a)[PRODUCTS][4], u32 corner) {
  constexpr int HALF = 2 * PRODUCTS;  // of a thread's values
  const int swap = threadIdx.x & 1;
  const u32 first = corner + swap * PRODUCTS * LINE_BYTES, second = corner + !swap * PRODUCTS * LINE_BYTES;
#pragma unroll
  for (int i = 0; i < HALF; ++i) {
    const int offset = i / 2 * LINE_BYTES + i % 2 * 8 * 4;
    const u32 one = load_shared(first + offset), other = load_shared(second + offset);
    a[i / 4][i % 4] = swap ? other : one;
    a[(i + HALF) / 4][i % 4] = swap ? one : other;
  }
}
