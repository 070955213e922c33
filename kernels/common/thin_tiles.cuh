// How implicit_gemm_thin.cu cuts a problem up, as the host works it out. That file's header explains the words.
#pragma once
#include "common/indexing.cuh"

// A Divisor for numbers under 2^15, at half the instructions.
struct Radix {
  int value, negated;
  u32 multiplier, shift;

  __device__ int peel(int& number) const {
    const int quotient = number * multiplier >> shift, remainder = number + (u32)quotient * negated;
    number = quotient;
    return remainder;
  }
};

// How the blocks share the work. A slice is the WARP_FILTERS filters of one group that a warp takes at once.
struct Blocks {
  Divisor per_group, per_tile;  // blocks to a group; sets of groups
  Radix slices;                 // a block's, to a group
  int walkers, groups, all_groups, group_filters;
};

struct Tile {
  Divisor across, down;
  Radix rows, width, row_windows, turns;  // turns: runs of WARP_WINDOWS windows
  Radix vectors;                          // of pixels in NCHW, of a pixel's filters in NHWC
  int count, images, pixels, store_elements;
#if VOLUME
  int o;
  Divisor deep;
#endif
};

// Rows and columns that no window reads are left out: the halo takes every `skip`th one.
struct Halo {
  Radix rows, columns, inner;  // inner: the units of a pixel in NHWC, the pixels in NCHW
  int units, pixel_bytes, skip_h, skip_w, stride_h, stride_w, dilation_h, dilation_w;
#if VOLUME
  int skip_d, stride_d, dilation_d;
  int d, pad_d;  // of the input
#endif
};

// A window's slots run over filter rows, columns and padded channels, and then pad the last step.
struct Window {
  Radix columns, channels, slots;
  int steps, weight_channel_stride, weight_tap_stride;
#if VOLUME
  Radix rows;  // of one of the filter's planes
#endif

  // A bundle's members are the layer's groups. `peel_own` splits its channel into a member's own and that member.
#if BUNDLED
  Radix member_c;
  int member_k;

  __device__ int terms_of(const Shape& shape) const { return member_c.value * shape.r * shape.s; }
  __device__ int peel_own(int& channel) const { return member_c.peel(channel); }
  __device__ bool owns(int member, int filter) const { return inside(filter - member * member_k, member_k); }
#else
  __device__ int terms_of(const Shape& shape) const { return shape.group_c * shape.r * shape.s; }
  __device__ int peel_own(int& channel) const { return channel; }
  __device__ bool owns(int, int) const { return true; }
#endif
};

// Byte offsets into shared memory, which starts with the halo.
struct Places { int zeros, filters, filter_pitch, results, result_pitch, chunks, windows, bias; };

// What this block covers.
struct Share { int groups, group_filters, first_filter, first_channel; };

struct Corner { int image, plane, row, column; };

__device__ inline Corner corner_of(int index, const Tile& tile) {
  const int column = tile.across.peel(index) * tile.width.value, row = tile.down.peel(index) * tile.rows.value;
#if VOLUME
  const int plane = tile.deep.peel(index) * tile.images;
  return {index, plane, row, column};
#else
  return {index * tile.images, 0, row, column};
#endif
}
