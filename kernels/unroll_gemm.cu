// Unrolls windows into a matrix: a row for each output pixel, from `first_pixel` of the first image on.
//
// Columns run group by group in the weights' own order, (c, r, s) or with KRSC (r, s, c), so the weights
// need no transposition. Each group's are padded with zeros to a multiple of 16 bytes.
// VOLUME: images and filters have a depth, outside their height.

#include "common/matrix_writer.cuh"

struct Work {
  Matrix matrix;
  int first_pixel, nhwc;
  Divisor group_vectors, group_c, r, s, q, p;
#if VOLUME
  int d, stride_d, pad_d, dilation_d;
  Divisor t, o;
#endif
};

extern "C" __global__ void __launch_bounds__(256)
unroll_gemm(const Element* x, Packet* unrolled, const Shape shape, const Work work) {
#if VOLUME
  const int planes = work.d, filter_planes = work.t.value;
#else
  constexpr int planes = 1, filter_planes = 1;
#endif
  const i64 plane = (i64)shape.h * shape.w * planes;
  const i64 channel_stride = work.nhwc ? 1 : plane, pixel_stride = work.nhwc ? shape.c : 1;
  const int terms = shape.group_c * shape.r * shape.s * filter_planes;

  const auto gather = [&](int row, int vector) {
    int n = row + work.first_pixel;
    const int left = work.q.peel(n) * shape.stride_w - shape.pad_w, top = work.p.peel(n) * shape.stride_h - shape.pad_h;
#if VOLUME
    const int front = work.o.peel(n) * work.stride_d - work.pad_d;
#endif
    const int first_term = work.group_vectors.peel(vector) * VECTOR_ELEMENTS;
    const Element* group = x + n * plane * shape.c + vector * shape.group_c * channel_stride;
    Packet packet;
#pragma unroll
    for (int i = 0; i < VECTOR_ELEMENTS; ++i) {
      int rest = first_term + i, c = 0;
      if (KRSC) c = work.group_c.peel(rest);
      const int w = left + work.s.peel(rest) * shape.dilation_w, h = top + work.r.peel(rest) * shape.dilation_h;
#if VOLUME
      const int d = front + work.t.peel(rest) * work.dilation_d;
#else
      constexpr int d = 0;
#endif
      if (!KRSC) c = rest;
      const bool exists = first_term + i < terms && inside(d, planes) && inside(h, shape.h) && inside(w, shape.w);
      packet.at[i] = exists ? group[c * channel_stride + (((i64)d * shape.h + h) * shape.w + w) * pixel_stride] : Element(0);
    }
    return packet;
  };
  wait_for_inputs();
  write_matrix(work.matrix, blockIdx.x, gather, [&](i64 index, Packet packet) { unrolled[index] = packet; });
}
