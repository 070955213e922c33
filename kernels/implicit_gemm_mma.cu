// Implicit-GEMM convolution for sm_80 and later, on mma.sync and cp.async.
//
// Rows are output pixels and columns are one group's filters. The reduction runs over 16-byte vectors of
// (tap, channel), eight to a step, so a step may span taps and thin layers waste nothing. One block computes
// one BM x BN tile; each team of four warps takes all of its rows and BN / TEAMS of its columns.
// Where tiles are few, the grid's y cuts the reduction into parts. Each part then writes a float32 output of
// its own, and add_parts.cu finishes.
//
// x is NHWC and w is KRSC, each group's channels filling a multiple of 16 bytes; y is NHWC or NCHW.
// FP32: w holds the K filters' TF32 high parts and then their low parts; x is split in registers.
// PHASED: a strided input gradient, whose phases are neighbouring blocks; see common/phases.cuh. x is then the
// output's gradient, and w the turned filters with all their taps.
// VOLUME: images and filters have a depth, outside their height.
//
// The host defines BM, BN, TEAMS, STAGES and BLOCKS_PER_SM, and PHASED and VOLUME where they hold.

#include "common/gemm_residual.cuh"
#include "common/long_sums.cuh"
#include "common/mma.cuh"
#include "common/phases.cuh"
#include "common/split_tf32.cuh"

struct Work {
  int h, w, c, group_c, stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w;
  int vectors;       // in one filter
  int part_vectors;  // a multiple of eight
  int part_results;  // between the outputs of two parts
  int groups_first;  // neighbouring tiles differ in their group, not their rows
  Divisor filter_tiles, middle_tiles, tap_vectors, s, q, p;
#if VOLUME
  int d, stride_d, pad_d, dilation_d;
  Divisor r, o;
#endif
};

constexpr int THREADS = TEAMS * 128, ROW_BYTES = 128;
constexpr int ROWS_AT_ONCE = THREADS / 8;  // a thread copies one vector of each of its rows
constexpr int SLABS = BM / 64, COLUMNS = BN / TEAMS, PARTS = PRECISION == FP32 ? 2 : 1;
constexpr int X_BYTES = BM * ROW_BYTES, W_BYTES = BN * ROW_BYTES, STAGE_BYTES = X_BYTES + PARTS * W_BYTES;
static_assert(BM % 64 == 0 && COLUMNS % 16 == 0 && BN % ROWS_AT_ONCE == 0 && BN <= THREADS);
static_assert(STAGES * STAGE_BYTES >= TEAMS * STAGING_BYTES, "the results are staged where the operands were");

__device__ inline u32 swizzled(int row, int vector) { return row * ROW_BYTES + (vector ^ row % 8) * 16; }

