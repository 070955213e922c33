// Runs a grid on one host thread, a block at a time, with each CUDA thread as a fiber.
//
// A warp runs as far as it can before the next one starts, and so does each lane within it; the order
// flips from block to block. A missing barrier thus shows as a wrong result. Kernels are compiled with
// g++'s sanitizer hooks, which this file implements, so it sees every load and store.
#include <link.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>

#include "runtime.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;

struct Buffer {
  const char* name;
  char* start;
  size_t bytes;
  int writable;

  bool holds(const void* pointer, size_t size) const {
    const size_t offset = (uintptr_t)pointer - (uintptr_t)start;
    return offset < bytes && offset + size <= bytes;
  }
};

struct Launch {
  void (*run_thread)(void**);
  void* static_shared;  // any address in it
  void** arguments;
  const Buffer* buffers;
  int buffer_count;
  uint3 grid;
  int threads, dynamic_shared_bytes;
  int has_idle_threads;  // beside the one that drives the copy engine
  uint64_t first_block, block_count;
  char failure[512];
  uintptr_t failed_at;  // an offset into the kernel's library
};

namespace {

using emulator::Message;

constexpr int MOST_THREADS = 1024;
constexpr size_t STACK_BYTES = 256 << 10;
constexpr unsigned STATIC_SHARED_AT = 256 << 10;  // dynamic shared memory lies below, where descriptors reach
constexpr int GARBAGE = 0xFF;                     // NaN in every precision

enum State { READY, IN_EXCHANGE, AT_BARRIER, POLLING, RETURNED };

struct Copy {
  char* to;
  int bytes, group;
  char data[16];
};

struct StartedProduct {
  emulator::Product product;
  int group;
  float rows[2][16];
};

struct Thread {
  jmp_buf start, resume;
  State state;
  bool started, waited;
  unsigned mask;
  Message sent;
  int open_group, open_products;
  std::deque<Copy> copies;
  std::deque<StartedProduct> products;
};

Thread threads[MOST_THREADS], *self;
Message received[32];
jmp_buf scheduler, abandon;
Launch* launch;
Buffer stacks, image, static_shared, dynamic;
uintptr_t library_base;
int votes, last_votes, named_arrivals[16];
int signals;  // that a polling thread may be waiting for
alignas(1024) char dynamic_memory[256 << 10];

#define CALLER __builtin_return_address(0)

[[noreturn]] void fail(const void* caller, const char* format, ...) {
  const int used = sprintf(launch->failure, "block (%u, %u, %u), thread %u: ", blockIdx.x, blockIdx.y,
                           blockIdx.z, threadIdx.x);
  va_list values;
  va_start(values, format);
  vsnprintf(launch->failure + used, sizeof launch->failure - used, format, values);
  va_end(values);
  launch->failed_at = image.holds(caller, 1) ? (uintptr_t)caller - 1 - library_base : 0;
  _longjmp(abandon, 1);
}

void suspend(State state) {
  self->state = state;
  if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
}

// ucontext only makes the stacks: switching with it costs a system call.
void fiber() {
  if (!_setjmp(self->start)) _longjmp(scheduler, 1);
  launch->run_thread(launch->arguments);
  if (!self->waited && !launch->has_idle_threads) fail(nullptr, "returned without calling wait_for_inputs()");
  suspend(RETURNED);
}

void make_fiber(int index) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks.start + index * STACK_BYTES, 0, STACK_BYTES - index % 64 * 64};
  makecontext(&context, fiber, 0);
  self = threads + index;
  if (!_setjmp(scheduler)) setcontext(&context);
}

void resume(int index) {
  self = threads + index;
  threadIdx = {unsigned(index), 0, 0};
  if (_setjmp(scheduler)) return;
  if (self->started) _longjmp(self->resume, 1);
  self->started = true;
  _longjmp(self->start, 1);
}

