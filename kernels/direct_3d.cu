// Any legal 3-D problem in all three directions, on CUDA cores and with no workspace. Simple, and slow.
//
// Layouts: either, for volumes and for filters, chosen at run time like every size. The arrays come in their
//          forward roles: `x` is written by the input gradient, `w` and `bias` by the weight gradient.
// Tiling:  for the output and the input gradient, a thread takes CHANNELS channels of one group at one voxel,
//          and a block THREADS consecutive voxels. For the weight gradient a block takes one value.
// Limits:  none. NaN reaches only the results whose sum holds it.
#include "common/compensated_sum.cuh"
#include "common/element.cuh"
#include "common/volume.cuh"

constexpr int RUN_TERMS = 32;  // that are added plainly, before they join a CompensatedSum

struct Voxel {
  i64 outer;
  int z, y, x;
};

// A dense array of five dimensions, in either layout.
struct Array {
  int depth, height, width;
  i64 voxel_stride, channel_stride, outer_stride;

  __device__ Array(bool channels_last, int channels, int depth, int height, int width)
      : depth(depth), height(height), width(width) {
    voxel_stride = channels_last ? channels : 1;
    channel_stride = channels_last ? 1 : voxels();
    outer_stride = channels * voxels();
  }

  __device__ i64 voxels() const { return (i64)depth * height * width; }

  // Voxels are counted through the outer dimension.
  __device__ Voxel voxel(i64 number) const {
    const i64 row = number / width, plane = row / height;
    return {plane / depth, int(plane % depth), int(row % height), int(number % width)};
  }

  __device__ i64 at(Voxel v, int channel) const {
    return v.outer * outer_stride + channel * channel_stride + (((i64)v.z * height + v.y) * width + v.x) * voxel_stride;
  }
};

struct Arrays {
  Array input, filter, output;

  __device__ Arrays(const Volume& v, bool channels_last, bool weights_channels_last)
      : input(channels_last, v.c, v.depth.inputs, v.height.inputs, v.width.inputs),
        filter(weights_channels_last, v.group_c, v.depth.taps, v.height.taps, v.width.taps),
        output(channels_last, v.k, v.depth.outputs, v.height.outputs, v.width.outputs) {}
};

// The input that a tap joins to the output `at`, or the other way round. Negative if there is none.
template <bool FORWARD>
__device__ inline int joined(const Axis& axis, int at, int tap) {
  if (FORWARD) {
    const int input = at * axis.stride - axis.pad + tap * axis.dilation;
    return input < axis.inputs ? input : -1;
  }
  const int start = at + axis.pad - tap * axis.dilation, output = start / axis.stride;
  return output * axis.stride == start && output < axis.outputs ? output : -1;
}