__device__ inline void multiply_stage(float (&sums)[SLABS][COLUMNS / 2], u32 stage) {
  const int lane = threadIdx.x % 32;
  const int x_row = threadIdx.x % 128 / 32 * 16 + lane % 16;
  const int w_row = threadIdx.x / 128 * COLUMNS + lane % 8 + lane / 16 * 8;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    u32 a[SLABS][4], finite[SLABS][4], low[SLABS][4];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      load_matrices(a[slab], stage + slab * 64 * ROW_BYTES + swizzled(x_row, 2 * k + lane / 16));
      round_operands(a[slab]);
#pragma unroll
      for (int i = 0; i < 4; ++i) split_input(a[slab][i], finite[slab][i], low[slab][i]);
    }
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 16) {
      const u32 at = stage + X_BYTES + column * ROW_BYTES + swizzled(w_row, 2 * k + lane / 8 % 2);
      u32 b[4], b_low[4];
      load_matrices(b, at);
      round_operands(b);
      if (PRECISION == FP32) load_matrices(b_low, at + W_BYTES);
#pragma unroll
      for (int i = 0; i < 2 * SLABS; ++i) {
        const int slab = i / 2, half = i % 2;
        float* const d = sums[slab] + column / 2 + 4 * half;
        if (PRECISION == FP32) mma(d, low[slab], b + 2 * half), mma(d, finite[slab], b_low + 2 * half);
        mma(d, a[slab], b + 2 * half);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
implicit_gemm_mma(const Element* x, const Element* w, const Element* bias, Result* y,
#if PHASED
                  Work work, Output out, const Phases phases AND_RESIDUAL) {
  int index = blockIdx.x;
  out.left = phases.across.stride.peel(index), out.top = phases.down.stride.peel(index);
  const Taps rows = phases.down.taps_of(out.top), columns = phases.across.taps_of(out.left);
  work.pad_h -= rows.offset, work.pad_w -= columns.offset;
  work.vectors = phases.down.taps * phases.across.taps * work.tap_vectors.value;
  work.part_vectors = rows.count * columns.count * work.tap_vectors.value;
  if (columns.count < work.s.value) work.s = phases.fewer_columns;
#if VOLUME
  out.front = phases.peel_front(index);
  const Taps planes = phases.deep.taps_of(out.front);
  work.pad_d -= planes.offset, work.vectors *= phases.deep.taps, work.part_vectors *= planes.count;
  if (rows.count < work.r.value) work.r = phases.fewer_rows;
#endif
  const auto in_filter = [&](int vector) {
    const int in_tap = work.tap_vectors.peel(vector), s = columns.first + work.s.peel(vector) * phases.across.jump.value;
#if VOLUME
    const int r = work.r.peel(vector), row = phases.rows_before(planes, vector) + rows.first + r * phases.down.jump.value;
#else
    const int row = rows.first + vector * phases.down.jump.value;
#endif
    return (row * phases.across.taps + s) * work.tap_vectors.value + in_tap;
  };
#else
                  const Work work, const Output out AND_RESIDUAL) {
  int index = blockIdx.x;
  const auto in_filter = [](int vector) { return vector; };
#endif
  const int column = work.filter_tiles.peel(index) * BN, middle = work.middle_tiles.peel(index);
  const int first_row = (work.groups_first ? index : middle) * BM, group = work.groups_first ? middle : index;
  const int filter = group * out.group_k + column, filters = out.group_k - column;

  // The windows of the rows that this thread copies. Rows past the end repeat the last one.
  const int my_row = threadIdx.x / 8, my_vector = threadIdx.x % 8;
#if VOLUME
  u32 window[BM / ROWS_AT_ONCE];  // its corner's pixel: a pointer would take the register that `front` needs
  int front[BM / ROWS_AT_ONCE];
#else
  const Element* window[BM / ROWS_AT_ONCE];
#endif
  int top[BM / ROWS_AT_ONCE], left[BM / ROWS_AT_ONCE];
#pragma unroll
  for (int i = 0; i < BM / ROWS_AT_ONCE; ++i) {
    int n = min(first_row + my_row + i * ROWS_AT_ONCE, out.rows - 1);
    left[i] = work.q.peel(n) * work.stride_w - work.pad_w;
    top[i] = work.p.peel(n) * work.stride_h - work.pad_h;
#if VOLUME
    front[i] = work.o.peel(n) * work.stride_d - work.pad_d;
    window[i] = (((u32)n * work.d + front[i]) * work.h + top[i]) * work.w + left[i];
#else
    window[i] = x + (((i64)n * work.h + top[i]) * work.w + left[i]) * work.c + group * work.group_c;
#endif
  }
  const i64 filter_elements = (i64)work.vectors * VECTOR_ELEMENTS;
  w += (filter + my_row) * filter_elements;

  const int first_vector = blockIdx.y * work.part_vectors;
  const int end_vector = min(first_vector + work.part_vectors, work.vectors);
  const u32 stages = shared_address(dynamic_shared());
  const auto copy_step = [&](int step, int stage) {
    const int vector = first_vector + step * 8 + my_vector;
    const bool exists = vector < end_vector;
    int r = vector;
    const int channel = work.tap_vectors.peel(r) * VECTOR_ELEMENTS;
    const int across = work.s.peel(r) * work.dilation_w;
#if VOLUME
    const int down = work.r.peel(r) * work.dilation_h, deep = r * work.dilation_d;
    const u32 tap = ((u32)deep * work.h + down) * work.w + across;
    const auto source = [&](int i) { return x + (group * work.group_c + channel) + (i64)(int)(window[i] + tap) * work.c; };
    const auto in_depth = [&](int i) { return inside(front[i] + deep, work.d); };
#else
    const int down = r * work.dilation_h;
    const i64 tap = ((i64)down * work.w + across) * work.c + channel;
    const auto source = [&](int i) { return window[i] + tap; };
    const auto in_depth = [](int) { return true; };
#endif
    const u32 to = stages + stage * STAGE_BYTES + swizzled(my_row, my_vector);
#pragma unroll
    for (int i = 0; i < BM / ROWS_AT_ONCE; ++i)
      copy_async<16>(to + i * ROWS_AT_ONCE * ROW_BYTES, source(i),
                     exists && in_depth(i) && inside(top[i] + down, work.h) && inside(left[i] + across, work.w));
#pragma unroll
    for (int i = 0; i < PARTS * BN; i += ROWS_AT_ONCE)
      copy_async<16>(to + X_BYTES + i * ROW_BYTES,
                     w + (i % BN + i / BN * out.k) * filter_elements + in_filter(vector) * VECTOR_ELEMENTS,
                     exists && my_row + i % BN < filters);
  };

  const int steps = ceil_div(end_vector - first_vector, 8), team = threadIdx.x / 128;
  wait_for_inputs();
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) {
    if (step < steps) copy_step(step, step);
    commit_copies();
  }
  float sums[SLABS][COLUMNS / 2];
  float* const biases = (float*)(dynamic_shared() + STAGES * STAGE_BYTES);
  if (bias) {
    if (threadIdx.x < BN) biases[threadIdx.x] = (int)threadIdx.x < filters ? to_float(bias[filter + threadIdx.x]) : 0.0f;
    __syncthreads();
  }
  start_sums(sums, bias != nullptr, biases + team * COLUMNS, first_residual, out, first_row, filter + team * COLUMNS,
             filters - team * COLUMNS);

  constexpr int PART_STEPS = PART_TERMS * ELEMENT_BYTES / ROW_BYTES;
  Totals<SLABS, COLUMNS / 2> totals;
#pragma unroll 1
  for (int step = 0, stage = 0; step < steps; ++step, stage = stage == STAGES - 1 ? 0 : stage + 1) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();  // this step has arrived, and everyone is done with the stage before it
    if (step + STAGES - 1 < steps) copy_step(step + STAGES - 1, stage == 0 ? STAGES - 1 : stage - 1);
    commit_copies();
    if (PRECISION == FP32) {  // tensor cores truncate as they add, so each step sums on its own
      float partial[SLABS][COLUMNS / 2] = {};
      multiply_stage(partial, stages + stage * STAGE_BYTES);
#pragma unroll
      for (int i = 0; i < SLABS * COLUMNS / 2; ++i) sums[i % SLABS][i / SLABS] += partial[i % SLABS][i / SLABS];
    } else {
      multiply_stage(sums, stages + stage * STAGE_BYTES);
    }
    if (LONG_SUMS && (step + 1) % PART_STEPS == 0) totals.take(sums);
  }
  totals.add_to(sums);

  y += blockIdx.y * work.part_results;
  __syncthreads();
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab)
    store_slab(sums[slab], (Result*)(dynamic_shared() + team * STAGING_BYTES), y, out, first_row + slab * 64,
               filter + team * COLUMNS, filters - team * COLUMNS, [] { __syncthreads(); });
}
