// A strided input gradient by phases: the results whose position leaves the same remainder by the stride.
//
// One phase is a convolution of stride 1 over the output's gradient, with every `jump`th tap of the turned
// filter. Phases differ in their taps, and some may have none.
#pragma once
#include "common/indexing.cuh"

struct Taps {
  int first, count;
  int offset;  // of the first one's pixel, from the corner that all phases share
};

struct PhasedAxis {
  int taps, dilation;
  int skip;  // the padding of the turned problem, modulo the stride
  Divisor stride, jump;

  __device__ Taps taps_of(int phase) const {
    for (int tap = 0; tap < min(taps, jump.value); ++tap) {
      int pixel = phase + tap * dilation - skip + stride.value;
      if (stride.peel(pixel) == 0) return {tap, jump.divide(taps - 1 - tap) + 1, pixel - 1};
    }
    return {0, 0, 0};
  }
};

struct Phases {
  PhasedAxis down, across;
  Divisor fewer_columns;  // a phase has as many taps across as the job's filter, or one fewer
#if VOLUME
  PhasedAxis deep;
  Divisor fewer_rows;

  __device__ int peel_front(int& index) const { return deep.stride.peel(index); }
  // The filter's rows in the planes before a phase's `t`th.
  __device__ int rows_before(const Taps& planes, int t) const { return (planes.first + t * deep.jump.value) * down.taps; }
#else
  __device__ int peel_front(int&) const { return 0; }
#endif
};
