// float32 on tensor cores: x * w is x_low * w_high + x_high * w_low + x_high * w_high, each in TF32.
#pragma once
#include "common/intrinsics.cuh"

// What tensor cores drop when they truncate a float32 to TF32; NaN if it is not finite.
__device__ inline u32 remainder_of(u32 bits) {
  return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & 0xFFFFE000u));
}

// Weights are rounded, so that their low parts average zero and the dropped product adds no bias.
__device__ inline void split_weight(float w, float& high, float& low) {
  const bool huge = !(fabsf(w) < 1e38f);  // rounding could overflow
  high = huge ? w : round_tf32(w);
  const float rest = w - __uint_as_float(__float_as_uint(high) & 0xFFFFE000u);
  low = rest == rest ? round_tf32(rest) : 0.0f;
}

// Tensor cores truncate, so x serves as its own high part. The two corrections take `low` and `finite`,
// which are zero for an infinite x: otherwise they would turn the sum into NaN.
__device__ inline void split_input(u32 x, u32& finite, u32& low) {
  const float rest = __uint_as_float(remainder_of(x));
  finite = rest == rest ? x : 0;
  low = rest == rest ? __float_as_uint(rest) : 0;
}
