// Thin layers on tensor cores (mma.sync, sm_80 and later): few channels, few filters or narrow groups.
// One launch reads NCHW or NHWC input and KCRS or KRSC weights as they lie.
//
// A block keeps its filters (part of one group, or several whole groups) in shared memory and walks
// over tiles of images x rows x width outputs. For each tile it
//   1. stores the input under the tile, the halo, channels last; its loads into registers were
//      started during the tile before;
//   2. multiplies filters (the product's rows) by windows (its columns). A window is a list of 8-byte
//      chunks of the halo, four to a step, so taps share a step and channels are padded to 8 bytes at most;
//   3. gathers the results in shared memory, in the output's layout, and writes them in wide runs.
//      A residual comes the same way back, before step 2, and waits in the place of its result.
//
// With SHIFTS > 1, the 16 rows of a product are 16 / SHIFTS filters at SHIFTS neighbouring outputs,
// which share one wider window. That, and a chunk that holds several pixels, multiplies inputs by zeros:
// a NaN or an infinity can then reach up to six neighbouring outputs, within its group and sample.
//
// BUNDLED: what `shape` calls a group is a bundle of the layer's narrow groups, and one product wide. Its filters
// are staged with zeros for each other's channels, so a NaN or an infinity reaches the whole bundle.
//
// In a VOLUME a tile's `images` are neighbouring planes of one image, which share their halo. `shape` is that of
// a plane, but its `r` counts the rows of all the filter's planes.
//
// Compiled in: NHWC, SHIFTS, LONG_SUM, a warp's M_TILES x N_TILES products, and how the halo is read: a thread moves
// UNIT_ELEMENTS channels of a pixel at a time, LOAD_ELEMENTS to a load. ONLY_CHANNELS is their number
// where a pixel is one unit, or else 0; RAGGED says that the last of several may hold padding.
// Limits: offsets within a tile's images fit 31 bits unless HUGE_SAMPLE, and a tile's units and stores 15 bits.
// A block has MOST_FILTERS threads or more, and groups that share one have whole products of filters.
#include "common/element.cuh"
#include "common/indexing.cuh"
#include "common/split_tf32.cuh"
#include "common/thin_tiles.cuh"

constexpr int STEP_ELEMENTS = 32 / ELEMENT_BYTES, CHUNK_ELEMENTS = STEP_ELEMENTS / 4;
constexpr int TILE_FILTERS = 16 / SHIFTS, WARP_FILTERS = M_TILES * TILE_FILTERS, WARP_WINDOWS = N_TILES * 8;
constexpr int MOST_FILTERS = 128;
constexpr int UNIT_LOADS = UNIT_ELEMENTS / LOAD_ELEMENTS, LOAD_BYTES = LOAD_ELEMENTS * ELEMENT_BYTES;
constexpr int LOAD_WORDS = (LOAD_BYTES + 3) / 4, UNIT_BYTES = UNIT_ELEMENTS * ELEMENT_BYTES;
constexpr int UNIT_WORDS = UNIT_LOADS * LOAD_WORDS, HELD_UNITS = UNIT_WORDS > 4 ? 4 : 8;
// With 48 sums or more to a thread, no registers are left to hold the next halo during the products.
constexpr bool LATE_FETCH = M_TILES * N_TILES * (PRECISION == FP32 ? 2 : 1) >= 12;
static_assert(NHWC || LOAD_ELEMENTS == 1, "NCHW channels are not neighbours");

#if HUGE_SAMPLE
using Offset = u64;
template <typename T>
__device__ inline T* displace(T* base, u64 count) { return base + count; }
#else
using Offset = u32;
#endif

struct Held { u32 at[HELD_UNITS][UNIT_WORDS]; };

using Sums = float[M_TILES][N_TILES][4];

template <typename T>
__device__ inline T& shared(int offset_bytes) { return *reinterpret_cast<T*>(dynamic_shared() + offset_bytes); }

// A thread holds rows i and i + 8 of a product. They are dealt so that it holds neighbours in the output.
constexpr bool PAIRED_ROWS = NHWC || SHIFTS > 1;
__device__ constexpr int rank_of(int row) { return PAIRED_ROWS ? row % 8 * 2 + row / 8 : row; }
__device__ constexpr int filter_of(int row) { return NHWC ? rank_of(row) % TILE_FILTERS : rank_of(row) / SHIFTS; }
__device__ constexpr int shift_of(int row) { return NHWC ? rank_of(row) / TILE_FILTERS : rank_of(row) % SHIFTS; }

