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

template <class Register, int Count>
void pin_registers(Register (& /*registers*/)[Count]) {}

template <class T, int N, Major A = Major::kK, Major B = A>
void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(N % 8 == 0 && N <= 256);
  static_assert(!std::is_same_v<T, float> || (A == Major::kK && B == Major::kK));
  emulator::wgmma(
      {emulator::operand_of<T>(), N, A == Major::kMN, B == Major::kMN, a, b, accumulate}, d,
      nullptr);
}

template <int N, class T = float>
void wgmma_from_registers(float (&d)[N / 2], uint32_t (&a)[4], uint64_t b, bool accumulate) {
  static_assert(N % 8 == 0 && N <= 256);
  emulator::wgmma({emulator::operand_of<T>(), N, false, false, 0, b, accumulate}, d, a);
}

template <int Registers>
void lower_register_limit() {}

template <int Registers>
void raise_register_limit() {}

}  // namespace tno
