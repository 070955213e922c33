// The inline PTX that is not particular to Hopper, one thin wrapper an instruction.
// The kernels' emulator in the tests replaces this file, so it holds no logic.
#pragma once

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// From Hopper on, a kernel starts while the one before it still runs. Every thread of every kernel
// calls this before it touches global memory or returns. Kernels use neither __restrict__ nor __ldg:
// the compiler may move such loads above the wait.
__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline unsigned char* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_memory[];
  return dynamic_shared_memory;
}

// The same on all multiprocessors, and independent of their clock rate.
__device__ inline u64 global_time_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) :: "memory");
  return now;
}

__device__ inline u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// base + count in global memory, in one instruction. Left to itself, the compiler takes a chain of
// such sums apart and spends five or more on each address.
template <typename T>
__device__ inline T* displace(T* base, u32 count) {
  T* moved;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(moved) : "r"(count), "n"((int)sizeof(T)), "l"(base));
  __builtin_assume(__isGlobal(moved));
  return moved;
}

// The special function unit's own, good to 2^-22, without the library's care for subnormal numbers.
__device__ inline float quick_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ inline float quick_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// Unlike fmaxf, this keeps a NaN.
__device__ inline float positive_part(float value) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(value));
  return value;
#else
  return value < 0.0f ? 0.0f : value;
#endif
}

__device__ inline float fp16_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline u32 pack_fp16(float low, float high) {
  u32 packed;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
#else
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %2; cvt.rn.f16.f32 h, %1; mov.b32 %0, {l, h}; }"
      : "=r"(packed) : "f"(high), "f"(low));
#endif
  return packed;
}

#if __CUDA_ARCH__ >= 800

__device__ inline u32 pack_bf16(float low, float high) {
  u32 packed;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(packed) : "f"(high), "f"(low));
  return packed;
}

// Tensor cores truncate float32, which breaks the TF32 error bound; this rounds.
__device__ inline float round_tf32(float value) {
  u32 bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// Copies BYTES (4, 8 or 16) to shared memory, or writes zeros there and reads nothing. Only 16 can pass by L1.
template <int BYTES, bool THROUGH_L1 = (BYTES < 16)>
__device__ inline void copy_async(u32 to, const void* from, bool valid) {
  if constexpr (!THROUGH_L1)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(to), "l"(from), "n"(BYTES), "r"(valid ? BYTES : 0) : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
__device__ inline void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8x8 matrices of 16-bit values; lane l gives the address of row l % 8 of matrix l / 8.
__device__ inline void load_matrices(u32 (&r)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

// The same, with each matrix transposed.
__device__ inline void load_matrices_turned(u32 (&r)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
}

// d (16 x 8) += a (16 x 32 bytes) * b (32 bytes x 8), across a warp.
#define DEFINE_MMA(name, shape_and_types)                                                       \
  __device__ inline void name(float* d, const u32* a, const u32* b) {                           \
    asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"    \
        " {%0, %1, %2, %3};"                                                                    \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                        \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                    \
  }
DEFINE_MMA(mma_fp16, "m16n8k16.row.col.f32.f16.f16.f32")
DEFINE_MMA(mma_bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")
DEFINE_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")

#endif
