// The host's version of kernels/common/wgmma.cuh.
#pragma once
#include "common/element.cuh"

constexpr auto OPERANDS = PRECISION == FP16   ? emulator::FP16_OPERANDS
                          : PRECISION == BF16 ? emulator::BF16_OPERANDS
                                              : emulator::TF32_OPERANDS;

template <bool A_TURNED, bool B_TURNED>
inline void wgmma_shared(float* d, u64 a, u64 b) {
  emulator::start_product({OPERANDS, BN, d, a, b, ELEMENT_BYTES == 2 && A_TURNED, ELEMENT_BYTES == 2 && B_TURNED, true}, nullptr);
}

inline void wgmma_registers(float* d, const u32 (&a)[4], u64 b, u32 add) {
  emulator::start_product({OPERANDS, BN, d, 0, b, false, false, add != 0}, a);
}

inline void wgmma_begin() {}

template <int PENDING>
inline void wgmma_wait() { emulator::wait_for_products(PENDING); }

template <int PENDING>
inline void wgmma_end() { emulator::commit_products(), wgmma_wait<PENDING>(); }

template <typename T>
inline void pin(T&) {}