__device__ inline u32 as_operand(u32 bits) {
  return PRECISION == TF32 ? __float_as_uint(round_tf32(__uint_as_float(bits))) : bits;
}

__device__ inline u32 load_element(const Element* from) {
  if constexpr (ELEMENT_BYTES == 2) return *from;
  else return __float_as_uint(*from);
}

// Where in the halo each window starts, and where each chunk lies from there.
__device__ inline void write_tables(const Shape& shape, const Tile& tile, const Halo& halo, const Window& window,
                                    const Places& at) {
#pragma unroll 1
  for (int index = threadIdx.x; index < tile.turns.value * WARP_WINDOWS; index += blockDim.x) {
    int image = index * SHIFTS < tile.pixels ? index : 0;
    const int column = tile.row_windows.peel(image) * SHIFTS * halo.stride_w;
    const int row = tile.rows.peel(image) * halo.stride_h;
#if VOLUME
    image *= halo.stride_d;
#endif
    shared<u32>(at.windows + index * 4) =
        ((image * halo.rows.value + row) * halo.columns.value + column) * halo.pixel_bytes;
  }
#pragma unroll 1
  for (int chunk = threadIdx.x; chunk < window.steps * 4; chunk += blockDim.x) {
    int row = chunk * CHUNK_ELEMENTS;
    const int channel = window.channels.peel(row), column = window.columns.peel(row);
#if VOLUME
    int plane = row;
    const int in_plane = window.rows.peel(plane);
    const int down = plane * halo.dilation_d * halo.rows.value + in_plane * halo.dilation_h;
#else
    const int down = row * halo.dilation_h;
#endif
    const int pixel = down * halo.columns.value + column * halo.dilation_w;
    shared<u32>(at.chunks + chunk * 4) = row < shape.r ? pixel * halo.pixel_bytes + channel * ELEMENT_BYTES : at.zeros;
  }
  if (threadIdx.x == 0) shared<u64>(at.zeros) = 0;
}

// A thread takes one slot of all 16 rows of a product, COUNT times, so a warp reads along a filter.
template <int COUNT>
__device__ inline void stage_slots(int first, const Element* w, const Shape& shape, const Blocks& blocks,
                                   const Share& share, const Halo& halo, const Window& window, const Places& at) {
  constexpr int WORD_ELEMENTS = 4 / ELEMENT_BYTES;
  const int terms = window.terms_of(shape);
  u32 values[COUNT][16] = {};
  int to[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    int product = first + i * blockDim.x;
    const int slot = window.slots.peel(product);
    int row = slot, group = (u32)product / M_TILES;
    const int channel = window.channels.peel(row), column = window.columns.peel(row);
    const int filter = blocks.slices.peel(group) * WARP_FILTERS + (u32)product % M_TILES * TILE_FILTERS;
    const int filters = row < shape.r && channel < shape.group_c ? share.group_filters - filter : 0;
    int member = channel;
    const int from = (group * shape.group_k + filter) * terms + window.peel_own(member) * window.weight_channel_stride;
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const int tap = column - shift_of(j) * halo.stride_w;
      const Element* weight = displace(w, (u32)(from + (row * shape.s + tap) * window.weight_tap_stride));
      weight = displace(weight, (u32)(filter_of(j) * terms));
      if (filter_of(j) < (inside(tap, shape.s) ? filters : 0) && window.owns(member, filter_of(j)))
        values[i][j] = load_element(weight);
    }
    // The two words of a chunk belong to the two halves of its step.
    const u32 word = (u32)slot / WORD_ELEMENTS;
    to[i] = at.filters + product * 16 * at.filter_pitch + word / 8 * 32 + word % 2 * 16 + word % 8 / 2 * 4 +
            (u32)slot % WORD_ELEMENTS * ELEMENT_BYTES;
  }
#pragma unroll
  for (int i = 0; i < COUNT * 16; ++i) {
    const int place = to[i / 16] + i % 16 * at.filter_pitch;
    if constexpr (ELEMENT_BYTES == 2) shared<u16>(place) = values[i / 16][i % 16];
    else shared<u32>(place) = as_operand(values[i / 16][i % 16]);
  }
}

