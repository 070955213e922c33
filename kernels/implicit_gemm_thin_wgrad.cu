// The weight gradient of a thin layer, such as a stem, on mma.sync (sm_80 and later).
//
// Rows are one group's filters, columns are their terms without any padding, and the reduction runs over the
// output's pixels. A block takes BM filters over one part of the pixels, and each of its warps 8 x ACROSS terms.
// It writes float32 sums for add_weight_parts.cu.
//
// x is read as it lies, NCHW or NHWC, value by value and straight into the tensor cores' registers; L1 serves what
// the windows share. dy comes through shared memory as in implicit_gemm_mma_wgrad.cu.
// The term after a filter's last reads as ones, which gives the bias's gradient.
//
// Limits: the filter's sides add up to 31 at most, and offsets into x fit 32 bits.
// UNPADDED lifts the first, as patch embeddings need: every window lies in x, so one bit stands for all of it.
// The host defines BM, ACROSS, THREADS, DY_PIECE, STAGES and BLOCKS_PER_SM, and VOLUME for three dimensions.

#include "common/pixel_steps.cuh"
#include "common/weight_depth.cuh"

#ifndef UNPADDED
#define UNPADDED 0
#endif

struct Work {
  int h, w, k, pitch_k, group_k, pixels, part_pixels;
  int terms, has_bias, columns, channels_last;
  int image_step, channel_step, line_step, pixel_step;  // in x
  int stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  Divisor groups, filter_tiles, column_tiles, group_c, r, s, q, p, plane;
#if VOLUME
  Depth depth;
  int plane_step;
  Divisor rows;

  __device__ Divisor filter_rows() const { return rows; }
#else
  __device__ Divisor filter_rows() const { return r; }
#endif
};

constexpr int DOWN = BM / 16, BN = THREADS / 32 * ACROSS * 8, PRODUCTS = STEP / DEPTH;
constexpr int PAIR = 4 / ELEMENT_BYTES;  // pixels in a register
constexpr u32 NEVER = 1u << 31;
using Dy = Staged<BM, DY_PIECE>;
using Raw = Bits<ELEMENT_BYTES>::Type;

// Bit r of `inside` is set if the window's row r lies in the image, bit R + s if its column s does, and
// bit R + S + t if its plane t does.
struct alignas(8) Window {
  u32 offset, inside;

  __device__ static Window of(int pixel, bool exists, const Work& work) {
    const int left = work.q.peel(pixel) * work.stride_w, top = work.p.peel(pixel) * work.stride_h;
    u32 bits = UNPADDED;
    for (int r = 0; r < work.r.value && !UNPADDED; ++r)
      bits |= u32(::inside(top - work.pad_h + r * work.dilation_h, work.h)) << r;
    for (int s = 0; s < work.s.value && !UNPADDED; ++s)
      bits |= u32(::inside(left - work.pad_w + s * work.dilation_w, work.w)) << (work.r.value + s);
    u32 offset = 0;
#if VOLUME
    const Depth& depth = work.depth;
    const int front = depth.peel_front(pixel);
    for (int t = 0; t < depth.taps && !UNPADDED; ++t)
      bits |= u32(::inside(front - depth.pad + t * depth.dilation, depth.inputs)) << (work.r.value + work.s.value + t);
    offset = (u32)front * work.plane_step;
#endif
    offset += (u32)pixel * work.image_step + (u32)top * work.line_step + (u32)left * work.pixel_step;
    return {offset, exists ? bits : 0};
  }
};

// Terms are numbered in x's order, so that a warp's load touches few cache lines.
// `r` counts the rows in all of a filter's planes.
struct Term {
  int channel, r, s;

  __device__ Term(int index, const Work& work) {
    if (work.channels_last) channel = work.group_c.peel(index), s = work.s.peel(index), r = index;
    else s = work.s.peel(index), r = work.filter_rows().peel(index), channel = index;
  }
};

// What a thread needs to read one term of any window.
struct Reader {
  const Raw* corner;
  u32 needs, otherwise;

  __device__ void aim(const Element* x, int group, int index, const Work& work) {
    Term term(min(index, work.terms - 1), work);
    u32 needs_plane = 0;
#if VOLUME
    const int t = work.depth.peel_tap(term.r);
    x += (i64)(t * work.depth.dilation - work.depth.pad) * work.plane_step;
    if (!UNPADDED) needs_plane = 1u << (work.r.value + work.s.value + t);
#endif
    corner = (const Raw*)x + (i64)(group * work.group_c.value + term.channel) * work.channel_step +
             (i64)(term.r * work.dilation_h - work.pad_h) * work.line_step +
             (i64)(term.s * work.dilation_w - work.pad_w) * work.pixel_step;
    needs = index < work.terms ? UNPADDED ? 1 : 1u << term.r | 1u << (work.r.value + term.s) | needs_plane : NEVER;
    otherwise = index == work.terms ? Raw(ONES) : 0;
  }

