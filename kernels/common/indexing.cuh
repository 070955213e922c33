// Run-time sizes. Each one fits an int; offsets into tensors need 64 bits.
#pragma once
#include "common/intrinsics.cuh"

struct Shape {
  int n, c, h, w, k, r, s, p, q;
  int stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, group_c, group_k;
};

// Divides numbers in 0..2^31-1 by a run-time constant with one multiplication.
struct Divisor {
  int value;
  u32 multiplier, shift;

  __device__ int divide(int number) const { return (__umulhi(number, multiplier) + number) >> shift; }

  // Returns the remainder and leaves the quotient in `number`.
  __device__ int peel(int& number) const {
    const int quotient = divide(number), remainder = number - quotient * value;
    number = quotient;
    return remainder;
  }
};

__device__ inline bool inside(int index, int size) { return (u32)index < (u32)size; }

__device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
