// Stores to global memory that stay whole.
#pragma once

#include <cstring>
#include <type_traits>

#include "core/view.h"

namespace tno::heat {

// Stores one value, or 16 aligned bytes of them. Written as a plain assignment, nvcc splits the
// first of an unrolled run of such stores into four.
template <int kCount, class T>
__device__ __forceinline__ void store_values(const T* values, T* to) {
  if constexpr (kCount == 1) {
    *to = *values;
  } else {
    static_assert(kCount * sizeof(T) == kVectorBytes);
    uint4 word;
    memcpy(&word, values, sizeof word);
    __stcg(reinterpret_cast<uint4*>(to), word);
  }
}

}  // namespace tno::heat
