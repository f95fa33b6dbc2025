// Neighbouring cells between registers and global memory, which may hold them in 16 bits.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/element.cuh"
#include "core/pack.cuh"
#include "ops/heat_steps/formula.h"

namespace tno::heat {

__device__ __forceinline__ bool has_bit(uint32_t bits, int bit) { return (bits & 1U << bit) != 0; }

// A truth value as 32 equal bits. A thread has only seven registers for bools, and the adjoint
// tests so many cells that its rows would have to take turns with them. The ptxas of CUDA 13.0 also
// mixes up two of those registers in the skewed step.
struct Mask {
  uint32_t bits;

  __device__ __forceinline__ static Mask of_bit(uint32_t word, int bit) {
    return {static_cast<uint32_t>(static_cast<int32_t>(word << (31 - bit)) >> 31)};
  }
};

template <class F>
__device__ __forceinline__ F pick(Mask inner, F if_inner, F otherwise) {
  constexpr size_t kWords = sizeof(F) / sizeof(uint32_t);
  uint32_t first[kWords], second[kWords];
  memcpy(first, &if_inner, sizeof(F));
  memcpy(second, &otherwise, sizeof(F));
#pragma unroll
  for (size_t i = 0; i < kWords; ++i)
    first[i] = (first[i] & inner.bits) | (second[i] & ~inner.bits);
  memcpy(&if_inner, first, sizeof(F));
  return if_inner;
}

template <Direction kDirection>
__device__ __forceinline__ auto truth_of(uint32_t word, int bit) {
  if constexpr (kDirection == Direction::kForward) {
    return has_bit(word, bit);
  } else {
    return Mask::of_bit(word, bit);
  }
}

// Calls body(T{}) with the type in which `dtype` stores cells that are worked on as F.
template <class F, class Body>
__device__ __forceinline__ void with_stored_type(DType dtype, const Body& body) {
  if constexpr (std::is_same_v<F, double>) {
    body(F{});
  } else {
    with_element(dtype, body);
  }
}

// In these three, memory is aligned for all the cells together, or for a vector if that is less.
template <int kCount, class F>
__device__ __forceinline__ void read_cells(const F* memory, F* values) {
  constexpr int kAccess = kCount < Vector<F>::kSize ? kCount : Vector<F>::kSize;
#pragma unroll
  for (int first = 0; first < kCount; first += kAccess) {
    Pack<F, kAccess> pack;
    pack.load(memory + first);
#pragma unroll
    for (int i = 0; i < kAccess; ++i) values[first + i] = pack[i];
  }
}

template <int kCount, class F>
__device__ __forceinline__ void write_cells(const F* values, F* memory) {
  constexpr int kAccess = kCount < Vector<F>::kSize ? kCount : Vector<F>::kSize;
#pragma unroll
  for (int first = 0; first < kCount; first += kAccess) {
    Pack<F, kAccess> pack;
    pack.fill([&](int i) { return values[first + i]; });
    pack.store(memory + first);
  }
}

// To global memory.
template <int kCount, class F, class T>
__device__ __forceinline__ void store_cells(const F* values, T* to) {
  constexpr int kAccess = kCount < Vector<T>::kSize ? kCount : Vector<T>::kSize;
#pragma unroll
  for (int first = 0; first < kCount; first += kAccess) {
    Pack<T, kAccess> pack;
    pack.fill([&](int i) { return values[first + i]; });
    pack.store_global(to + first);
  }
}

// Calls body(std::integral_constant<Direction, direction>{}).
template <class Body>
void with_direction(Direction direction, const Body& body) {
  if (direction == Direction::kForward) {
    body(std::integral_constant<Direction, Direction::kForward>{});
  } else {
    body(std::integral_constant<Direction, Direction::kAdjoint>{});
  }
}

}  // namespace tno::heat