// The output from the input if FORWARD, and else the input's gradient from the output's.
template <bool FORWARD>
__device__ inline void gather(const Element* source, const Element* w, const Element* bias, Element* result,
                              const Element* residual, const Volume& v, const Arrays& arrays) {
  const Array from = FORWARD ? arrays.input : arrays.output, to = FORWARD ? arrays.output : arrays.input;
  const Array filter = arrays.filter;
  const int summed = FORWARD ? v.group_c : v.group_k, kept = FORWARD ? v.group_k : v.group_c;  // of a group
  const i64 summed_stride = FORWARD ? filter.channel_stride : filter.outer_stride;
  const i64 kept_stride = FORWARD ? filter.outer_stride : filter.channel_stride;
  const int group_tiles = (kept - 1) / CHANNELS + 1, channel_tiles = v.k / v.group_k * group_tiles;
  const i64 voxels = v.n * to.voxels(), tiles = (voxels + THREADS - 1) / THREADS * channel_tiles;
  wait_for_inputs();

  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const i64 number = tile / channel_tiles * THREADS + threadIdx.x;
    if (number >= voxels) continue;
    const Voxel own = to.voxel(number);
    const int channel_tile = tile % channel_tiles, group = channel_tile / group_tiles;
    const int skipped = channel_tile % group_tiles * CHANNELS, count = min(CHANNELS, kept - skipped);

    CompensatedSum totals[CHANNELS];
    for (int t = 0; t < v.depth.taps; ++t) {
      const int z = joined<FORWARD>(v.depth, own.z, t);
      for (int r = 0; r < v.height.taps && z >= 0; ++r) {
        const int y = joined<FORWARD>(v.height, own.y, r);
        for (int s = 0; s < v.width.taps && y >= 0; ++s) {
          const int x = joined<FORWARD>(v.width, own.x, s);
          if (x < 0) continue;
          i64 value_at = from.at({own.outer, z, y, x}, group * summed);
          i64 weight_at = filter.at({group * v.group_k, t, r, s}, 0) + skipped * kept_stride;
          for (int left = summed; left > 0; left -= RUN_TERMS) {
            float parts[CHANNELS] = {};
            for (int term = min(left, RUN_TERMS); term > 0; --term) {
              const float value = to_float(source[value_at]);
#pragma unroll
              for (int i = 0; i < CHANNELS; ++i)
                if (i < count) parts[i] = fmaf(value, to_float(w[weight_at + i * kept_stride]), parts[i]);
              value_at += from.channel_stride;
              weight_at += summed_stride;
            }
#pragma unroll
            for (int i = 0; i < CHANNELS; ++i) totals[i].add(parts[i]);
          }
        }
      }
    }

#pragma unroll
    for (int i = 0; i < CHANNELS; ++i) {
      if (i >= count) break;
      const int channel = group * kept + skipped + i;
      if (RESIDUAL) totals[i].total += to_float(residual[to.at(own, channel)]);
      result[to.at(own, channel)] = to_element(activate(totals[i].total + load_bias(bias, channel)));
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
direct_3d(const Element* x, const Element* w, const Element* bias, Element* y, Volume v, int channels_last,
          int weights_channels_last AND_RESIDUAL) {
  gather<true>(x, w, bias, y, first_residual, v, Arrays(v, channels_last, weights_channels_last));
}

extern "C" __global__ void __launch_bounds__(THREADS)
direct_3d_dgrad(Element* x, const Element* w, const Element* bias, const Element* dy, Volume v, int channels_last,
                int weights_channels_last AND_RESIDUAL) {
  gather<false>(dy, w, bias, x, first_residual, v, Arrays(v, channels_last, weights_channels_last));
}

extern "C" __global__ void __launch_bounds__(THREADS)
direct_3d_wgrad(const Element* x, Element* w, Element* bias, const Element* dy, Volume v, int channels_last,
                int weights_channels_last) {
  __shared__ float sums[THREADS];
  const Arrays arrays(v, channels_last, weights_channels_last);
  const i64 weights = v.k * arrays.filter.outer_stride, voxels = v.n * arrays.output.voxels();
  wait_for_inputs();

  // The bias's gradient follows the weights'.
  for (i64 result = blockIdx.x; result < weights + (bias ? v.k : 0); result += gridDim.x) {
    const bool is_bias = result >= weights;
    const Voxel tap = arrays.filter.voxel(result / v.group_c);
    const int c = result % v.group_c, k = is_bias ? result - weights : tap.outer;
    CompensatedSum sum;
    for (i64 number = threadIdx.x; number < voxels; number += THREADS) {
      const Voxel out = arrays.output.voxel(number);
      const Voxel in = {out.outer, joined<true>(v.depth, out.z, tap.z), joined<true>(v.height, out.y, tap.y),
                        joined<true>(v.width, out.x, tap.x)};
      if (!is_bias && (in.z | in.y | in.x) < 0) continue;
      const float factor = is_bias ? 1.0f : to_float(x[arrays.input.at(in, k / v.group_k * v.group_c + c)]);
      sum.add(factor, to_float(dy[arrays.output.at(out, k)]));
    }

    // A tree of fixed shape gives the same bits on every run.
    sums[threadIdx.x] = sum.total;
    for (int half = THREADS / 2; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0) *(is_bias ? bias + k : w + arrays.filter.at(tap, c)) = to_element(sums[0]);
    __syncthreads();
  }
}