// Frees each set of lanes that has met in an exchange. Returns whether there was one.
bool complete_exchanges(Thread* warp, int lanes) {
  unsigned waiting = 0, live = 0, freed = 0;
  for (int lane = 0; lane < lanes; ++lane) {
    waiting |= unsigned(warp[lane].state == IN_EXCHANGE) << lane;
    live |= unsigned(warp[lane].state != RETURNED) << lane;
  }
  for (int lane = 0; lane < lanes; ++lane) {
    if (!((waiting & ~freed) >> lane & 1)) continue;
    const unsigned group = warp[lane].mask & live;
    bool met = !(group & ~waiting);
    for (int other = 0; met && other < lanes; ++other)
      met = !(group >> other & 1) || warp[other].mask == warp[lane].mask;
    if (met) freed |= group;
  }
  for (int lane = 0; freed && lane < 32; ++lane) {
    if (freed >> lane & 1) received[lane] = warp[lane].sent, warp[lane].state = READY;
    else memset(received + lane, GARBAGE, sizeof(Message));
  }
  return freed;
}

void run_warp(int first, bool backwards) {
  const int lanes = launch->threads - first < 32 ? launch->threads - first : 32;
  do {
    for (int i = 0; i < lanes; ++i) {
      const int index = first + (backwards ? lanes - 1 - i : i);
      if (threads[index].state == READY) resume(index);
    }
  } while (complete_exchanges(threads + first, lanes));
}

// Frees those that poll, or else those at the barrier. Returns whether there was one.
bool wake() {
  Thread* const end = threads + launch->threads;
  const bool polls = std::any_of(threads, end, [](const Thread& each) { return each.state == POLLING; });
  bool woke = false;
  for (Thread* thread = threads; thread < end; ++thread) {
    threadIdx.x = thread - threads;
    if (thread->state == IN_EXCHANGE && !polls) fail(nullptr, "waits for lanes that never come");
    if (thread->state == POLLING && !signals) fail(nullptr, "waits at a barrier for ever");
    if (thread->state == (polls ? POLLING : AT_BARRIER)) thread->state = READY, woke = true;
  }
  if (!polls) last_votes = votes, votes = 0;
  return woke;
}

void run_block(bool backwards) {
  memset(static_shared.start, GARBAGE, static_shared.bytes);
  memset(dynamic.start, GARBAGE, dynamic.bytes);
  for (Thread* thread = threads; thread < threads + launch->threads; ++thread) {
    thread->state = READY;
    thread->started = thread->waited = false;
    thread->open_group = thread->open_products = 0;
    thread->copies.clear(), thread->products.clear();
  }
  const int warps = (launch->threads + 31) / 32;
  memset(named_arrivals, 0, sizeof named_arrivals);
  do {
    signals = 0;
    for (int i = 0; i < warps; ++i) run_warp(32 * (backwards ? warps - 1 - i : i), backwards);
  } while (wake());
}

int find_library(dl_phdr_info* library, size_t, void*) {
  Buffer loaded{"the kernel", (char*)library->dlpi_addr, 0, false}, local{"static shared memory", 0, 0, true};
  for (const auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; ++part) {
    if (part->p_type == PT_LOAD) loaded.bytes = part->p_vaddr + part->p_memsz;
    if (part->p_type == PT_TLS) local.start = (char*)library->dlpi_tls_data, local.bytes = part->p_memsz;
  }
  if (!local.holds(launch->static_shared, 1)) return 0;
  image = loaded, static_shared = local, library_base = library->dlpi_addr;
  return 1;
}

[[noreturn]] void fail_outside(const void* caller, const char* pointer, size_t bytes, bool writes) {
  const Buffer* nearest = &dynamic;
  const auto distance = [&](const Buffer* to) { return labs(pointer - to->start - long(to->bytes / 2)) - long(to->bytes / 2); };
  if (distance(&static_shared) < distance(nearest)) nearest = &static_shared;
  for (const Buffer* each = launch->buffers; each < launch->buffers + launch->buffer_count; ++each)
    if (distance(each) < distance(nearest)) nearest = each;
  fail(caller, "%s %zu bytes out of bounds, at offset %ld of %s (%zu bytes)", writes ? "writes" : "reads", bytes,
       long(pointer - nearest->start), nearest->name, nearest->bytes);
}

