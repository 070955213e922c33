// Ends a weight gradient that was summed in parts: adds them in a fixed order, and rounds once.
//
// The parts are float32, as [part][filter][column]. A tap's channels start at the column tap x `pitch`, and the
// bias's sum follows the last tap. Where `merged` groups were multiplied as one, a tap holds the channels of
// them all, and a filter takes those of its own. The result is KCRS or KRSC.
// `lanes` threads, a power of two, share each result. The host defines THREADS.
#include "common/element.cuh"
#include "common/indexing.cuh"

struct Work {
  int parts, k, columns, pitch, taps, channels_last, results, lanes;
  Divisor filter;  // the results of one: its weights, and its bias if there is one
  Divisor group_c, group_k, merged;
};

extern "C" __global__ void __launch_bounds__(THREADS)
add_weight_parts(const float* parts, Element* w, Element* bias, const Work work) {
  __shared__ float sums[THREADS];
  const int across = THREADS / work.lanes, lane = threadIdx.x / across;
  int k = blockIdx.x * across + threadIdx.x % across;
  const bool exists = k < work.results;
  const int term = work.filter.peel(k);
  int tap = term, group = work.group_k.divide(k);
  const int channel = work.group_c.peel(tap), group_c = work.group_c.value;
  const bool is_bias = tap == work.taps;
  parts += (i64)k * work.columns + tap * work.pitch + (is_bias ? 0 : work.merged.peel(group) * group_c + channel);

  wait_for_inputs();
  float sum = 0.0f;
#pragma unroll 8
  for (int part = lane; part < (exists ? work.parts : 0); part += work.lanes) sum += parts[(i64)part * work.k * work.columns];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (lane > 0 || !exists) return;
  for (int other = 1; other < work.lanes; ++other) sum += sums[other * across + threadIdx.x];
  if (is_bias) bias[k] = to_element(sum);
  else w[k * work.taps * group_c + (work.channels_last ? term : channel * work.taps + tap)] = to_element(sum);
}
