// A sum whose error does not grow with its length: what the total cannot absorb goes into the next term.
#pragma once

struct CompensatedSum {
  float total = 0.0f, rest = 0.0f;

  __device__ void add(float a, float b = 1.0f) {
    const float term = fmaf(a, b, rest), sum = total + term;
    rest = isfinite(sum) ? term - (sum - total) : 0.0f;
    total = sum;
  }
};