__device__ inline void stage_filters(const Element* w, const Element* bias, const Shape& shape, const Blocks& blocks,
                                     const Share& share, const Halo& halo, const Window& window, const Places& at) {
  const bool has_bias = bias && (int)threadIdx.x < share.groups * share.group_filters;
  const Element own_bias = has_bias ? bias[share.first_filter + threadIdx.x] : Element(0);
  const int count = share.groups * blocks.slices.value * M_TILES * window.slots.value;
  w += (i64)share.first_filter * window.terms_of(shape);
  int first = threadIdx.x;
#pragma unroll 1
  for (; (first | 31) + (int)blockDim.x < count; first += 2 * blockDim.x)
    stage_slots<2>(first, w, shape, blocks, share, halo, window, at);
#pragma unroll 1
  for (; first < count; first += blockDim.x) stage_slots<1>(first, w, shape, blocks, share, halo, window, at);
  if (threadIdx.x < MOST_FILTERS) shared<float>(at.bias + threadIdx.x * 4) = to_float(own_bias);
}

// Returns a unit's first channel and leaves its pixel in `unit`. Neighbouring threads read neighbours.
__device__ inline int split_unit(int& unit, const Halo& halo) {
  if (ONLY_CHANNELS) return 0;
  if (NHWC) return halo.inner.peel(unit) * UNIT_ELEMENTS;
  const int pixel = halo.inner.peel(unit), channel = unit * UNIT_ELEMENTS;
  unit = pixel;
  return channel;
}

// Starts the loads of a tile's units from `first` on. Nothing here waits for one.
__device__ inline Held fetch(int first, int index, const Element* x, const Shape& shape, const Share& share,
                             const Tile& tile, const Halo& halo) {
  Held held = {};
  if (index >= tile.count) return held;
  const Corner corner = corner_of(index, tile);
#if VOLUME
  const Offset plane = (Offset)halo.d * shape.h * shape.w, sample = plane * shape.c;
  const int front = corner.plane * halo.stride_d * halo.skip_d - halo.pad_d;
#else
  const Offset plane = (Offset)shape.h * shape.w, sample = plane * shape.c;
#endif
  const int top = corner.row * shape.stride_h - shape.pad_h, left = corner.column * shape.stride_w - shape.pad_w;
  [[maybe_unused]] const int images = shape.n - corner.image, all_channels = share.groups * shape.group_c;
  x += (i64)corner.image * sample + share.first_channel * (NHWC ? 1 : plane);
#pragma unroll
  for (int i = 0; i < HELD_UNITS; ++i) {
    if (i % 2 == 0 && first + i * (int)blockDim.x >= halo.units) break;
    const int unit = first + i * blockDim.x + threadIdx.x;
    int image = unit;
    const int channel = split_unit(image, halo);
    const u32 column = left + halo.columns.peel(image) * halo.skip_w, row = top + halo.rows.peel(image) * halo.skip_h;
#if VOLUME
    const u32 deep = front + image * halo.skip_d;
    const bool real = (unit < halo.units) & inside(deep, halo.d) & inside(row, shape.h) & inside(column, shape.w);
    const Offset pixel = ((Offset)deep * shape.h + row) * shape.w + column;
    image = 0;
#else
    const bool real = (unit < halo.units) & (image < images) & inside(row, shape.h) & inside(column, shape.w);
    const Offset pixel = (Offset)row * shape.w + column;
#endif
    const int channels = !real ? 0 : ONLY_CHANNELS ? ONLY_CHANNELS : all_channels - channel;
    const Element* from = displace(x, image * sample + (NHWC ? pixel * shape.c + channel : channel * plane + pixel));
#pragma unroll
    for (int j = 0; j < UNIT_LOADS; ++j) {
      const Element* part = NHWC || j == 0 ? from + j * LOAD_ELEMENTS : displace(from, j * plane);
      Vector<u32, LOAD_WORDS> words = {};
      if ((RAGGED ? j * LOAD_ELEMENTS : 0) < channels && (!ONLY_CHANNELS || j * LOAD_ELEMENTS < ONLY_CHANNELS)) {
        if constexpr (LOAD_ELEMENTS == 1) words.at[0] = load_element(part);
        else words = *reinterpret_cast<const Vector<u32, LOAD_WORDS>*>(part);
      }
#pragma unroll
      for (int k = 0; k < LOAD_WORDS; ++k) held.at[i][j * LOAD_WORDS + k] = words.at[k];
    }
  }
  return held;
}

