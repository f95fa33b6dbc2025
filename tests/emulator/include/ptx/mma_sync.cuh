// Stands in for csrc/ptx/mma_sync.cuh.
#pragma once

#include <bit>
#include <cstdint>

#include "machine/mma_sync.h"
#include "ptx/grid.cuh"

namespace tno {

inline uint32_t round_to_tf32(float value) {
  return emulator::nearest_tf32(std::bit_cast<uint32_t>(value));
}

template <class T>
void mma_sync(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma_sync(emulator::operand_of<T>(), d, a, b0, b1);
}

template <bool Transposed = false>
void load_matrices(uint32_t (&m)[4], const void* shared_row) {
  emulator::load_matrices(m, 4, shared_row, Transposed);
}

template <int Bytes = 16, bool Reread = false>
void copy_async(void* shared, const void* global, bool inside) {
  emulator::copy_async(shared, global, Bytes, inside);
}

using emulator::commit_copies;

template <int Pending>
void await_copies() {
  emulator::await_copies(Pending);
}

}  // namespace tno
