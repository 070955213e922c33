// The stored element type and what happens to a sum on its way out.
// The host defines PRECISION and ACTIVATION, as indices into its own lists; SLOPE_BITS for leaky_relu;
// and RESIDUAL where one is added before the activation.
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

// v times the normal distribution function, at under half the instructions of erff. The polynomial is a
// minimax fit of the tail's logarithm, and gives the function within 2e-7.
__device__ inline float gelu(float v) {
  const float t = fminf(fabsf(v), 14.0f);
  const float upper = -0.0530706144f + t * (0.00785408891f + t * (-0.000699284841f + t * 2.50522986e-05f));
  const float log2_tail = -0.999999547f + t * (-1.15112886f + t * (-0.459013928f + t * upper));
  return positive_part(v) - t * quick_exp2(log2_tail);
}

// Like PyTorch's, each of these passes NaN through.
__device__ inline float activate(float v) {
  if (ACTIVATION == 1) return positive_part(v);
  if (ACTIVATION == 2) return v > 6.0f ? 6.0f : positive_part(v);
  if (ACTIVATION == 3) return v * quick_reciprocal(1.0f + quick_exp2(-1.44269504f * v));
  if (ACTIVATION == 4) return gelu(v);
  if (ACTIVATION == 5) return v * fminf(fmaxf(fmaf(v, 1.0f / 6.0f, 0.5f), 0.0f), 1.0f);
#if ACTIVATION == 6
  if (v < 0.0f) return v * __uint_as_float(SLOPE_BITS);
#endif
  return v;
}

__device__ inline float load_bias(const Element* bias, int filter) {
  return bias ? to_float(bias[filter]) : 0.0f;
}

// Ends the parameters of a kernel that writes results. `first_residual` belongs to the result that it is pointed at.
#if RESIDUAL
#define AND_RESIDUAL , const Element* first_residual
#else
#define RESIDUAL 0
#define AND_RESIDUAL
constexpr const Element* first_residual = nullptr;
#endif

// The residual has the results' layout, and may be the same memory. So no load moves above a store:
// a thread loads all the residuals that it can hold, and only then stores their results.
struct Residual {
  const void* first_result;
  const Element* first;

  template <typename T>
  __device__ const T* of(const T* result) const {
    return (const T*)((const char*)first + ((const char*)result - (const char*)first_result));
  }

  // The residual of each of `sums`, whose result is at `place(i)` if it `exists(i)`.
  template <int COUNT, typename Place, typename Exists>
  __device__ void add_to(float (&sums)[COUNT], Place place, Exists exists) const {
    if (!RESIDUAL) return;
    Element held[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) held[i] = exists(i) ? *of(place(i)) : Element(0);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) sums[i] += to_float(held[i]);
  }
};
