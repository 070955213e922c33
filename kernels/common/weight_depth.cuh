// The third side of a weight gradient, where the host defines VOLUME.
//
// A kernel counts the output's planes as it does images, and the rows in all of a filter's planes as it does those
// of one. So only the addresses in x change.
#pragma once
#include "common/indexing.cuh"

struct Depth {
  int inputs, taps, stride, pad, dilation;
  Divisor outputs, plane_rows;  // the latter of a filter

  // Where the windows of an output's plane start in the padded x. Leaves the image in `plane`.
  __device__ int peel_front(int& plane) const { return outputs.peel(plane) * stride; }

  // The filter's plane that has this row. Leaves the row within that plane.
  __device__ int peel_tap(int& row) const {
    int tap = row;
    row = plane_rows.peel(tap);
    return tap;
  }
};