__device__ inline void deposit(const Held& held, int first, const Halo& halo) {
#pragma unroll
  for (int i = 0; i < HELD_UNITS; ++i) {
    if (i % 2 == 0 && first + i * (int)blockDim.x >= halo.units) break;
    int pixel = first + i * blockDim.x + threadIdx.x;
    const bool real = pixel < halo.units;
    const int channel = split_unit(pixel, halo), to = pixel * halo.pixel_bytes + channel * ELEMENT_BYTES;
    if constexpr (UNIT_BYTES == 2) {
      if (real) shared<u16>(to) = held.at[i][0];
    } else {
      Vector<u32, (UNIT_BYTES + 3) / 4> words;
#pragma unroll
      for (int j = 0; j < UNIT_BYTES / 4; ++j) {
        if constexpr (LOAD_BYTES == 2) words.at[j] = __byte_perm(held.at[i][2 * j], held.at[i][2 * j + 1], 0x5410);
        else words.at[j] = as_operand(held.at[i][j]);
      }
      if (real) shared<decltype(words)>(to) = words;
    }
  }
}

// STEPS steps of the reduction. Tensor cores also truncate as they add, so strict float32 keeps the two small
// products apart in `corrections`, and in a LONG_SUM starts its main product afresh each time.
template <int STEPS>
__device__ inline void multiply(Sums& sums, Sums& corrections, u32 filters, int chunks, const int (&windows)[N_TILES],
                                const Places& at) {
  Sums fresh = {};
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const int chunk = shared<int>(chunks + step * 16);
    Vector<u32, 2> b[N_TILES];
#pragma unroll
    for (int n = 0; n < N_TILES; ++n) b[n] = shared<Vector<u32, 2>>(min(windows[n] + chunk, at.zeros));
#pragma unroll
    for (int m = 0; m < M_TILES; ++m) {
      u32 a[4];
      load_matrices(a, filters + m * 16 * at.filter_pitch + step * 32);
#pragma unroll
      for (int n = 0; n < N_TILES; ++n) {
        if constexpr (PRECISION == FP16) mma_fp16(sums[m][n], a, b[n].at);
        if constexpr (PRECISION == BF16) mma_bf16(sums[m][n], a, b[n].at);
        if constexpr (PRECISION == TF32) mma_tf32(sums[m][n], a, b[n].at);
        if constexpr (PRECISION == FP32) {
          const u32 a_low[4] = {remainder_of(a[0]), remainder_of(a[1]), remainder_of(a[2]), remainder_of(a[3])};
          const u32 b_low[2] = {remainder_of(b[n].at[0]), remainder_of(b[n].at[1])};
          mma_tf32(corrections[m][n], a_low, b[n].at);
          mma_tf32(LONG_SUM ? fresh[m][n] : sums[m][n], a, b[n].at);
          mma_tf32(corrections[m][n], a, b_low);
#pragma unroll
          for (int i = 0; i < 4 * (LONG_SUM && step == STEPS - 1); ++i) sums[m][n][i] += fresh[m][n][i];
        }
      }
    }
  }
}

__device__ inline float corrected(float sum, float correction) {
  // Beside an infinite sum the correction is NaN.
  return PRECISION == FP32 && fabsf(sum) <= 3.402823466e38f ? sum + correction : sum;
}

__device__ inline void stage_pair(int to, float low, float high) {
  if (RESIDUAL) {
    const auto pair = shared<Vector<Element, 2>>(to);
    low += to_float(pair.at[0]), high += to_float(pair.at[1]);
  }
  low = activate(low), high = activate(high);
#if ELEMENT_BYTES == 2
  shared<u32>(to) = pack_pair(low, high);
#else
  shared<Vector<float, 2>>(to) = {{low, high}};
#endif
}

