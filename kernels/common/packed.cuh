// Neighbouring elements as they lie in memory, for kernels that compute on the CUDA cores.
#pragma once
#include "common/element.cuh"

// Holds 16-bit elements in pairs, so that a loaded value is not touched until it is used.
template <int COUNT>
struct alignas(COUNT * ELEMENT_BYTES) Packed {
#if ELEMENT_BYTES == 4
  float at[COUNT];

  __device__ float get(int i) const { return at[i]; }
#else
  u32 pairs[COUNT / 2];

  __device__ float get(int i) const {
    const u32 pair = pairs[i / 2];
    if (PRECISION == BF16 && i % 2) return __uint_as_float(pair & 0xFFFF0000u);
    return to_float((u16)(i % 2 ? pair >> 16 : pair));
  }
#endif
};

template <>
struct Packed<1> {
  Element only;

  __device__ float get(int) const { return to_float(only); }
};

template <int COUNT>
__device__ inline Packed<COUNT> load_or_zero(const void* from, bool valid) {
  Packed<COUNT> values = {};
  if (valid) values = *(const Packed<COUNT>*)from;
  return values;
}

// Adds the residuals of the COUNT neighbouring results at `result`, if those exist.
template <int COUNT>
__device__ inline void add_residuals(float* sums, const Residual& residual, const void* result, bool exist) {
  if (!RESIDUAL) return;
  const Packed<COUNT> values = load_or_zero<COUNT>(residual.of(result), exist);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sums[i] += values.get(i);
}

// Applies the activation and rounds.
template <int COUNT>
__device__ inline Packed<COUNT> finish(const float* sums) {
  Packed<COUNT> values;
  if constexpr (COUNT == 1) {
    values.only = to_element(activate(sums[0]));
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i += 2) {
#if ELEMENT_BYTES == 4
      values.at[i] = activate(sums[i]);
      values.at[i + 1] = activate(sums[i + 1]);
#else
      values.pairs[i / 2] = pack_pair(activate(sums[i]), activate(sums[i + 1]));
#endif
    }
  }
  return values;
}
