// Direct convolution under filters with a long side, on the CUDA cores and with no workspace.
//
// Layouts: any, through strides. The host calls the filter's long axis "along" and the other "across".
// Phases:  with a stride or a dilation along, every `output_phases`-th output and every `tap_phases`-th tap
//          form a plain stride-1 filter over inputs that lie `sample_step` apart. A line is one such set of
//          outputs.
// Tiling:  a block takes pieces of several lines under one filter, and a thread OUTPUTS neighbours in one.
//          The sum goes in stages: up to `stage_taps` taps of one channel, filter row and tap phase wait in
//          shared memory with the inputs under them. A thread slides its window over those in registers.
// Limits:  none on the number of taps. NaN reaches only the outputs whose window holds it.
//
// The host defines OUTPUTS, THREADS and LONG_SUMS.
#include "common/element.cuh"
#include "common/indexing.cuh"
#include "common/long_sums.cuh"

// With an odd number of quads to a thread, neighbouring threads' windows lie in different banks.
static_assert(OUTPUTS % 8 == 4);

using Quad = Vector<float, 4>;
constexpr int WINDOW = OUTPUTS + 4;  // a ring of registers, which one turn of as many taps brings full circle
constexpr int BATCH = 8;             // loads in flight together
constexpr int PART_STAGES = 1024;

// One spatial axis; the steps are in elements.
struct Axis {
  int inputs, outputs, taps, stride, dilation, pad;
  int x_step, w_step, y_step;
};

struct Work {
  int lines, block_lines, stage_taps, pitch;
  int c, group_c, x_channel_step, w_channel_step, y_channel_step;
  int tap_phases, sample_step;
  Divisor segments;  // threads to a piece of a line
  Divisor pieces, k, group_k, output_phases, outputs_across;
};

// Adds WINDOW taps, or if PARTIAL only the first `count`: a zero weight would let a NaN through.
template <bool PARTIAL>
__device__ inline void turn(float (&sums)[OUTPUTS], Quad (&window)[WINDOW / 4], const Quad* inputs, const Quad* taps,
                            int count) {
  Quad weights;
#pragma unroll
  for (int tap = 0; tap < WINDOW; ++tap) {
    if (PARTIAL && tap >= count) return;
    if (tap % 4 == 0) {
      weights = taps[tap / 4];
      window[(tap + OUTPUTS) % WINDOW / 4] = inputs[(tap + OUTPUTS) / 4];
    }
#pragma unroll
    for (int i = 0; i < OUTPUTS; ++i)
      sums[i] = fmaf(window[(tap + i) % WINDOW / 4].at[(tap + i) % 4], weights.at[tap % 4], sums[i]);
  }
}

// Each stage sums on its own, so that the error hardly grows with the filter.
__device__ inline void add_stage(float (&totals)[OUTPUTS], const Quad* inputs, const Quad* taps, int count) {
  float sums[OUTPUTS] = {};
  Quad window[WINDOW / 4];
#pragma unroll
  for (int i = 0; i < OUTPUTS / 4; ++i) window[i] = inputs[i];
#pragma unroll 1
  for (; count >= WINDOW; count -= WINDOW, inputs += WINDOW / 4, taps += WINDOW / 4)
    turn<false>(sums, window, inputs, taps, WINDOW);
  turn<true>(sums, window, inputs, taps, count);
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i) totals[i] += sums[i];
}

// Every `every`-th of `count` samples from `first` on. Sample i lies at `start + i * step`, if that is in the row.
__device__ inline void stage_samples(float* staged, const Element* row, int length, int start, int step,
                                     int element_step, int first, int every, int count) {
#pragma unroll 1
  for (; first < count; first += BATCH * every) {
    Element values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int sample = first + i * every, at = start + sample * step;
      values[i] = (sample < count) & inside(at, length) ? row[(i64)at * element_step] : Element(0);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i * every < count) staged[first + i * every] = to_float(values[i]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
direct_long(const Element* x, const Element* w, const Element* bias, Element* y, const Axis along, const Axis across,
            const Work work AND_RESIDUAL) {
  int index = blockIdx.x, own_line = threadIdx.x;
  const int segments = work.segments.value, segment = work.segments.peel(own_line);
  const int first_output = work.pieces.peel(index) * segments * OUTPUTS, k = work.k.peel(index);
  int n = index * work.block_lines + own_line;
  const bool is_active = own_line < work.block_lines && n < work.lines;
  const int phase = work.output_phases.peel(n), p = work.outputs_across.peel(n);
  const int left = phase * along.stride - along.pad + first_output * work.sample_step;

  x += (i64)n * work.c * along.inputs * across.inputs + (i64)work.group_k.divide(k) * work.group_c * work.x_channel_step;
  w += (i64)k * work.group_c * along.taps * across.taps;
  float* const staged_taps = (float*)dynamic_shared();
  float* const staged_line = staged_taps + work.stage_taps + own_line * work.pitch;
  wait_for_inputs();

  float sums[1][OUTPUTS] = {};
  Totals<1, OUTPUTS> totals;
  int stages = 0;
  for (int channel = 0; channel < work.group_c; ++channel, x += work.x_channel_step, w += work.w_channel_step)
    for (int r = 0; r < across.taps; ++r) {
      const int top = p * across.stride - across.pad + r * across.dilation;
      for (int tap_phase = 0; tap_phase < min(work.tap_phases, along.taps); ++tap_phase)
        for (int tap = tap_phase; tap < along.taps; tap += work.stage_taps * work.tap_phases) {
          const int count = min(work.stage_taps, ceil_div(along.taps - tap, work.tap_phases));
          __syncthreads();
          stage_samples(staged_taps, w + (i64)r * across.w_step, along.taps, tap, work.tap_phases, along.w_step,
                        threadIdx.x, THREADS, count);
          if (is_active)
            stage_samples(staged_line, x + (i64)top * across.x_step, inside(top, across.inputs) ? along.inputs : 0,
                          left + tap * along.dilation, work.sample_step, along.x_step, segment, segments,
                          segments * OUTPUTS + count - 1);
          __syncthreads();
          if (is_active) add_stage(sums[0], (const Quad*)(staged_line + segment * OUTPUTS), (const Quad*)staged_taps, count);
          if (LONG_SUMS && ++stages % PART_STAGES == 0) totals.take(sums);
        }
    }

  if (!is_active) return;
  totals.add_to(sums);
  const float offset = load_bias(bias, k);
  const Residual residual = {y, first_residual};
  y += (i64)n * work.k.value * along.outputs * across.outputs + (i64)k * work.y_channel_step + (i64)p * across.y_step;
  const auto q = [&](int i) { return (first_output + segment * OUTPUTS + i) * work.output_phases.value + phase; };
  const auto place = [&](int i) { return y + (i64)q(i) * along.y_step; };
  residual.add_to(sums[0], place, [&](int i) { return q(i) < along.outputs; });
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i)
    if (q(i) < along.outputs) *place(i) = to_element(activate(sums[0][i] + offset));
}
