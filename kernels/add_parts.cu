// Ends a reduction that was cut into parts: adds their float32 outputs in a fixed order to the bias and the residual.
//
// The parts lie one after the other, each in the layout of y. A thread takes VECTOR neighbouring results.
// The host defines VECTOR and THREADS.
#include "common/indexing.cuh"
#include "common/packed.cuh"

struct Work {
  int parts, results;
  Divisor pixels;  // between two filters of y: one in NHWC
  Divisor k;
};

extern "C" __global__ void __launch_bounds__(THREADS)
add_parts(const float* parts, const Element* bias, Element* y, const Work work AND_RESIDUAL) {
  const int first = (blockIdx.x * THREADS + threadIdx.x) * VECTOR;
  wait_for_inputs();
  if (first >= work.results) return;
  float sums[VECTOR];
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) {
    int filter = work.pixels.divide(first + i);
    sums[i] = load_bias(bias, work.k.peel(filter));
  }
  add_residuals<VECTOR>(sums, {y, first_residual}, y + first, true);
#pragma unroll 4
  for (int part = 0; part < work.parts; ++part) {
    const auto values = *(const Vector<float, VECTOR>*)(parts + part * work.results + first);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sums[i] += values.at[i];
  }
  Vector<Element, VECTOR> results;
#pragma unroll
  for (int i = 0; i < VECTOR; ++i) results.at[i] = to_element(activate(sums[i]));
  *(Vector<Element, VECTOR>*)(y + first) = results;
}
