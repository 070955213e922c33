// Turns inputs and weights into what the GEMM kernels read: channels innermost, each group's padded with
// zeros to a multiple of 16 bytes, and float32 weights as all high parts followed by all low parts.
//
// A source is [outer][channel][plane]: NCHW and KCRS as they are, NHWC and KRSC with a plane of one.
// One launch does two such jobs, since a launch costs more than a small layer's packing.
// BANDED: a job may take only a run of each slice of a volume, as where the same rows are cut from several.

#include "common/matrix_writer.cuh"
#include "common/split_tf32.cuh"

struct Job {
  Matrix matrix;
  int channels, group_c, split;
  Divisor plane, group_vectors;
#if BANDED
  Divisor run;  // the pixels that are taken
  int gap;      // those that are then left out
#endif
};

extern "C" __global__ void __launch_bounds__(256)
packing(const Element* first_from, Packet* first_to, const Job first, const Element* second_from, Packet* second_to,
        const Job second, int first_blocks) {
  const bool is_first = (int)blockIdx.x < first_blocks;
  const Job job = is_first ? first : second;
  const Element* const from = is_first ? first_from : second_from;
  Packet* const to = is_first ? first_to : second_to;

  const auto gather = [&](int row, int vector) {
#if BANDED
    row += job.run.divide(row) * job.gap;
#endif
    const int in_plane = job.plane.peel(row), channel = job.group_vectors.peel(vector) * VECTOR_ELEMENTS;
    const Element* at = from + ((i64)row * job.channels + vector * job.group_c + channel) * job.plane.value + in_plane;
    Packet packet;
#pragma unroll
    for (int i = 0; i < VECTOR_ELEMENTS; ++i)
      packet.at[i] = channel + i < job.group_c ? at[(i64)i * job.plane.value] : Element(0);
    return packet;
  };
  const auto store = [&](i64 index, Packet packet) {
#if PRECISION == FP32
    if (job.split) {
      Packet low;
#pragma unroll
      for (int i = 0; i < VECTOR_ELEMENTS; ++i) split_weight(packet.at[i], packet.at[i], low.at[i]);
      to[(i64)job.matrix.rows * job.matrix.vectors + index] = low;
    }
#endif
    to[index] = packet;
  };
  wait_for_inputs();
  write_matrix(job.matrix, blockIdx.x - (is_first ? 0 : first_blocks), gather, store);
}
