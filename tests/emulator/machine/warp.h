// Shuffles and votes.
#pragma once

#include <cstdint>
#include <cstring>

#include "machine/block.h"

namespace emulator {

inline int lane() { return thread_rank() % kWarpSize; }

uint32_t ballot(uint32_t mask, bool vote);

// A lane that takes no part supplies poison.
uint64_t shuffle_bits(uint32_t mask, uint64_t bits, int source);

template <class T>
T shuffle(uint32_t mask, T value, int source) {
  uint64_t bits = 0;
  static_assert(sizeof value <= sizeof bits);
  memcpy(&bits, &value, sizeof value);
  bits = shuffle_bits(mask, bits, source);
  memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

}  // namespace emulator
