// Neighbouring elements moved by one access of up to 16 bytes.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <type_traits>

#include "core/view.h"

namespace tno {

// The elements stay packed in whole registers until they are asked for, so that a load need not
// have arrived before the next one is issued.
template <class T, int N>
class Pack {
 public:
  static constexpr int kBytes = N * static_cast<int>(sizeof(T));
  static_assert(kBytes <= kVectorBytes && (kBytes & (kBytes - 1)) == 0);

  __device__ __forceinline__ void load(const T* from) {
    word_ = *reinterpret_cast<const Word*>(from);
  }

  // For data that nothing reads again soon: it leaves the caches first, and spares what will be.
  __device__ __forceinline__ void load_once(const T* from) {
    word_ = __ldcs(reinterpret_cast<const Word*>(from));
  }

  __device__ __forceinline__ void store(T* to) const { *reinterpret_cast<Word*>(to) = word_; }

  // The compiler sometimes splits a plain store of values that it has just selected; never this
  // one.
  __device__ __forceinline__ void store_global(T* to) const {
    __stcg(reinterpret_cast<Word*>(to), word_);
  }

  __device__ __forceinline__ T operator[](int lane) const {
    T values[N];
    memcpy(static_cast<void*>(values), &word_, kBytes);
    return values[lane];
  }

  // Sets each lane to value_of(lane).
  template <class ValueOf>
  __device__ __forceinline__ void fill(const ValueOf& value_of) {
    T values[N];
#pragma unroll
    for (int lane = 0; lane < N; ++lane) values[lane] = static_cast<T>(value_of(lane));
    memcpy(&word_, values, kBytes);
  }

 private:
  using Narrow = std::conditional_t<kBytes == 1, unsigned char,
                                    std::conditional_t<kBytes == 2, unsigned short, unsigned>>;
  using Word =
      std::conditional_t<kBytes == 16, uint4, std::conditional_t<kBytes == 8, uint2, Narrow>>;
  Word word_;
};

}  // namespace tno
