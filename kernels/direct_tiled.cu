// Direct convolution on the CUDA cores for groups of few channels, in either layout.
//
// A block takes `rows` x `segments` x TILE_W outputs of one image under FILTERS filters of one group,
// `pass_rows` rows at a time.
// It first copies the input patch, with all the group's channels, and those filters to shared memory
// as float32. A thread then keeps TILE_W x FILTERS sums and, for each channel and filter row, reads
// its window once; weights are the same across the block, so their reads are broadcasts.
// Stores are STORE_WIDTH elements along the row (NCHW) or along the filters (NHWC).
#include "common/indexing.cuh"
#include "common/packed.cuh"

static_assert(TILE_W % 4 == 0, "windows start on 16 bytes");
static_assert((NHWC ? FILTERS : TILE_W) % STORE_WIDTH == 0);

using Quad = Vector<float, 4>;
constexpr int WINDOW_QUADS = ceil_div((TILE_W - 1) * STRIDE_W + (S - 1) * DILATION_W + 1, 4);
constexpr int TAP_QUADS = ceil_div(S * FILTERS, 4);  // of one filter row, filters innermost

struct Blocks { Divisor chunks, groups, across, down; };  // innermost first; then the image

// The patch is channels x `padded_rows` x `pitch`. A pitch of an odd number of quads, with `weave`
// rows taking turns among neighbouring threads, spreads their windows over all banks.
struct Patch { int rows, padded_rows, pitch; Divisor columns, channels, weave, segments; };

struct Strides { int channel, row, column; };  // in elements

// Each turn, a thread has BATCH rows of one column in flight. Neighbouring threads follow memory.
__device__ inline void stage_patch(float* staged, const Element* image, const Shape& shape, const Patch& patch,
                                   const Strides& strides, int top, int left) {
  const int first = max(top, 0), present = max(min(top + patch.rows, shape.h) - first, 0);
  const int items = patch.padded_rows / BATCH * shape.group_c * patch.columns.value;
  for (int item = threadIdx.x; item < items; item += blockDim.x) {
    int row = item;
    int channel = NHWC ? patch.channels.peel(row) : 0;
    const int column = patch.columns.peel(row);
    if (!NHWC) channel = patch.channels.peel(row);
    row *= BATCH;
    const int valid_rows = inside(left + column, shape.w) ? present : 0;
    const Element* from = image + (i64)channel * strides.channel + (i64)(top + row) * strides.row +
                          (i64)(left + column) * strides.column;
    Packed<1> values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i, from += strides.row)
      values[i] = load_or_zero<1>(from, inside(top + row + i - first, valid_rows));
    float* to = staged + (channel * patch.padded_rows + row) * patch.pitch + column;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) to[i * patch.pitch] = values[i].get(0);
  }
}

// Filters past the group's last become zeros.
__device__ inline void stage_filters(float* staged, const Element* filters, const Shape& shape,
                                     const Divisor& channels, const Strides& strides, int count) {
  for (int item = threadIdx.x; item < shape.group_c * shape.r * FILTERS; item += blockDim.x) {
    int r = item / FILTERS;
    const int f = item % FILTERS, channel = channels.peel(r);
    const Element* from = filters + f * shape.group_c * shape.r * S + channel * strides.channel + r * strides.row;
    Packed<1> taps[S];
#pragma unroll
    for (int s = 0; s < S; ++s) taps[s] = load_or_zero<1>(from + s * strides.column, f < count);
#pragma unroll
    for (int s = 0; s < S; ++s) staged[(channel * shape.r + r) * TAP_QUADS * 4 + s * FILTERS + f] = taps[s].get(0);
  }
}

// Reads in the runs that `convolve` stores.
__device__ inline void start_with_residuals(float (&sums)[FILTERS][TILE_W], const Element* residual, const Shape& shape,
                                            int n, int k, int p, int q, int count) {
  const i64 plane = (i64)shape.p * shape.q, pixel = (i64)p * shape.q + q;
  constexpr int LINES = NHWC ? TILE_W : FILTERS, LENGTH = NHWC ? FILTERS : TILE_W;
  residual += NHWC ? (n * plane + pixel) * shape.k + k : ((i64)n * shape.k + k) * plane + pixel;
#pragma unroll
  for (int line = 0; line < LINES; ++line, residual += NHWC ? shape.k : plane)
#pragma unroll
    for (int at = 0; at < LENGTH; at += STORE_WIDTH) {
      const int f = NHWC ? at : line, j = NHWC ? line : at;
      const auto run = load_or_zero<STORE_WIDTH>(residual + at, (q + j < shape.q) & (f < count));
#pragma unroll
      for (int i = 0; i < STORE_WIDTH; ++i) sums[f + NHWC * i][j + !NHWC * i] += run.get(i);
    }
}

