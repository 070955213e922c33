// One row of a depthwise window in NCHW, as it lies in memory.
//
// It is read in aligned pieces of WIDTH elements. WIDTH divides W and TILE_W x stride, so a piece is
// all image or all padding, and every window starts LEAD elements into one.
#pragma once
#include "common/depthwise.cuh"

static_assert(WIDTH == 1 || DILATION_W == 1);

constexpr int PIECES = ceil_div(LEAD + COLUMNS, WIDTH);

// The window uses only the end of its first piece and the start of its last: those loads are narrower.
__device__ constexpr int narrowed(int used) {
  int width = WIDTH;
  while (PIECES > 1 && width / 2 >= used) width /= 2;
  return width;
}
constexpr int HEAD = narrowed(WIDTH - LEAD), TAIL = narrowed(LEAD + COLUMNS - (PIECES - 1) * WIDTH);

struct Row {
  Packed<HEAD> head;
  Packed<WIDTH> body[PIECES > 2 ? PIECES - 2 : 1];
  Packed<TAIL> tail;

  // `from` points at column `left`, where the first piece starts.
  __device__ void load(const Element* from, bool valid, int left, int width) {
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int offset = piece * WIDTH * DILATION_W;
      const bool present = valid & inside(left + offset, width);
      if (piece == 0) head = load_or_zero<HEAD>(from + WIDTH - HEAD, present);
      else if (piece < PIECES - 1) body[piece - 1] = load_or_zero<WIDTH>(from + offset, present);
      else tail = load_or_zero<TAIL>(from + offset, present);
    }
  }

  __device__ float get(int column) const {
    const int piece = (LEAD + column) / WIDTH, i = (LEAD + column) % WIDTH;
    return piece == 0 ? head.get(i - (WIDTH - HEAD)) : piece < PIECES - 1 ? body[piece - 1].get(i) : tail.get(i);
  }
};