  __device__ u32 read(Window window) const { return needs & ~window.inside ? otherwise : *displace(corner, window.offset); }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
implicit_gemm_thin_wgrad(const Element* x, const Element* dy, float* parts, const Work work) {
  __shared__ alignas(16) Window windows[2][STEP];
  int part = blockIdx.x;
  const int lane = threadIdx.x % 32, first_column = work.column_tiles.peel(part) * BN + threadIdx.x / 32 * ACROSS * 8;
  const int first_filter = work.filter_tiles.peel(part) * BM, group = work.groups.peel(part);
  const int first_pixel = part * work.part_pixels, end_pixel = min(first_pixel + work.part_pixels, work.pixels);
  const int steps = ceil_div(end_pixel - first_pixel, STEP);

  Element* const stages = (Element*)dynamic_shared();
  const auto copy_step = [&](int step, int stage) {
    if (step < steps)
      Dy::copy(stages + stage * Dy::ELEMENTS, dy, work.k, group * work.pitch_k + first_filter, work.pitch_k - first_filter,
               first_pixel + step * STEP, end_pixel, work.plane);
    commit_copies();
  };
  const auto place_windows = [&](int step) {
    for (int i = threadIdx.x, pixel = first_pixel + step * STEP + i; i < STEP; i += THREADS, pixel += THREADS)
      windows[step % 2][i] = Window::of(pixel, pixel < end_pixel, work);
  };
  Reader readers[ACROSS];
#pragma unroll
  for (int j = 0; j < ACROSS; ++j) readers[j].aim(x, group, first_column + 8 * j + lane / 4, work);
  place_windows(0);
  wait_for_inputs();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) copy_step(step, step);

  float sums[DOWN][ACROSS][4] = {};
#pragma unroll 1
  for (int step = 0, stage = 0; step < steps; ++step, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this step has arrived, and everyone is done with the one before it
    // The whole step's loads leave together, so that the warp waits for main memory only once.
    u32 values[ACROSS][2 * PRODUCTS][PAIR];
#pragma unroll
    for (int i = 0; i < 2 * PRODUCTS; ++i) {
      const auto mine = *(const Vector<Window, PAIR>*)(windows[step % 2] + i * DEPTH / 2 + lane % 4 * PAIR);
#pragma unroll
      for (int e = 0; e < ACROSS * PAIR; ++e) values[e / PAIR][i][e % PAIR] = readers[e / PAIR].read(mine.at[e % PAIR]);
    }
    copy_step(step + STAGES - 1, stage == 0 ? STAGES - 1 : stage - 1);
    place_windows(step + 1);

    Fragment b[ACROSS][PRODUCTS / 2];
#pragma unroll
    for (int e = 0; e < ACROSS * PRODUCTS / 2; ++e) {
      Fragment& each = b[e / 2][e % 2];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const u32* const pair = values[e / 2][e % 2 * 4 + i];
        each.whole[i] = PAIR == 1 ? pair[0] : __byte_perm(pair[0], pair[PAIR - 1], 0x5410);
      }
      round_operands(each.whole), each.split();
    }
#pragma unroll
    for (int i = 0; i < DOWN; ++i) {
      float partial[ACROSS][4] = {};  // FP32: tensor cores truncate as they add, so each step sums on its own
#pragma unroll
      for (int k = 0; k < PRODUCTS; ++k) {
        Fragment a;
        Dy::load_fragment<true>(a.whole, stages + stage * Dy::ELEMENTS + Dy::at(k * DEPTH, 16 * i)), a.split();
#pragma unroll
        for (int j = 0; j < ACROSS; ++j) multiply(PRECISION == FP32 ? partial[j] : sums[i][j], a, b[j][k / 2], k % 2);
      }
#pragma unroll
      for (int e = 0; e < 4 * ACROSS && PRECISION == FP32; ++e) sums[i][e / 4][e % 4] += partial[e / 4][e % 4];
    }
  }

  parts += ((i64)part * work.groups.value + group) * work.group_k * work.columns;
#pragma unroll
  for (int e = 0; e < 2 * ACROSS; ++e) {
    const int index = first_column + e / 2 * 8 + lane % 4 * 2 + e % 2;
    if (index >= work.terms + work.has_bias) continue;
    const Term term(index, work);
    const int column = index < work.terms ? (term.r * work.s.value + term.s) * work.group_c.value + term.channel : index;
#pragma unroll
    for (int i = 0; i < 2 * DOWN; ++i) {
      const int filter = first_filter + 8 * i + lane / 4;
      if (filter < work.group_k) parts[filter * work.columns + column] = sums[i / 2][e / 2][i % 2 * 2 + e % 2];
    }
  }
}
