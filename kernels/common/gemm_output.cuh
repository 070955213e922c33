// The two ends of a GEMM tile's life: its sums start as the bias and leave, activated, as NHWC or NCHW.
//
// Four warps hold a slab of 64 rows (pixels) in the tensor cores' layout: sum 4 * j + i of lane l in
// warp v belongs to row 16 * v + l / 4 + 8 * (i / 2) and column 8 * j + 2 * (l % 4) + i % 2.
// The host defines NCHW_OUTPUT, PADDED_LINES, and FLOAT_OUTPUT where 16-bit operands give float32 results.
#pragma once
#include "common/element.cuh"
#include "common/indexing.cuh"

#if FLOAT_OUTPUT
using Result = float;
__device__ inline Result to_result(float sum) { return sum; }
#else
using Result = Element;
__device__ inline Result to_result(float sum) { return to_element(activate(sum)); }
#endif

constexpr int STAGING_BYTES = 10240;  // for each four warps

struct Output {
  int rows, k, group_k;
  int vector;          // how many neighbouring results may be stored at once
  int pixels;          // of one image
  int first_row;       // NCHW: where row 0 lies in the first image
  int q;
  Divisor image_rows;  // NCHW: the rows that stand for one image; those past `pixels` are padding
  Divisor line_rows;   // PADDED_LINES: the rows that stand for one line; those past `q` are padding
#if PHASED  // the rows are the pixels of one phase, spread over images of h x w
  int h, w, stride_h, stride_w, top, left;
#if VOLUME
  int d, stride_d, front;
  int plane_pixels;  // more than h x w in a band of rows
  Divisor p;
#endif

  __device__ Output of_phase(int deep, int down, int across) const {
    Output phase = *this;
    phase.top = down, phase.left = across;
#if VOLUME
    phase.front = deep;
#endif
    return phase;
  }
#endif

  // Where filter 0 of a row lies, or -1 if the row is padding.
  __device__ i64 offset(int row) const {
    if (row >= rows) return -1;
#if PHASED && VOLUME
    int in_image = image_rows.peel(row);
    const int column = line_rows.peel(in_image) * stride_w + left, line = p.peel(in_image) * stride_h + top;
    const int plane = in_image * stride_d + front;
    if (plane >= d || line >= h || column >= w) return -1;
    return (i64)row * k * pixels + (i64)(plane * plane_pixels + line * w + column) * (NCHW_OUTPUT ? 1 : k);
#elif PHASED
    int in_image = image_rows.peel(row);
    const int column = line_rows.peel(in_image) * stride_w + left, line = in_image * stride_h + top;
    if (line >= h || column >= w) return -1;
    return (i64)row * k * pixels + (i64)(line * w + column) * (NCHW_OUTPUT ? 1 : k);
#endif
    if (PADDED_LINES) {
      const int across = line_rows.peel(row);
      if (across >= q) return -1;
      row = row * q + across;
    }
    if (!NCHW_OUTPUT) return (i64)row * k;
    int image = row + first_row;
    const int pixel = image_rows.peel(image);
    return pixel < pixels ? (i64)image * k * pixels + pixel : -1;
  }
};

// `biases` are those of the slabs' columns, in shared memory.
template <int SLABS, int SUMS>
__device__ inline void start_sums(float (&sums)[SLABS][SUMS], bool has_bias, const float* biases) {
  if (has_bias) {
#pragma unroll
    for (int j = 0; j < SUMS / 4; ++j) {
      const auto pair = *(const Vector<float, 2>*)(biases + 8 * j + threadIdx.x % 4 * 2);
#pragma unroll
      for (int i = 0; i < 4 * SLABS; ++i) sums[i / 4][4 * j + i % 4] = pair.at[i % 2];
    }
  } else {
#pragma unroll
    for (int i = 0; i < SLABS * SUMS; ++i) sums[i / SUMS][i % SUMS] = 0.0f;
  }
}

// Writes a warp's 16 x COLUMNS sums to shared memory, as lines of PITCH along the output's memory order.
template <int COLUMNS, int PITCH>
__device__ inline void stage_results(Result* staged, const float* sums, int lane) {
#if defined(HAS_STORE_MATRICES) && ELEMENT_BYTES == 2 && !FLOAT_OUTPUT
  const u32 at = shared_address(staged + (NCHW_OUTPUT ? (lane % 8 + lane / 16 * 8) * PITCH + (lane & 8)
                                                      : lane % 16 * PITCH + lane / 16 * 8));
#pragma unroll
  for (int j = 0; j < COLUMNS / 16; ++j) {
    const auto pair = [&](int i) { return pack_pair(activate(sums[8 * j + i]), activate(sums[8 * j + i + 1])); };
    store_matrices<NCHW_OUTPUT>(at + 32 * j * (NCHW_OUTPUT ? PITCH : 1), pair(0), pair(2), pair(4), pair(6));
  }
#else
#pragma unroll
  for (int i = 0; i < COLUMNS / 2; i += 2) {
    const int row = lane / 4 + i % 4 * 4, column = i / 4 * 8 + lane % 4 * 2;
    const Vector<Result, 2> pair = {to_result(sums[i]), to_result(sums[i + 1])};
    if (NCHW_OUTPUT) {
      staged[column * PITCH + row] = pair.at[0];
      staged[(column + 1) * PITCH + row] = pair.at[1];
    } else {
      *(Vector<Result, 2>*)(staged + row * PITCH + column) = pair;
    }
  }
#endif
}

