// CUDA C++'s keywords, vector types and built-in functions, for g++.
#pragma once
#include "runtime.h"

#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __builtin_assume(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define alignas(...) __attribute__((aligned(__VA_ARGS__)))  // g++ takes the keyword in fewer places
// Every fiber runs on one host thread, so the library's thread-local block is its static shared memory.
#define __shared__ thread_local

using size_t = decltype(sizeof(0));
using dim3 = uint3;

// Constant as each fiber sees them.
extern const uint3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

#define VECTOR_TYPES(name, T)                                                          \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                   \
  struct alignas(4 * sizeof(T) > 16 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; };   \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                           \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTOR_TYPES(float, float)
VECTOR_TYPES(double, double)
VECTOR_TYPES(int, int)
VECTOR_TYPES(uint, unsigned)
VECTOR_TYPES(short, short)
VECTOR_TYPES(ushort, unsigned short)
VECTOR_TYPES(uchar, unsigned char)
#undef VECTOR_TYPES

template <typename A, typename B> constexpr auto min(A a, B b) { return b < a ? b + A() : a + B(); }
template <typename A, typename B> constexpr auto max(A a, B b) { return a < b ? b + A() : a + B(); }
template <typename T> constexpr T abs(T a) { return a < 0 ? -a : a; }
inline float min(float a, float b) { return __builtin_fminf(a, b); }
inline float max(float a, float b) { return __builtin_fmaxf(a, b); }

extern "C" {
float fmaf(float, float, float), fminf(float, float), fmaxf(float, float), copysignf(float, float);
float fabsf(float), sqrtf(float), expf(float), exp2f(float), erff(float), tanhf(float), floorf(float);
double sin(double), cos(double);
void* memcpy(void*, const void*, size_t);
int printf(const char*, ...);
}
inline bool isfinite(float a) { return __builtin_isfinite(a); }
inline bool isnan(float a) { return __builtin_isnan(a); }
inline bool isinf(float a) { return __builtin_isinf(a); }
inline float __expf(float a) { return expf(a); }
inline void sincospif(float a, float* sine, float* cosine) {
  *sine = sin(a * 3.141592653589793), *cosine = cos(a * 3.141592653589793);
}
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float a) { return 1.0f / a; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }

inline float __uint_as_float(unsigned a) { return __builtin_bit_cast(float, a); }
inline float __int_as_float(int a) { return __builtin_bit_cast(float, a); }
inline unsigned __float_as_uint(float a) { return __builtin_bit_cast(unsigned, a); }
inline int __float_as_int(float a) { return __builtin_bit_cast(int, a); }

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __ffs(int a) { return __builtin_ffs(a); }
inline int __clz(int a) { return a ? __builtin_clz(a) : 32; }

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline void __syncthreads() { emulator::barrier(0); }
inline int __syncthreads_count(int vote) { return emulator::barrier(vote); }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote) > 0; }
inline int __syncthreads_and(int vote) { return emulator::barrier(!vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { emulator::exchange(mask, &mask, 0); }

namespace emulator {

inline int lane() { return threadIdx.x % 32; }

// A source outside the caller's segment of `width` lanes gives the caller's own value.
template <typename T>
T shuffle(unsigned mask, T value, int source, int width) {
  const Message* messages = exchange(mask, &value, sizeof value);
  if (source >= 0 && source / width == lane() / width) memcpy(&value, messages + source, sizeof value);
  return value;
}

}  // namespace emulator

template <typename T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return emulator::shuffle(mask, value, emulator::lane() / width * width + (source & (width - 1)), width);
}
template <typename T> T __shfl_up_sync(unsigned mask, T value, int delta, int width = 32) {
  return emulator::shuffle(mask, value, emulator::lane() - delta, width);
}
template <typename T> T __shfl_down_sync(unsigned mask, T value, int delta, int width = 32) {
  return emulator::shuffle(mask, value, emulator::lane() + delta, width);
}
template <typename T> T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  return emulator::shuffle(mask, value, emulator::lane() ^ flip, width);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  const unsigned char vote = predicate != 0;
  const emulator::Message* messages = emulator::exchange(mask, &vote, 1);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(messages[lane].bytes[0] == 1) << lane;
  return votes & mask;
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }
