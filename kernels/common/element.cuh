// The stored element type and what happens to a sum on its way out.
// The host defines PRECISION and ACTIVATION, as indices into its own lists.
#pragma once
#include "common/intrinsics.cuh"

#define FP32 0
#define TF32 1
#define FP16 2
#define BF16 3
#define ELEMENT_BYTES (PRECISION >= FP16 ? 2 : 4)

#if ELEMENT_BYTES == 2
using Element = u16;
#else
using Element = float;
#endif

constexpr int VECTOR_ELEMENTS = 16 / ELEMENT_BYTES;

// COUNT values that move in one access.
template <typename T, int COUNT>
struct alignas(sizeof(T) * COUNT > 16 ? 16 : sizeof(T) * COUNT) Vector { T at[COUNT]; };

#if ELEMENT_BYTES == 4
__device__ inline float to_float(Element value) { return value; }
__device__ inline Element to_element(float value) { return value; }
#else
__device__ inline float to_float(Element bits) {
  return PRECISION == FP16 ? fp16_to_float(bits) : __uint_as_float((u32)bits << 16);
}

__device__ inline u32 pack_pair(float low, float high) {
#if PRECISION == FP16
  return pack_fp16(low, high);
#elif __CUDA_ARCH__ >= 800
  return pack_bf16(low, high);
#else
  const auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7FFFu : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

__device__ inline Element to_element(float value) { return (u16)pack_pair(value, 0.0f); }
#endif

// Like PyTorch's, each of these passes NaN through.
__device__ inline float activate(float v) {
  if (ACTIVATION == 1) return v < 0.0f ? 0.0f : v;
  if (ACTIVATION == 2) return v < 0.0f ? 0.0f : v > 6.0f ? 6.0f : v;
  if (ACTIVATION == 3) return __fdividef(v, 1.0f + __expf(-v));
  if (ACTIVATION == 4) return 0.5f * v * (1.0f + erff(v * 0.70710678f));
  return v;
}

__device__ inline float load_bias(const Element* bias, int filter) {
  return bias ? to_float(bias[filter]) : 0.0f;
}
