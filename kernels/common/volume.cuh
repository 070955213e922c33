// The run-time sizes of a 3-D problem. Each one fits an int, and so does each padded side.
#pragma once

struct Axis { int inputs, taps, outputs, stride, pad, dilation; };

struct Volume {
  int n, c, k, group_c, group_k;
  Axis depth, height, width;
};
