// Builds a GEMM operand: a row-major matrix whose rows are made of 16-byte vectors.
// A block of 256 threads writes 64 rows x 8 vectors, in whole cache lines.
#pragma once
#include "common/element.cuh"
#include "common/indexing.cuh"

using Packet = Vector<Element, VECTOR_ELEMENTS>;

struct Matrix {
  int rows, vectors;
  int along_rows;         // neighbours in the source belong to neighbouring rows, not columns
  Divisor column_blocks;  // of 8 vectors
};

// Calls `store(index, gather(row, vector))` for this block's part, with `index` counting vectors.
// Threads gather along the source's memory order; shared memory turns the block where the two differ.
template <typename Gather, typename Store>
__device__ inline void write_matrix(const Matrix& matrix, int block, Gather gather, Store store) {
  __shared__ Packet turned[64][9];
  const int first_vector = matrix.column_blocks.peel(block) * 8, first_row = block * 64;
  const auto exists = [&](int row, int vector) {
    return first_row + row < matrix.rows && first_vector + vector < matrix.vectors;
  };

  Packet packets[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int item = threadIdx.x + 256 * i;
    const int row = matrix.along_rows ? item % 64 : item / 8, vector = matrix.along_rows ? item / 64 : item % 8;
    if (exists(row, vector)) packets[i] = gather(first_row + row, first_vector + vector);
  }
  if (matrix.along_rows) {
#pragma unroll
    for (int i = 0; i < 2; ++i) turned[threadIdx.x % 64][threadIdx.x / 64 + 4 * i] = packets[i];
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2; ++i) packets[i] = turned[threadIdx.x / 8 + 32 * i][threadIdx.x % 8];
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int row = threadIdx.x / 8 + 32 * i, vector = threadIdx.x % 8;
    if (exists(row, vector)) store((i64)(first_row + row) * matrix.vectors + first_vector + vector, packets[i]);
  }
}
