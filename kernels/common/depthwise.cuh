// How the depthwise kernels cut a plane into one thread's tiles of TILE_H x TILE_W outputs.
//
// A tile's outputs lie `dilation / gcd(stride, dilation)` apart. They then read a lattice of inputs,
// `dilation` apart, on which the filter is dense and moves by STEP = `stride / gcd(stride, dilation)`.
// So a dilated filter reuses loaded values as well as a plain one.
//
// TURNED: an input gradient. The kernel reads the output's gradient as if UP - 1 zeros stood between its pixels,
// where UP is the layer's stride, and reverses the taps. Tiles are multiples of UP, and a tile's window starts
// SKIP places before its first real pixel. Under a channel multiplier, SOURCES neighbouring channels add up to one.
#pragma once
#include "common/indexing.cuh"
#include "common/packed.cuh"

#ifndef TURNED
constexpr int TURNED = 0, UP_H = 1, UP_W = 1, SKIP_H = 0, SKIP_W = 0;
#endif
#ifndef SOURCES
#define SOURCES 1
#endif

constexpr int TAPS = R * S;
constexpr int ROWS = ((TILE_H - 1) * STEP_H + R - 1 - SKIP_H) / UP_H + 1;  // of the lattice under one tile
constexpr int COLUMNS = ((TILE_W - 1) * STEP_W + S - 1 - SKIP_W) / UP_W + 1;

// The filter row with which the tile's row i meets a row of the window, if that is inside the filter.
__device__ constexpr int filter_row(int row, int i) { return row * UP_H + SKIP_H - i * STEP_H; }

// The column of the window under the tap s of the tile's column j, and whether there is a real pixel.
__device__ constexpr int column_under(int j, int s) { return (j * STEP_W + s - SKIP_W) / UP_W; }
__device__ constexpr bool meets_pixel(int j, int s) { return (j * STEP_W + s - SKIP_W) % UP_W == 0; }

__device__ constexpr int tap_at(int r, int s) { return TURNED ? TAPS - 1 - r * S - s : r * S + s; }

struct Axis {
  Divisor tiles, spacing;

  // Takes this axis off a tile's number, and returns the position of the tile's first output.
  __device__ int peel(int& number, int tile_size) const {
    const int tile = tiles.peel(number);
    return tile + spacing.divide(tile) * spacing.value * (tile_size - 1);
  }
};

// The third axis of a volume. Its outputs are cut into `runs` of `run` planes, one for each thread.
struct Depth {
  int inputs, outputs, stride, pad, dilation, run;
  Divisor runs;
};

// How many rows are loaded ahead of the one in use, given the registers that a row takes.
__device__ constexpr int rows_ahead(int row_registers) {
  const int rows = WINDOW_REGISTERS / row_registers;
  return rows < 1 ? 1 : rows < ROWS ? rows : ROWS;
}

// Always false, since elements lie at even addresses. The assembler moves `wait_for_inputs` ahead of
// any arithmetic, but not ahead of an exit: testing this first gets the addresses computed while the
// previous kernel still runs.
__device__ inline bool never(const void* a, const void* b, const void* c) { return ((u64)a ^ (u64)b ^ (u64)c) == 1; }

template <typename T>
__device__ inline T* advance(T* pointer, int steps, u32 step_bytes) {
  return (T*)((const char*)pointer + (u64)step_bytes * (u32)steps);
}
