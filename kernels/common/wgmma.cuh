// Hopper's warpgroup product for a 64 x BN tile. The host defines BN, a multiple of 16.
#pragma once
#include "common/element.cuh"

// The instruction names each accumulator register. Its other operands come first, as outputs that it
// leaves alone, so that their numbers do not depend on BN.
#define EIGHT_SUMS(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define NAMES_16 "%6, %7, %8, %9, %10, %11, %12, %13"
#define NAMES_32 NAMES_16 ", %14, %15, %16, %17, %18, %19, %20, %21"
#define NAMES_48 NAMES_32 ", %22, %23, %24, %25, %26, %27, %28, %29"
#define NAMES_64 NAMES_48 ", %30, %31, %32, %33, %34, %35, %36, %37"
#define NAMES_80 NAMES_64 ", %38, %39, %40, %41, %42, %43, %44, %45"
#define NAMES_96 NAMES_80 ", %46, %47, %48, %49, %50, %51, %52, %53"
#define NAMES_112 NAMES_96 ", %54, %55, %56, %57, %58, %59, %60, %61"
#define NAMES_128 NAMES_112 ", %62, %63, %64, %65, %66, %67, %68, %69"
#define NAMES_144 NAMES_128 ", %70, %71, %72, %73, %74, %75, %76, %77"
#define NAMES_160 NAMES_144 ", %78, %79, %80, %81, %82, %83, %84, %85"
#define NAMES_176 NAMES_160 ", %86, %87, %88, %89, %90, %91, %92, %93"
#define NAMES_192 NAMES_176 ", %94, %95, %96, %97, %98, %99, %100, %101"
#define NAMES_208 NAMES_192 ", %102, %103, %104, %105, %106, %107, %108, %109"
#define NAMES_224 NAMES_208 ", %110, %111, %112, %113, %114, %115, %116, %117"
#define NAMES_240 NAMES_224 ", %118, %119, %120, %121, %122, %123, %124, %125"
#define NAMES_256 NAMES_240 ", %126, %127, %128, %129, %130, %131, %132, %133"
#define SUMS_16 EIGHT_SUMS(0)
#define SUMS_32 SUMS_16, EIGHT_SUMS(8)
#define SUMS_48 SUMS_32, EIGHT_SUMS(16)
#define SUMS_64 SUMS_48, EIGHT_SUMS(24)
#define SUMS_80 SUMS_64, EIGHT_SUMS(32)
#define SUMS_96 SUMS_80, EIGHT_SUMS(40)
#define SUMS_112 SUMS_96, EIGHT_SUMS(48)
#define SUMS_128 SUMS_112, EIGHT_SUMS(56)
#define SUMS_144 SUMS_128, EIGHT_SUMS(64)
#define SUMS_160 SUMS_144, EIGHT_SUMS(72)
#define SUMS_176 SUMS_160, EIGHT_SUMS(80)
#define SUMS_192 SUMS_176, EIGHT_SUMS(88)
#define SUMS_208 SUMS_192, EIGHT_SUMS(96)
#define SUMS_224 SUMS_208, EIGHT_SUMS(104)
#define SUMS_240 SUMS_224, EIGHT_SUMS(112)
#define SUMS_256 SUMS_240, EIGHT_SUMS(120)
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define TEXT_(a) #a
#define TEXT(a) TEXT_(a)

#if PRECISION == FP16
#define WGMMA_TYPES "k16.f32.f16.f16"
#elif PRECISION == BF16
#define WGMMA_TYPES "k16.f32.bf16.bf16"
#else
#define WGMMA_TYPES "k8.f32.tf32.tf32"
#endif

#define WGMMA(a_operand, tail)                                                                   \
  asm volatile("{ .reg .pred add; .reg .b64 a; setp.ne.b32 add, %5, 0; mov.b64 a, {%0, %1};"     \
               " wgmma.mma_async.sync.aligned.m64n" TEXT(BN) WGMMA_TYPES " {" JOIN(NAMES_, BN) "}, " \
               a_operand ", %4, add, 1, 1" tail "; }"                                            \
               : "+r"(a0), "+r"(a1), "+r"(a2), "+r"(a3), "+l"(b), "+r"(add), JOIN(SUMS_, BN))

// d += a * b. Only 16-bit operands can be turned: their rows in memory are then the terms of the sum.
template <bool A_TURNED, bool B_TURNED>
__device__ inline void wgmma_shared(float* d, u64 a, u64 b) {
  u32 a0 = (u32)a, a1 = a >> 32, a2 = 0, a3 = 0, add = 1;
#if ELEMENT_BYTES == 2
  if constexpr (A_TURNED && B_TURNED) WGMMA("a", ", 1, 1");
  else if constexpr (A_TURNED) WGMMA("a", ", 1, 0");
  else if constexpr (B_TURNED) WGMMA("a", ", 0, 1");
  else WGMMA("a", ", 0, 0");
#else
  WGMMA("a", "");
#endif
}

#if ELEMENT_BYTES == 4
// d = a * b + (add ? d : 0), with a in registers.
__device__ inline void wgmma_registers(float* d, const u32 (&a)[4], u64 b, u32 add) {
  u32 a0 = a[0], a1 = a[1], a2 = a[2], a3 = a[3];
  WGMMA("{%0, %1, %2, %3}", "");
}
#endif

__device__ inline void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING groups of products still run.
template <int PENDING>
__device__ inline void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

template <int PENDING>
__device__ inline void wgmma_end() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  wgmma_wait<PENDING>();
}

// Keeps the compiler from moving uses of these registers across the products' begin or end.
template <int COUNT>
__device__ inline void pin(float (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int COUNT>
__device__ inline void pin(u32 (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(values[i])::"memory");
}
