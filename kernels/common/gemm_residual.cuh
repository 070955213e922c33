// Starts a tile's sums, in the layout of common/gemm_output.cuh, as the residual plus the bias.
//
// The loads land in the registers of the sums, so a whole tile's are in flight at once, beside its first operands.
#pragma once
#include "common/gemm_output.cuh"
#include "common/packed.cuh"

// COUNT neighbouring filters at a time.
template <int COUNT, int SLABS, int SUMS>
__device__ inline void load_residuals(float (&sums)[SLABS][SUMS], const Element* residual, const Output& out, int row,
                                      int filter, int filters) {
  const int column = threadIdx.x % 4 * 2, step = NCHW_OUTPUT ? out.pixels : 1;
  row += threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  residual += (i64)(filter + column) * step;
  Packed<COUNT> held[SLABS][SUMS / COUNT];
#pragma unroll
  for (int line = 0; line < 2 * SLABS; ++line) {
    const i64 offset = out.offset(row + line / 2 * 64 + line % 2 * 8);
    const int left = offset < 0 ? 0 : filters - column;
    auto* from = (const Element(*)[8])(residual + offset);
#pragma unroll
    for (int j = 0; j < SUMS / 4; ++j, from = NCHW_OUTPUT ? displace(from, step) : from + 1)
#pragma unroll
      for (int i = 0; i < 2; i += COUNT) {
        const Element* const at = NCHW_OUTPUT && i ? displace(&**from, step) : &**from + i;
        held[line / 2][(4 * j + line % 2 * 2 + i) / COUNT] = load_or_zero<COUNT>(at, 8 * j + i < left);
      }
  }
#pragma unroll
  for (int i = 0; i < SLABS * SUMS; ++i) sums[i / SUMS][i % SUMS] = held[i / SUMS][i % SUMS / COUNT].get(i % COUNT);
}

// As `start_sums`, for slabs that follow one another from the corner (row, filter), with `filters` columns that exist.
template <int SLABS, int SUMS>
__device__ inline void start_sums(float (&sums)[SLABS][SUMS], bool has_bias, const float* biases,
                                  const Element* residual, const Output& out, int row, int filter, int filters) {
  if constexpr (!RESIDUAL) return start_sums(sums, has_bias, biases);
  if (!NCHW_OUTPUT && out.vector >= 2) load_residuals<2>(sums, residual, out, row, filter, filters);
  else load_residuals<1>(sums, residual, out, row, filter, filters);
  if (!has_bias) return;
#pragma unroll
  for (int j = 0; j < SUMS / 4; ++j) {
    const auto pair = *(const Vector<float, 2>*)(biases + 8 * j + threadIdx.x % 4 * 2);
#pragma unroll
    for (int i = 0; i < 4 * SLABS; ++i) sums[i / 4][4 * j + i % 4] += pair.at[i % 2];
  }
}
