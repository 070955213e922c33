// The host's version of kernels/common/intrinsics.cuh.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

using emulator::dynamic_shared;
using emulator::fp16_to_float;
using emulator::shared_address;
using emulator::wait_for_inputs;

template <typename T>
inline T* displace(T* base, u32 count) { return base + count; }

inline float quick_exp2(float value) { return exp2f(value); }
inline float quick_reciprocal(float value) { return 1.0f / value; }
inline float positive_part(float value) { return value < 0.0f ? 0.0f : value; }

inline u32 pack_fp16(float low, float high) {
  return emulator::float_to_fp16(low) | emulator::float_to_fp16(high) << 16;
}

#if __CUDA_ARCH__ >= 800

inline u32 pack_bf16(float low, float high) {
  const auto round = [](float value) {
    const u32 bits = __float_as_uint(value);
    return isnan(value) ? 0x7FFFu : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

inline float round_tf32(float value) {
  return isfinite(value) ? __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1FFFu) : value;
}

template <int BYTES, bool THROUGH_L1 = (BYTES < 16)>
inline void copy_async(u32 to, const void* from, bool valid) {
  static_assert(BYTES == 16 || (THROUGH_L1 && (BYTES == 4 || BYTES == 8)));
  emulator::copy_async(to, from, BYTES, valid);
}

using emulator::commit_copies;

template <int PENDING>
inline void wait_for_copies() { emulator::wait_for_copies(PENDING); }

inline void load_matrices(u32 (&r)[4], u32 address) { emulator::load_matrices(r, address, false); }
inline void load_matrices_turned(u32 (&r)[4], u32 address) { emulator::load_matrices(r, address, true); }

inline void mma_fp16(float* d, const u32* a, const u32* b) { emulator::mma(emulator::FP16_OPERANDS, d, a, b); }
inline void mma_bf16(float* d, const u32* a, const u32* b) { emulator::mma(emulator::BF16_OPERANDS, d, a, b); }
inline void mma_tf32(float* d, const u32* a, const u32* b) { emulator::mma(emulator::TF32_OPERANDS, d, a, b); }

#endif
