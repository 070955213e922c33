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

}  // namespace emulator
