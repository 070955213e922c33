// What a kernel compiled for the host asks of runtime.cpp.
#pragma once

struct uint3 { unsigned x, y, z; };

namespace emulator {

enum Operands { FP16_OPERANDS, BF16_OPERANDS, TF32_OPERANDS };

struct alignas(16) Message { unsigned char bytes[48]; };

// Waits for the lanes in `mask`, and returns what each of the 32 has sent. A lane that has
// returned, or is not in the mask, sends NaN.
const Message* exchange(unsigned mask, const void* data, int bytes);
int barrier(int vote);  // returns how many threads voted

void wait_for_inputs();
unsigned char* dynamic_shared();
unsigned shared_address(const void* pointer);
void copy_async(unsigned to, const void* from, int bytes, bool valid);
void commit_copies();
void wait_for_copies(int pending);
void load_matrices(unsigned* registers, unsigned address, bool turned);
void mma(Operands operands, float* d, const unsigned* a, const unsigned* b);
float fp16_to_float(unsigned short bits);
unsigned float_to_fp16(float value);

// Hopper's part, in hopper.cpp.
struct Product {
  Operands operands;
  int columns;
  float* sums;
  unsigned long long a, b;  // descriptors; `a` is 0 for registers
  bool a_turned, b_turned, adds;
};

void barrier_init(unsigned barrier, int count);
void barrier_arrive(unsigned barrier, int expected_bytes);
void barrier_wait(unsigned barrier, int parity);
void named_barrier(int name, int count);
unsigned load_shared(unsigned address);
void load_box(unsigned to, const void* map, unsigned barrier, const int* corner, const int* tap, int sides);
void start_product(Product product, const unsigned* registers);
void commit_products();
void wait_for_products(int pending);

}  // namespace emulator
