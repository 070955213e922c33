// How the depthwise kernels cut a plane into one thread's tiles of TILE_H x TILE_W outputs.
//
// A tile's outputs lie `dilation / gcd(stride, dilation)` apart. They then read a lattice of inputs,
// `dilation` apart, on which the filter is dense and moves by STEP = `stride / gcd(stride, dilation)`.
// So a dilated filter reuses loaded values as well as a plain one.
#pragma once
#include "common/indexing.cuh"
#include "common/packed.cuh"

constexpr int TAPS = R * S;
constexpr int ROWS = (TILE_H - 1) * STEP_H + R;  // of the lattice under one tile
constexpr int COLUMNS = (TILE_W - 1) * STEP_W + S;

struct Axis {
  Divisor tiles, spacing;

  // Takes this axis off a tile's number, and returns the position of the tile's first output.
  __device__ int peel(int& number, int tile_size) const {
    const int tile = tiles.peel(number);
    return tile + spacing.divide(tile) * spacing.value * (tile_size - 1);
  }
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
