// Depthwise convolution of signals, channels first. Filters are K x S.
//
// Tiling:  a thread computes OUTPUTS neighbours in one row. Tiles are numbered through all rows, and rows lie back
//          to back, so a block reads one stretch of memory and writes another. Both pass through shared memory:
//          they move in aligned vectors wherever the rows start, and a thread reads its window value by value.
// TURNED:  an input gradient. The kernel reads as if UP - 1 zeros stood between the samples, and reverses the taps.
//          A tile's window starts SKIP places before its first real sample.
// Limits:  a block's stretches must fit in shared memory. No macro depends on the length or the batch.
#include "common/indexing.cuh"
#include "common/packed.cuh"

static_assert(OUTPUTS % UP == 0 && THREADS >= 2 * VECTOR_ELEMENTS);

// Output j meets tap s in the window's slot j x STEP + s x PITCH. The slots leave out the gaps of a wide dilation.
constexpr int EXTENT = (OUTPUTS - 1) * STEP + 1, PITCH = DILATION < EXTENT ? DILATION : EXTENT;
constexpr int SLOTS = EXTENT + (S - 1) * PITCH;
__device__ constexpr int place_of(int slot) { return slot / PITCH * DILATION + slot % PITCH - SKIP; }
constexpr int REACH = place_of(SLOTS - 1) / UP + 1;  // samples, from a window's first to its last

struct Work {
  int inputs, outputs, pad;  // of a row
  int last_tile, window_room;  // the results lie after so many elements of shared memory
  Divisor row_tiles, channels;
};

struct Tile {
  int row, q, left;

  __device__ Tile(int number, const Work& work) : row(number) {
    const int in_row = work.row_tiles.peel(row);
    q = in_row * OUTPUTS, left = in_row * (OUTPUTS / UP * STEP) - work.pad;
  }
};

// The elements of an array from one row and column up to another. In shared memory they keep their places in their
// vectors, from `begin` to `end`.
struct Stretch {
  i64 origin;
  int first_row, length, first_row_at, begin, end;

  __device__ Stretch(int length, int row, int column, int end_row, int end_column) : first_row(row), length(length) {
    column = min(max(column, 0), length);
    const i64 first = (i64)row * length + column;
    begin = first & (VECTOR_ELEMENTS - 1);
    origin = first - begin, first_row_at = begin - column;
    end = place(end_row, min(max(end_column, 0), length));
  }

  __device__ int place(int row, int column) const { return first_row_at + (row - first_row) * length + column; }

  // Shares out the whole vectors among the block's threads, and then the elements before and after those.
  template <typename Whole, typename Single>
  __device__ void cover(Whole whole, Single single) const {
    const int thread = threadIdx.x, from = begin ? VECTOR_ELEMENTS : 0, to = end & -VECTOR_ELEMENTS;
#pragma unroll 1
    for (int at = from + thread * VECTOR_ELEMENTS; at < to; at += THREADS * VECTOR_ELEMENTS) whole(at);
    const int at = thread < VECTOR_ELEMENTS ? thread : to + thread - VECTOR_ELEMENTS;
    if (at < end && (thread < VECTOR_ELEMENTS ? at >= begin && at < from : at >= from)) single(at);
  }

  __device__ void load(Element* staged, const Element* array) const {
    array += origin;
    cover([&](int at) { copy_async<16>(shared_address(staged + at), array + at, true); },
          [&](int at) { staged[at] = array[at]; });
  }

  __device__ void store(Element* array, const Element* staged) const {
    array += origin;
    cover([&](int at) { *(Bits<16>::Type*)(array + at) = *(const Bits<16>::Type*)(staged + at); },
          [&](int at) { array[at] = staged[at]; });
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
direct_depthwise_1d(const Element* x, const Element* w, const Element* bias, Element* y, const Work work AND_RESIDUAL) {
  const int first_tile = blockIdx.x * THREADS, number = first_tile + threadIdx.x;
  const Tile first(first_tile, work), last(min(first_tile + THREADS - 1, work.last_tile), work);
  const Tile tile(min(number, work.last_tile), work);
  const Stretch read(work.inputs, first.row, first.left, last.row, last.left + REACH);
  const Stretch written(work.outputs, first.row, first.q, last.row, last.q + OUTPUTS);
  Element* samples = (Element*)dynamic_shared();
  Element* results = samples + work.window_room;
  int n = tile.row;
  const int k = work.channels.peel(n);

  // Filter, bias and the block's whole input are in flight at once. The residual waits in the results' places.
  wait_for_inputs();
  Element taps[S];
#pragma unroll
  for (int s = 0; s < S; ++s) taps[s] = (w + k * S)[TURNED ? S - 1 - s : s];
  const Packed<1> start = load_or_zero<1>(bias + k, bias != nullptr);
  read.load(samples, x);
  if (RESIDUAL) written.load(results, first_residual);
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();

  const Element* window = samples + read.place(tile.row, tile.left);
  float values[SLOTS], sums[OUTPUTS];
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int column = place_of(slot) / UP;
    values[slot] = load_or_zero<1>(window + column, place_of(slot) % UP == 0 && inside(tile.left + column, work.inputs)).get(0);
  }
#pragma unroll
  for (int j = 0; j < OUTPUTS; ++j) sums[j] = start.get(0);
#pragma unroll
  for (int s = 0; s < S; ++s)
#pragma unroll
    for (int j = 0; j < OUTPUTS; ++j)
      if (place_of(j * STEP + s * PITCH) % UP == 0) sums[j] += values[j * STEP + s * PITCH] * to_float(taps[s]);

  Element* out = results + written.place(tile.row, tile.q);
  const int kept = number <= work.last_tile ? work.outputs - tile.q : 0;
#pragma unroll
  for (int j = 0; j < OUTPUTS; ++j)
    if (RESIDUAL && j < kept) sums[j] += to_float(out[j]);
#pragma unroll
  for (int j = 0; j < OUTPUTS; ++j) {
    const Packed<1> result = finish<1>(sums + j);
    if (j < kept) out[j] = result.only;
  }
  __syncthreads();
  written.store(y, results);
}