// One warp multiplies a slice of the filters by a turn of the windows, into the tile's results.
__device__ inline void compute(int slice, int turn, const Shape& shape, const Blocks& blocks,
                               const Window& window, const Places& at) {
  const int lane = threadIdx.x % 32, quad = lane / 4, member = lane % 4;
  int group = slice;
  blocks.slices.peel(group);

  const int group_bytes = group * shape.group_c * ELEMENT_BYTES;
  int windows[N_TILES];
  Sums sums, corrections = {};
#pragma unroll
  for (int n = 0; n < N_TILES; ++n)
    windows[n] = shared<int>(at.windows + (turn * WARP_WINDOWS + quad) * 4 + n * 32) + group_bytes;
  const int filter = slice * WARP_FILTERS + filter_of(quad);
  constexpr int HALF_FILTERS = filter_of(8);  // from a thread's first row to its second
#pragma unroll
  for (int i = 0; i < M_TILES * 2; ++i) {
    const float bias = shared<float>(at.bias + filter * 4 + (i / 2 * TILE_FILTERS + i % 2 * HALF_FILTERS) * 4);
#pragma unroll
    for (int n = 0; n < N_TILES; ++n) sums[i / 2][n][i % 2 * 2] = sums[i / 2][n][i % 2 * 2 + 1] = bias;
  }

  u32 rows = shared_address(dynamic_shared()) + at.filters + lane / 16 * 16 +
             (slice * M_TILES * 16 + lane % 16) * at.filter_pitch;
  int chunks = at.chunks + member * 4, steps = window.steps - 1;
  constexpr int AT_ONCE = M_TILES * N_TILES <= 2 ? 4 : PRECISION == FP32 && M_TILES > 1 ? 1 : 2;
  // Apart from the loop, the first step reads the bias where it lies.
  multiply<1>(sums, corrections, rows, chunks, windows, at);
  rows += 32, chunks += 16;
#pragma unroll 1
  for (; steps >= AT_ONCE; steps -= AT_ONCE, rows += AT_ONCE * 32, chunks += AT_ONCE * 16)
    multiply<AT_ONCE>(sums, corrections, rows, chunks, windows, at);
#pragma unroll 1
  for (; steps > 0; --steps, rows += 32, chunks += 16) multiply<1>(sums, corrections, rows, chunks, windows, at);

  const int filter_bytes = NHWC ? ELEMENT_BYTES : at.result_pitch, pixel_bytes = NHWC ? at.result_pitch : ELEMENT_BYTES;
  const int pixel = (turn * WARP_WINDOWS + member * 2) * SHIFTS + shift_of(quad);
  const int to = at.results + filter * filter_bytes + pixel * pixel_bytes;
#pragma unroll
  for (int i = 0; i < M_TILES * 2; ++i) {
    const int m = i / 2, pair = i % 2, low = PAIRED_ROWS ? pair : 2 * pair, high = low + (PAIRED_ROWS ? 2 : 1);
    const int row = to + (m * TILE_FILTERS + low / 2 * HALF_FILTERS) * filter_bytes;
#pragma unroll
    for (int n = 0; n < N_TILES; ++n)
      stage_pair(row + (n * 8 + low % 2) * SHIFTS * pixel_bytes, corrected(sums[m][n][low], corrections[m][n][low]),
                 corrected(sums[m][n][high], corrections[m][n][high]));
  }
}

__device__ inline void compute_tile(const Shape& shape, const Blocks& blocks, const Share& share, const Tile& tile,
                                    const Window& window, const Places& at) {
  const int tasks = share.groups * blocks.slices.value * tile.turns.value;
  if (RESIDUAL) commit_copies(), wait_for_copies<0>();
  __syncthreads();
#pragma unroll 1
  for (int task = threadIdx.x / 32; task < tasks; task += blockDim.x / 32) {
    int slice = task;
    const int turn = tile.turns.peel(slice);
    compute(slice, turn, shape, blocks, window, at);
  }
  __syncthreads();
}

template <int COUNT>
__device__ inline void fetch_run(int to, const Element* from) {
  if constexpr (COUNT * ELEMENT_BYTES == 2) shared<Element>(to) = *from;
  else copy_async<COUNT * ELEMENT_BYTES>(shared_address(dynamic_shared()) + to, from, true);
}