// Copies a piece of every DOWNth line, out of `lines` and at most LINES, a few at a time where it can.
template <typename Piece, int LINES, int DOWN, int PITCH>
__device__ inline void copy_lines(const Result* from, Result* first, int to_pitch, int lines) {
  constexpr int MOST = LINES / DOWN, AT_ONCE = MOST < 4 ? MOST : 4;
  // With plain pointer arithmetic the compiler also breaks the pieces up into narrow stores.
  auto* to = displace((Result(*)[DOWN])first, 0);
  lines = min((lines + DOWN - 1) / DOWN, MOST);
#pragma unroll 1
  for (; lines >= AT_ONCE; lines -= AT_ONCE) {
    Piece pieces[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i, from += DOWN * PITCH) pieces[i] = *(const Piece*)from;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i, to = displace(to, to_pitch)) *(Piece*)to = pieces[i];
    if (MOST == AT_ONCE) return;
  }
#pragma unroll 1
  for (; lines > 0; --lines, from += DOWN * PITCH, to = displace(to, to_pitch)) *(Piece*)to = *(const Piece*)from;
}

// Copies staged results out, V at a time: NCHW by all four warps, NHWC by each for its own 16 rows.
template <int V, int COLUMNS, int PITCH>
__device__ inline void drain(const Result* staged, Result* y, const Output& out, int row, int filters, int thread) {
  using Piece = typename Bits<V * sizeof(Result)>::Type;
  if constexpr (NCHW_OUTPUT) {
    constexpr int ACROSS = 64 / V, DOWN = 128 / ACROSS;
    const int pixel = thread % ACROSS * V, first = thread / ACROSS;
    const i64 offset = out.offset(row + pixel);
    if (offset >= 0)
      copy_lines<Piece, COLUMNS, DOWN, PITCH>(staged + first * PITCH + pixel, y + offset + (i64)first * out.pixels,
                                              out.pixels, filters - first);
  } else {
    constexpr int ACROSS = COLUMNS / V < 32 ? COLUMNS / V : 32, DOWN = 32 / ACROSS;
    const int first = thread % 32 / ACROSS;
#pragma unroll 1
    for (int column = thread % ACROSS * V; column < min(filters, COLUMNS); column += ACROSS * V) {
      const Result* const from = staged + first * PITCH + column;
      if (PADDED_LINES) {
#pragma unroll(16 / DOWN < 4 ? 16 / DOWN : 4)
        for (int line = 0; line < 16; line += DOWN) {
          const i64 offset = out.offset(row + first + line);
          if (offset >= 0) *(Piece*)(y + offset + column) = *(const Piece*)(from + line * PITCH);
        }
      } else {
        copy_lines<Piece, 16, DOWN, PITCH>(from, y + (i64)(row + first) * out.k + column, out.k, out.rows - row - first);
      }
      if (ACROSS * V == COLUMNS) break;
    }
  }
}

// Stores a slab whose corner is (row, filter) and of whose columns `filters` exist.
// `sync` is a barrier over at least the four warps.
template <int SUMS, typename Sync>
__device__ inline void store_slab(const float (&sums)[SUMS], Result* staging, Result* y, const Output& out,
                                  int row, int filter, int filters, Sync sync) {
  constexpr int WIDEST = 16 / sizeof(Result), BLOCK = SUMS * 2;
  constexpr int COLUMNS = BLOCK % (8 * WIDEST) == 0 ? 8 * WIDEST : BLOCK % 32 == 0 ? 32 : 16;
  constexpr int PITCH = NCHW_OUTPUT ? 64 + WIDEST : COLUMNS + 8;  // the padding avoids bank conflicts
  static_assert((NCHW_OUTPUT ? COLUMNS : 64) * PITCH * sizeof(Result) <= STAGING_BYTES);
  const int thread = threadIdx.x % 128, warp = thread / 32;
  Result* const mine = staging + warp * 16 * (NCHW_OUTPUT ? 1 : PITCH);
  const Result* const from = NCHW_OUTPUT ? staging : mine;
  if (!NCHW_OUTPUT) row += warp * 16;

#pragma unroll
  for (int column = 0; column < BLOCK; column += COLUMNS) {
    if (NCHW_OUTPUT) sync(); else __syncwarp();
    stage_results<COLUMNS, PITCH>(mine, sums + column / 2, thread % 32);
    if (NCHW_OUTPUT) sync(); else __syncwarp();
    Result* const to = y + (i64)(filter + column) * (NCHW_OUTPUT ? out.pixels : 1);
    const int left = filters - column;
    if (out.vector >= WIDEST) drain<WIDEST, COLUMNS, PITCH>(from, to, out, row, left, thread);
    else if (out.vector >= WIDEST / 2) drain<WIDEST / 2, COLUMNS, PITCH>(from, to, out, row, left, thread);
    else drain<1, COLUMNS, PITCH>(from, to, out, row, left, thread);
  }
}

// Stores two neighbouring filters of one row straight from registers; `filters` of them exist.
__device__ inline void store_pair(Result* y, const Output& out, i64 offset, int filter, int filters, float a, float b) {
  if (offset < 0 || filters <= 0) return;
  const i64 step = NCHW_OUTPUT ? out.pixels : 1;
  y += offset + filter * step;
  if (!NCHW_OUTPUT && out.vector >= 2) {
    *(Vector<Result, 2>*)y = {to_result(a), to_result(b)};
  } else {
    y[0] = to_result(a);
    if (filters > 1) y[step] = to_result(b);
  }
}
