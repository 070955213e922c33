// Ends a weight gradient that was summed in parts: adds them in a fixed order, and rounds once.
//
// The parts are float32, as [part][filter][column]. A tap's channels start at the column tap x `pitch`, and the
// bias's sum follows the last tap. Where `merged` groups were multiplied as one, a tap holds the channels of
// them all, and a filter takes those of its own.
//
// The result is taken for a matrix whose columns are the taps of KCRS, or for a single column if it is KRSC.
// A block adds a patch of it, reading VECTOR rows at once and writing along the columns. `lanes` threads share
// each vector. The last blocks add the bias, with a warp for each filter. The host defines THREADS and VECTOR.
#include "common/element.cuh"
#include "common/indexing.cuh"

struct Work {
  int parts, k, columns, pitch, taps, lanes, weight_blocks;
  int vectors;                      // down the matrix
  Divisor down, across, patches;    // a patch's vectors and columns; patches across the matrix
  Divisor tap_vectors, row_taps;    // the taps that count as rows: all or one
  Divisor group_k, merged;
};

using Sums = Vector<float, VECTOR>;

__device__ inline void add_bias(const float* parts, Element* bias, const Work& work) {
  const int k = (blockIdx.x - work.weight_blocks) * (THREADS / 32) + threadIdx.x / 32;
  if (k >= work.k) return;
  float sum = 0.0f;
#pragma unroll 4
  for (int part = threadIdx.x % 32; part < work.parts; part += 32)
    sum += parts[((i64)part * work.k + k) * work.columns + work.taps * work.pitch];
#pragma unroll
  for (int flip = 16; flip > 0; flip /= 2) sum += __shfl_xor_sync(~0u, sum, flip);
  if (threadIdx.x % 32 == 0) bias[k] = to_element(sum);
}

extern "C" __global__ void __launch_bounds__(THREADS)
add_weight_parts(const float* parts, Element* w, Element* bias, const Work work) {
  __shared__ Sums staged[THREADS];
  int block = blockIdx.x, lane = threadIdx.x;
  const int first_column = work.patches.peel(block) * work.across.value, first_vector = block * work.down.value;
  const int columns = work.row_taps.value > 1 ? 1 : work.taps;
  int k = first_vector + work.down.peel(lane);
  const int column = first_column + work.across.peel(lane);
  const bool exists = k < work.vectors && column < columns && lane < work.lanes;
  const int vector = work.tap_vectors.peel(k), tap = column + work.row_taps.peel(k);
  int group = work.group_k.divide(k);
  const int channel = (work.merged.peel(group) * work.tap_vectors.value + vector) * VECTOR;
  const i64 mine = (i64)k * work.columns + tap * work.pitch + channel;

  wait_for_inputs();
  if (blockIdx.x >= work.weight_blocks) return add_bias(parts, bias, work);
  Sums sums = {};
#pragma unroll 8
  for (int part = lane; part < (exists ? work.parts : 0); part += work.lanes) {
    const Sums values = *(const Sums*)(parts + mine + (i64)part * work.k * work.columns);
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) sums.at[i] += values.at[i];
  }
  staged[threadIdx.x] = sums;
  __syncthreads();

  const int patch = work.down.value * work.across.value * VECTOR;
  for (int at = threadIdx.x; at < patch; at += THREADS) {
    int row = at;
    const int across = work.across.peel(row);
    if (first_vector + row / VECTOR >= work.vectors || first_column + across >= columns) continue;
    const float* from = (const float*)staged + across * work.down.value * VECTOR + row;
    float sum = *from;
#pragma unroll 4
    for (int other = 1; other < work.lanes; ++other) sum += from[other * patch];
    w[(first_vector * VECTOR + row) * columns + first_column + across] = to_element(sum);
  }
}
