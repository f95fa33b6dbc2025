// mma.sync, ldmatrix and cp.async.
#pragma once

#include <cstdint>

#include "machine/tensor_core.h"

namespace emulator {

void mma_sync(Operand type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1);

void load_matrices(uint32_t* registers, int count, const void* shared_row, bool transposed);
void store_matrices_transposed(void* shared_row, const uint32_t (&registers)[4]);

// A copy poisons its destination at once, and lands only when its own thread waits for it.
void begin_copies();
void copy_async(void* shared, const void* global, int bytes, bool inside);
void commit_copies();
void await_copies(int pending);

}  // namespace emulator
