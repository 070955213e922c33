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

// BYTES bytes in whole registers.
template <int BYTES> struct Bits;
template <> struct Bits<2> { using Type = u16; };
template <> struct Bits<4> { using Type = u32; };
template <> struct Bits<8> { using Type = Vector<u32, 2>; };
template <> struct Bits<16> { using Type = Vector<u32, 4>; };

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

constexpr float LOG2_E = 1.44269504f;

// The normal distribution function by Abramowitz and Stegun's 26.2.17, which is within 1e-7 before rounding
// and takes half the instructions of erff.
__device__ inline float normal_cdf(float v) {
  const float t = quick_reciprocal(1.0f + 0.2316419f * fabsf(v));
  const float series = 0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)));
  const float tail = t * series * quick_exp2(-0.5f * LOG2_E * v * v);
  return v < 0.0f ? tail : 1.0f - tail;
}

// Like PyTorch's, each of these passes NaN through.
__device__ inline float activate(float v) {
  if (ACTIVATION == 1) return positive_part(v);
  if (ACTIVATION == 2) return v > 6.0f ? 6.0f : positive_part(v);
  if (ACTIVATION == 3) return v * quick_reciprocal(1.0f + quick_exp2(-LOG2_E * v));
  if (ACTIVATION == 4) return v * normal_cdf(v);
  return v;
}

__device__ inline float load_bias(const Element* bias, int filter) {
  return bias ? to_float(bias[filter]) : 0.0f;
}
