// Stands in for csrc/ptx/wgmma.cuh.
#pragma once

#include <cstdint>
#include <type_traits>

#include "machine/wgmma.h"

namespace tno {

enum class Major : uint8_t { kK, kMN };

using emulator::wgmma_commit;
using emulator::wgmma_fence;

template <int Pending>
void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}

template <int Count>
void pin_registers(float (& /*d*/)[Count]) {}

template <class T, int N, Major Layout = Major::kK>
void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
  constexpr bool kTransposed = Layout == Major::kMN;
  static_assert(N % 8 == 0 && N <= 256 && !(kTransposed && std::is_same_v<T, float>));
  emulator::wgmma({emulator::operand_of<T>(), N, kTransposed, kTransposed, a, b, accumulate}, d,
                  nullptr);
}

template <int N>
void wgmma_from_registers(float (&d)[N / 2], uint32_t (&a)[4], uint64_t b, bool accumulate) {
  static_assert(N % 8 == 0 && N <= 256);
  emulator::wgmma({emulator::Operand::kTf32, N, false, false, 0, b, accumulate}, d, a);
}

template <int Registers>
void lower_register_limit() {}

template <int Registers>
void raise_register_limit() {}

}  // namespace tno
