// A warp's product on mma.sync, in the host's PRECISION.
#pragma once
#include "common/element.cuh"

constexpr u32 ONES = PRECISION == FP16 ? 0x3C003C00u : PRECISION == BF16 ? 0x3F803F80u : 0x3F800000u;  // a register of them

// Tensor cores truncate. Growing a value by about half a TF32 step first makes that a rounding, in one
// instruction where an exact rounding takes three; values that TF32 holds exactly stay as they are.
__device__ inline void round_operands(u32 (&values)[4]) {
#pragma unroll
  for (int i = 0; i < 4 && PRECISION == TF32; ++i) values[i] = __float_as_uint(__uint_as_float(values[i]) * 1.00034f);
}

__device__ inline void mma(float* d, const u32* a, const u32* b) {
  if (PRECISION == FP16) mma_fp16(d, a, b);
  else if (PRECISION == BF16) mma_bf16(d, a, b);
  else mma_tf32(d, a, b);
}