void check_access(const void* caller, const void* pointer, size_t bytes, bool writes) {
  if (stacks.holds(pointer, bytes) || dynamic.holds(pointer, bytes) || static_shared.holds(pointer, bytes)) return;
  for (const Buffer* buffer = launch->buffers; buffer < launch->buffers + launch->buffer_count; ++buffer) {
    if (!buffer->holds(pointer, bytes)) continue;
    if (!self->waited) fail(caller, "touches %s before wait_for_inputs()", buffer->name);
    if (writes && !buffer->writable) fail(caller, "writes to %s", buffer->name);
    return;
  }
  const Buffer messages{"", (char*)received, sizeof received, false};
  if (writes || !(image.holds(pointer, bytes) || messages.holds(pointer, bytes)))
    fail_outside(caller, (const char*)pointer, bytes, writes);
}

char* shared_pointer(const void* caller, unsigned address, int bytes, bool writes) {
  const Buffer& memory = address < STATIC_SHARED_AT ? dynamic : static_shared;
  char* pointer = memory.start + (address < STATIC_SHARED_AT ? address : address - STATIC_SHARED_AT);
  if (!memory.holds(pointer, bytes)) fail_outside(caller, pointer, bytes, writes);
  if (address % bytes) fail(caller, "misaligned access of %d bytes to shared memory", bytes);
  return pointer;
}

const Message* exchange_with_whole_warp(const void* caller, const void* data, int bytes) {
  const int first = threadIdx.x / 32 * 32;
  const Message* messages = emulator::exchange(~0u, data, bytes);
  const int next = first + (threadIdx.x + 1) % 32;  // each lane vouches for one other
  if (next >= launch->threads || messages[next - first].bytes[sizeof(Message) - 1] == GARBAGE)
    fail(caller, "a matrix instruction needs all 32 lanes");
  return messages;
}

// Tensor cores truncate TF32 operands, and the sum.
float operand_value(emulator::Operands operands, unsigned bits) {
  if (operands == emulator::FP16_OPERANDS) return emulator::fp16_to_float(bits);
  return __builtin_bit_cast(float, operands == emulator::TF32_OPERANDS ? bits & ~0x1FFFu : bits << 16);
}

float truncated(double sum) {
  const float near = sum;
  const bool is_over = std::isfinite(near) && std::fabs(near) > std::fabs(sum);
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, near) - is_over);
}

}  // namespace

