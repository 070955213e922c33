// Addressing for kernels that take either layout at run time.
#pragma once
#include "common/intrinsics.cuh"

// The element strides of a dense NCHW or NHWC tensor; KCRS and KRSC filters are the same.
struct Strides {
  i64 n, c, h, w;

  __device__ Strides(bool channels_last, i64 channels, i64 height, i64 width)
      : n(channels * height * width),
        c(channels_last ? 1 : height * width),
        h(channels_last ? width * channels : width),
        w(channels_last ? channels : 1) {}

  __device__ i64 at(i64 sample, int channel, int row, int column) const {
    return sample * n + channel * c + row * h + column * w;
  }
};
