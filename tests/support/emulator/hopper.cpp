// Follows runtime.cpp: Hopper's barriers, copy engine and warpgroup products.
//
// A load lands at once and a product runs only when it is waited for. So a stage that is filled too early, or
// handed back too early, shows as a wrong result.

namespace {

struct Barrier {
  int bytes;
  short count;
  unsigned char pending, phase;
};

// As machine.py encodes it.
struct Map {
  const char* base;
  int64_t dims[5], strides[5];
  short element_bytes, rounds, swizzle, box[3], lower[3], upper[3], steps[3], sides;  // no sides in tiled mode
};

Barrier* barrier_at(const void* caller, unsigned address) { return (Barrier*)shared_pointer(caller, address, 8, true); }

void settle(Barrier* barrier) {
  ++signals;
  if (!barrier->pending && !barrier->bytes) barrier->pending = barrier->count, barrier->phase ^= 1;
}

unsigned swizzled(unsigned address, int swizzle) { return swizzle ? address ^ (address >> 3 & (swizzle - 16)) : address; }

void load_row(const void* caller, const Map& map, unsigned to, const int* at) {
  for (int i = 0; i < map.box[0]; ++i) {
    const char* from = map.base;
    bool exists = true;
    for (int axis = 0; axis < 5; ++axis) {
      const int64_t index = at[axis] + (axis ? 0 : i);
      exists &= index >= 0 && index < map.dims[axis];
      from += index * map.strides[axis];
    }
    unsigned bits = 0;
    if (exists) check_access(caller, from, map.element_bytes, false), memcpy(&bits, from, map.element_bytes);
    if (map.rounds && std::isfinite(__builtin_bit_cast(float, bits))) bits = (bits + 0x1000) & ~0x1FFFu;
    const unsigned address = swizzled(to + i * map.element_bytes, map.swizzle);
    memcpy(shared_pointer(caller, address, map.element_bytes, true), &bits, map.element_bytes);
  }
}

// The terms of one row of A, or of one column of B.
void read_operand(float* values, emulator::Operands operands, uint64_t descriptor, bool turned, int index) {
  const int size = operands == emulator::TF32_OPERANDS ? 4 : 2, swizzle = 256 >> (descriptor >> 62), across = swizzle / size;
  const unsigned start = (descriptor & 0x3FFF) << 4, next = (descriptor >> 16 & 0x3FFF) << 4, group = (descriptor >> 32 & 0x3FFF) << 4;
  const unsigned turned_place = index % across * size + index / across * next;
  for (unsigned k = 0, terms = 32 / size; k < terms; ++k) {
    const unsigned row = turned ? k : index, place = turned ? turned_place : k * size;
    const char* term = shared_pointer(nullptr, swizzled(start + row / 8 * group + row % 8 * swizzle + place, swizzle), size, false);
    values[k] = operand_value(operands, size == 4 ? *(const unsigned*)term : *(const unsigned short*)term);
  }
}

void run_product(StartedProduct& started) {
  const emulator::Product& product = started.product;
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, depth = product.operands == emulator::TF32_OPERANDS ? 8 : 16;
  for (int half = 0; half < 2 && product.a; ++half)
    read_operand(started.rows[half], product.operands, product.a, product.a_turned, row + 8 * half);
  for (int i = 0; i < product.columns / 4; ++i) {
    float column[16];
    read_operand(column, product.operands, product.b, product.b_turned, i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2);
    for (int half = 0; half < 2; ++half) {
      float& result = product.sums[i / 2 * 4 + 2 * half + i % 2];
      double sum = product.adds ? result : 0.0;
      for (int k = 0; k < depth; ++k) sum += double(started.rows[half][k]) * column[k];
      result = truncated(sum);
    }
  }
}

}  // namespace

namespace emulator {

void barrier_init(unsigned address, int count) { *barrier_at(CALLER, address) = {0, short(count), (unsigned char)count, 0}; }

void barrier_arrive(unsigned address, int expected_bytes) {
  Barrier* barrier = barrier_at(CALLER, address);
  if (!barrier->pending) fail(CALLER, "arrives at a barrier that awaits no one");
  --barrier->pending, barrier->bytes += expected_bytes;
  settle(barrier);
}

void barrier_wait(unsigned address, int parity) {
  while (barrier_at(CALLER, address)->phase == parity) suspend(POLLING);
}

void named_barrier(int name, int count) {
  const int round = named_arrivals[name]++ / count;
  for (++signals; named_arrivals[name] / count == round;) suspend(POLLING);
}

unsigned load_shared(unsigned address) { return *(const unsigned*)shared_pointer(CALLER, address, 4, false); }

void load_box(unsigned to, const void* encoded, unsigned barrier, const int* corner, const int* tap, int sides) {
  const Map& map = *(const Map*)encoded;
  const int row_bytes = map.box[0] * map.element_bytes, rows = map.box[1] * map.box[2];
  const bool is_whole = map.swizzle ? to % (8 * map.swizzle) == 0 && row_bytes == map.swizzle : to % 128 == 0 && row_bytes % 16 == 0;
  if (!is_whole || corner[0] * map.element_bytes % 16) fail(CALLER, "misaligned box");
  if (sides != map.sides) fail(CALLER, "loads in another mode than its map's");
  int at[5];
  memcpy(at, corner, sizeof at);
  for (int axis = 0; axis < sides; ++axis)
    if (tap[axis] >> 16 / sides || at[axis + 1] < map.lower[axis] || at[axis + 1] >= map.dims[axis + 1] + map.upper[axis])
      fail(CALLER, "unrolls outside its map's corners");
  for (int row = 0; row < rows; ++row, to += row_bytes) {
    const int in_box[3] = {row % map.box[1], row / map.box[1]}, *offset = sides ? tap : in_box;
    const int pixel[5] = {at[0], at[1] + offset[0], at[2] + offset[1], at[3] + offset[2], at[4]};
    load_row(CALLER, map, to, pixel);
    for (int axis = 0; axis < sides; ++axis) {
      if ((at[axis + 1] += map.steps[axis]) < map.dims[axis + 1] + map.upper[axis]) break;
      at[axis + 1] = map.lower[axis], at[sides + 1] += axis == sides - 1;
    }
  }
  barrier_at(CALLER, barrier)->bytes -= rows * row_bytes;
  settle(barrier_at(CALLER, barrier));
}

void start_product(Product product, const unsigned* registers) {
  StartedProduct started{product, self->open_products};
  if (registers) {
    const Message* quad = exchange_with_whole_warp(CALLER, registers, 16) + threadIdx.x % 32 / 4 * 4;
    for (int i = 0; i < 16; ++i)
      started.rows[i / 4 % 2][i % 4 + i / 8 * 4] = operand_value(product.operands, ((const unsigned*)quad[i % 4].bytes)[i / 4]);
  }
  self->products.push_back(started);
}

void commit_products() { ++self->open_products; }

void wait_for_products(int pending) {
  for (auto& products = self->products; !products.empty() && products.front().group < self->open_products - pending;)
    run_product(products.front()), products.pop_front();
  exchange(~0u, &pending, 0);  // a warp waits as one
}

}  // namespace emulator
