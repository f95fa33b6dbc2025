// Warpgroup products. One is computed only when its whole warpgroup waits for it.
#pragma once

#include <cstdint>

#include "machine/tensor_core.h"

namespace emulator {

// What all the threads of a warpgroup must agree on.
struct WgmmaInstruction {
  Operand type;
  int columns;
  bool a_transposed, b_transposed;  // Transposed means MN-major.
  uint64_t a, b;
  bool accumulate;

  bool operator==(const WgmmaInstruction&) const = default;
};

void begin_wgmma();
void end_wgmma();

void wgmma_fence();
// `a_registers` is null where A comes from shared memory.
void wgmma(const WgmmaInstruction& instruction, float* d, const uint32_t* a_registers);
void wgmma_commit();
void wgmma_wait(int pending);

}  // namespace emulator