namespace emulator {

const Message* exchange(unsigned mask, const void* data, int bytes) {
  if (!(mask >> threadIdx.x % 32 & 1)) fail(CALLER, "is not in its own mask %08x", mask);
  self->sent = {};
  memcpy(&self->sent, data, bytes);
  self->mask = mask;
  suspend(IN_EXCHANGE);
  return received;
}

int barrier(int vote) {
  votes += vote != 0;
  suspend(AT_BARRIER);
  return last_votes;
}

void wait_for_inputs() { self->waited = true; }

unsigned char* dynamic_shared() { return (unsigned char*)dynamic_memory; }

unsigned shared_address(const void* pointer) {
  const size_t offset = (const char*)pointer - static_shared.start;
  return offset <= static_shared.bytes ? STATIC_SHARED_AT + offset : (const char*)pointer - dynamic_memory;
}

// The target holds garbage from now until the wait, as it may on the GPU.
void copy_async(unsigned to, const void* from, int bytes, bool valid) {
  Copy copy{shared_pointer(CALLER, to, bytes, true), bytes, self->open_group, {}};
  if (valid) {
    check_access(CALLER, from, bytes, false);
    if ((uintptr_t)from % bytes) fail(CALLER, "misaligned asynchronous copy of %d bytes", bytes);
    memcpy(copy.data, from, bytes);
  }
  memset(copy.to, GARBAGE, bytes);
  self->copies.push_back(copy);
}

void commit_copies() { ++self->open_group; }

void wait_for_copies(int pending) {
  auto& copies = self->copies;
  for (; !copies.empty() && copies.front().group < self->open_group - pending; copies.pop_front())
    memcpy(copies.front().to, copies.front().data, copies.front().bytes);
}

void load_matrices(unsigned* registers, unsigned address, bool turned) {
  const int lane = threadIdx.x % 32;
  const char* row = shared_pointer(CALLER, address, 16, false);
  exchange_with_whole_warp(CALLER, &row, 0);  // the rows are read once every lane is here
  const Message* rows = exchange(~0u, row, 16);
  for (int i = 0; i < 8; ++i) {  // each register's two 16-bit values
    const int major = lane / 4, minor = lane % 4 * 2 + i % 2;
    memcpy((char*)registers + 2 * i, rows[i / 2 * 8 + (turned ? minor : major)].bytes + 2 * (turned ? major : minor), 2);
  }
}

float fp16_to_float(unsigned short bits) {
  const unsigned magnitude = bits & 0x7FFF;
  const float value = magnitude >= 0x7C00 ? __builtin_bit_cast(float, magnitude << 13 | 0x7F800000)
                      : magnitude < 0x400 ? magnitude * 0x1p-24f
                                          : __builtin_bit_cast(float, (magnitude << 13) + (112 << 23));
  return bits >> 15 ? -value : value;
}

unsigned float_to_fp16(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }

void mma(Operands operands, float* d, const unsigned* a, const unsigned* b) {
  const unsigned mine[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const Message* messages = exchange_with_whole_warp(CALLER, mine, sizeof mine);
  const auto operand = [&](int lane, int index, int half) -> double {
    unsigned bits;
    memcpy(&bits, messages[lane].bytes + 4 * index, 4);
    return operands == TF32_OPERANDS && half ? 0.0f : operand_value(operands, bits >> 16 * half);
  };
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  double sums[4] = {d[0], d[1], d[2], d[3]};
  for (int k = 0; k < 16; ++k) {
    const int part = k / 8, lane = k / 2 % 4, half = k % 2;
    const double left[2] = {operand(4 * row + lane, 2 * part, half), operand(4 * row + lane, 2 * part + 1, half)};
    const double right[2] = {operand(4 * column + lane, 4 + part, half), operand(4 * column + 4 + lane, 4 + part, half)};
    for (int i = 0; i < 4; ++i) sums[i] += left[i / 2] * right[i % 2];
  }
  for (int i = 0; i < 4; ++i) d[i] = truncated(sums[i]);
}

}  // namespace emulator

extern "C" {

// Returns whether the kernel did nothing illegal; if it did, `failure` says what.
bool run_grid(Launch* requested) {
  launch = requested;
  if (!stacks.start) {
    stacks.bytes = MOST_THREADS * STACK_BYTES;
    stacks.start = (char*)mmap(0, stacks.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int index = 0; index < MOST_THREADS; ++index) make_fiber(index);
  }
  dl_iterate_phdr(find_library, nullptr);
  dynamic = {"dynamic shared memory", dynamic_memory, size_t(launch->dynamic_shared_bytes), true};
  gridDim = launch->grid;
  blockDim = {unsigned(launch->threads), 1, 1};
  votes = 0;
  if (_setjmp(abandon)) return false;
  for (uint64_t block = launch->first_block; block < launch->first_block + launch->block_count; ++block) {
    const uint64_t line = block / gridDim.x;
    blockIdx = {unsigned(block % gridDim.x), unsigned(line % gridDim.y), unsigned(line / gridDim.y)};
    run_block(block % 2);
  }
  return true;
}

#define ACCESS_HOOKS(bytes)                                                                    \
  void __tsan_read##bytes(void* pointer) { check_access(CALLER, pointer, bytes, false); }      \
  void __tsan_write##bytes(void* pointer) { check_access(CALLER, pointer, bytes, true); }
ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)
void __tsan_read_range(void* pointer, size_t bytes) { check_access(CALLER, pointer, bytes, false); }
void __tsan_write_range(void* pointer, size_t bytes) { check_access(CALLER, pointer, bytes, true); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1(void*, void* pointer) { fail(CALLER, "misaligned access at %p", pointer); }
void __ubsan_handle_out_of_bounds(void*, long index) { fail(CALLER, "array index %ld out of bounds", index); }
void __ubsan_handle_divrem_overflow(void*, void*, void*) { fail(CALLER, "integer division by zero"); }

}  // extern "C"
