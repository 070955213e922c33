// Makes the filters under which an input gradient is a forward convolution: in each group filters and channels
// change places, and the taps are reversed. The source is KCRS or KRSC, and the result is CRSK.
//
// A group is a matrix of filters by their terms. A block transposes 32 x 32 of it through shared memory.
#include "common/element.cuh"
#include "common/indexing.cuh"

struct Work {
  int group_k, group_c, taps, channels_last;
  Divisor inner;  // the source's innermost size: channels or taps
  Divisor filter_tiles, term_tiles;
};

constexpr int SIDE = 32, THREADS = 256, LINES = THREADS / SIDE;

extern "C" __global__ void __launch_bounds__(THREADS) turn_filters(const Element* from, Element* to, const Work work) {
  __shared__ Element tile[SIDE][SIDE + 4 / ELEMENT_BYTES];
  int group = blockIdx.x;
  const int first_term = work.term_tiles.peel(group) * SIDE, first_filter = work.filter_tiles.peel(group) * SIDE;
  const int terms = work.group_c * work.taps, start = group * work.group_k * terms;
  const int lane = threadIdx.x % SIDE, first_line = threadIdx.x / SIDE;
  wait_for_inputs();
#pragma unroll
  for (int i = 0; i < SIDE; i += LINES) {
    const int filter = first_filter + first_line + i, term = first_term + lane;
    if (filter < work.group_k && term < terms) tile[first_line + i][lane] = from[start + filter * terms + term];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < SIDE; i += LINES) {
    const int filter = first_filter + lane;
    int outer = first_term + first_line + i;
    if (filter >= work.group_k || outer >= terms) continue;
    const int inner = work.inner.peel(outer);
    const int channel = work.channels_last ? inner : outer, tap = work.channels_last ? outer : inner;
    to[start + (channel * work.taps + work.taps - 1 - tap) * work.group_k + filter] = tile[lane][first_line + i];
  }
}