// One thread's outputs, from (n, k, p, q) on. `corner` is where their windows start in the patch.
__device__ inline void convolve(const float* corner, const Quad* taps, const Packed<1> (&biases)[FILTERS], Element* y,
                                const Element* residual, const Shape& shape, const Patch& patch, int n, int k, int p,
                                int q, int count) {
  float sums[FILTERS][TILE_W];
#pragma unroll
  for (int e = 0; e < FILTERS * TILE_W; ++e) sums[e / TILE_W][e % TILE_W] = biases[e / TILE_W].get(0);
  // Here the loads can land in the registers of the sums; after the loop they would spill.
  if constexpr (RESIDUAL) start_with_residuals(sums, residual, shape, n, k, p, q, count);
  // Loops that may run zero times would each cost a copy of the sums.
  int channel = 0;
#pragma unroll 1
  do {
    const float* from = corner + channel * patch.padded_rows * patch.pitch;
    int r = 0;
#pragma unroll 1
    do {
      Quad window[WINDOW_QUADS], weights;
#pragma unroll
      for (int i = 0; i < WINDOW_QUADS; ++i) window[i] = ((const Quad*)from)[i];
#pragma unroll
      for (int e = 0; e < S * FILTERS; ++e) {
        if (e % 4 == 0) weights = taps[e / 4];
#pragma unroll
        for (int j = 0; j < TILE_W; ++j) {
          const int at = j * STRIDE_W + e / FILTERS * DILATION_W;
          sums[e % FILTERS][j] += window[at / 4].at[at % 4] * weights.at[e % 4];
        }
      }
      from += shape.dilation_h * patch.pitch;
      taps += TAP_QUADS;
    } while (++r < shape.r);
  } while (++channel < shape.group_c);

  const i64 plane = (i64)shape.p * shape.q, pixel = (i64)p * shape.q + q;
#if NHWC
  Element* to = y + (n * plane + pixel) * shape.k + k;
#pragma unroll
  for (int j = 0; j < TILE_W; ++j, to += shape.k)
#pragma unroll
    for (int f = 0; f < FILTERS; f += STORE_WIDTH) {
      float run[STORE_WIDTH];
#pragma unroll
      for (int i = 0; i < STORE_WIDTH; ++i) run[i] = sums[f + i][j];
      if ((q + j < shape.q) & (f < count)) *(Packed<STORE_WIDTH>*)(to + f) = finish<STORE_WIDTH>(run);
    }
#else
  Element* to = y + ((i64)n * shape.k + k) * plane + pixel;
#pragma unroll
  for (int f = 0; f < FILTERS; ++f, to += plane)
#pragma unroll
    for (int j = 0; j < TILE_W; j += STORE_WIDTH)
      if ((q + j < shape.q) & (f < count)) *(Packed<STORE_WIDTH>*)(to + j) = finish<STORE_WIDTH>(&sums[f][j]);
#endif
}

// Small tiles still fit their registers with a third block, which hides the staging of long patches.
constexpr int BLOCKS_PER_SM = MANY_PASSES && TILE_W * FILTERS <= 32 && WINDOW_QUADS <= 4 ? 3 : 2;

extern "C" __global__ void __launch_bounds__(MOST_THREADS, BLOCKS_PER_SM) direct_tiled(
    const Element* x, const Element* w, const Element* bias, Element* y, Shape shape, Blocks blocks, Patch patch,
    Strides x_strides, Strides w_strides, int rows, int pass_rows AND_RESIDUAL) {
  int n = blockIdx.x;
  const int skipped = blocks.chunks.peel(n) * FILTERS, group = blocks.groups.peel(n);
  const int block_q = blocks.across.peel(n) * patch.segments.value * TILE_W, block_p = blocks.down.peel(n) * rows;
  const int k = group * shape.group_k + skipped, count = shape.group_k - skipped;
  const Element* image = x + (i64)n * shape.c * shape.h * shape.w + (i64)group * shape.group_c * x_strides.channel;

  int row = threadIdx.x;
  const int strand = patch.weave.peel(row), column = patch.segments.peel(row) * TILE_W;
  row = row * patch.weave.value + strand;
  const int q = block_q + column, last_row = min(rows, shape.p - block_p);

  float* staged_filters = (float*)dynamic_shared();
  float* staged_patch = staged_filters + shape.group_c * shape.r * TAP_QUADS * 4;
  wait_for_inputs();
  Packed<1> biases[FILTERS];
#pragma unroll
  for (int f = 0; f < FILTERS; ++f) biases[f] = load_or_zero<1>(bias + k + f, (bias != nullptr) & (f < count));
  stage_filters(staged_filters, w + (i64)k * shape.group_c * shape.r * S, shape, patch.channels, w_strides, count);
  stage_patch(staged_patch, image, shape, patch, x_strides, block_p * shape.stride_h - shape.pad_h,
              block_q * STRIDE_W - shape.pad_w);
  __syncthreads();
  if (row >= pass_rows || q >= shape.q) return;
#pragma unroll 1
  for (; row < last_row; row += pass_rows) {
    convolve(staged_patch + row * shape.stride_h * patch.pitch + column * STRIDE_W, (const Quad*)staged_filters, biases,
             y, first_residual, shape, patch, n, k, block_p + row, q, count);
    if (!MANY_PASSES) break;  // the loop costs twenty registers
  }
}