// The host picks COUNT so that a vector is aligned, and lies wholly inside the output or outside it.
// In NCHW a thread finds its pixel once for several filters.
// INWARD: `y` is the residual. A thread fills the places that it has just emptied, so it needs no barrier.
template <int COUNT, bool INWARD, typename Stored>
__device__ inline void move_results(Stored* y, const Corner& corner, const Shape& shape, const Share& share,
                                    const Tile& tile, const Places& at) {
  if constexpr (COUNT > 1)
    if (tile.store_elements < COUNT) return move_results<COUNT / 2, INWARD>(y, corner, shape, share, tile, at);
  using Run = Vector<u32, COUNT * ELEMENT_BYTES / 4 + (COUNT * ELEMENT_BYTES < 4)>;
  constexpr int RUNS = NHWC ? 1 : COUNT * ELEMENT_BYTES >= 8 || SHIFTS == 4 ? 4 : 8, AT_ONCE = NHWC ? 2 : 1;
#if VOLUME
  const Offset slice = (Offset)shape.p * shape.q, plane = slice * tile.o, sample = plane * shape.k;
  const Offset corner_pixel = corner.plane * slice + (Offset)corner.row * shape.q + corner.column;
  const Offset image_pitch = NHWC ? slice * shape.k : slice;
  const int images_left = tile.o - corner.plane;
#else
  const Offset plane = (Offset)shape.p * shape.q, sample = plane * shape.k, image_pitch = sample;
  const Offset corner_pixel = (Offset)corner.row * shape.q + corner.column;
  const int images_left = shape.n - corner.image;
#endif
  const int filters = share.groups * share.group_filters, images = min(tile.images, images_left);
  const int rows = shape.p - corner.row, columns = shape.q - corner.column;
  const int last = NHWC ? tile.pixels - 1 : (filters - 1) / RUNS, count = tile.vectors.value * (last + 1);
  y += (i64)corner.image * sample +
       (NHWC ? corner_pixel * shape.k + share.first_filter : share.first_filter * plane + corner_pixel);
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += AT_ONCE * blockDim.x) {
    Run runs[AT_ONCE][RUNS];
    Offset to[AT_ONCE];
    int real_runs[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      int outer = first + i * blockDim.x;
      const int inner = tile.vectors.peel(outer) * COUNT, filter = NHWC ? inner : outer * RUNS;
      int image = NHWC ? outer : inner;
      const int column = tile.width.peel(image), row = tile.rows.peel(image);
      const Offset pixel = (Offset)row * shape.q + column;
      real_runs[i] = (image < images) & (row < rows) & (column < columns) ? filters - filter : 0;
      to[i] = image * image_pitch + (NHWC ? pixel * shape.k + filter : filter * plane + pixel);
#pragma unroll
      for (int j = 0; j < RUNS; ++j) {
        const int from = at.results + (min(outer, last) * RUNS + j) * at.result_pitch + inner * ELEMENT_BYTES;
        if constexpr (INWARD) runs[i][j].at[0] = from;
        else if constexpr (COUNT * ELEMENT_BYTES == 2) runs[i][j].at[0] = shared<u16>(from);
        else runs[i][j] = shared<Run>(from);
      }
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE * RUNS; ++i) {
      Stored* run = displace(y, to[i / RUNS] + i % RUNS * plane);
      if (i % RUNS >= real_runs[i / RUNS]) continue;
      if constexpr (INWARD) fetch_run<COUNT>(runs[i / RUNS][i % RUNS].at[0], run);
      else if constexpr (COUNT * ELEMENT_BYTES == 2) *run = runs[i / RUNS][i % RUNS].at[0];
      else *reinterpret_cast<Run*>(run) = runs[i / RUNS][i % RUNS];
    }
  }
}

extern "C" __global__ void __launch_bounds__(256, 2)
implicit_gemm_thin(const Element* x, const Element* w, const Element* bias, Element* y, Shape shape, Blocks blocks,
                   Tile tile, Halo halo, Window window, Places at AND_RESIDUAL) {
  int index = blockIdx.x;
  const int group_filter = blocks.per_group.peel(index) * blocks.group_filters;
  const int group = blocks.per_tile.peel(index) * blocks.groups;
  const Share share = {min(blocks.groups, blocks.all_groups - group),
                       min(blocks.group_filters, shape.group_k - group_filter),
                       group * shape.group_k + group_filter, group * shape.group_c};
  write_tables(shape, tile, halo, window, at);

  // The first halo, the bias and the filters are all in flight together.
  wait_for_inputs();
  Held held = fetch(0, index, x, shape, share, tile, halo);
  stage_filters(w, bias, shape, blocks, share, halo, window, at);

  // A round is as much of a halo as the block's registers hold. The last round of a tile completes it.
  for (int first = 0;;) {
    if (RESIDUAL && first == 0)
      move_results<VECTOR_ELEMENTS, true>(first_residual, corner_of(index, tile), shape, share, tile, at);
    deposit(held, first, halo);
    first += HELD_UNITS * blockDim.x;
    const bool complete = first >= halo.units;
    if (complete) first = 0, index += blocks.walkers;
    if (LATE_FETCH && complete) compute_tile(shape, blocks, share, tile, window, at);
    held = fetch(first, index, x, shape, share, tile, halo);
    if (!complete) continue;
    if (!LATE_FETCH) compute_tile(shape, blocks, share, tile, window, at);
    move_results<VECTOR_ELEMENTS, false>(y, corner_of(index - blocks.walkers, tile), shape, share, tile, at);
    if (index >= tile.count) return;
  }
}
