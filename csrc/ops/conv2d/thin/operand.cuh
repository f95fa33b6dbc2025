// From tensors of any dtype to the tensor cores. T is the type of the products.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/activation.h"
#include "core/element.cuh"
#include "core/view.h"
#include "mma/fragment_product.cuh"
#include "ops/conv2d/thin/pass.h"

namespace tno::conv2d::thin {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xffffffffU;

// The tensor cores see a warp as 8 quads of 4 members. A quad holds a row of A or a column of B,
// and its members share out K. Of the result, a member holds columns 2 * member and the next, in
// rows quad and quad + 8.
struct Seat {
  int warp, lane, quad, member;
};

__device__ __forceinline__ Seat my_seat() {
  const int thread = static_cast<int>(threadIdx.x);
  return {thread >> 5, thread & 31, thread >> 2 & 7, thread & 3};
}

template <class To, class From>
__device__ __forceinline__ To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// Neighbouring values that move in one access.
template <class T, int N>
struct alignas(N * sizeof(T)) Run {
  T values[N];
};

// Left to itself, the compiler sometimes splits a store of 16 bytes into four.
template <class Value>
__device__ __forceinline__ void store_vector(void* global, const Value& value) {
  __stcg(static_cast<uint4*>(global), bits_as<uint4>(value));
}

// A member's four of the 16 terms of a sum. Their order is free, as long as A and B agree.
template <class T>
using Operand = Run<uint32_t, sizeof(T)>;

template <class T>
__device__ __forceinline__ Operand<T> load_words(const void* four_values) {
  return *static_cast<const Operand<T>*>(four_values);
}

// Staged values are float32. TF32 rounds them once, here; the 16-bit types round in pack().
template <class T>
__device__ __forceinline__ float staged(float value) {
  return bits_as<float>(rounded_operand<T>(bits_as<uint32_t>(value)));
}

template <class T>
__device__ __forceinline__ Operand<T> pack(float a, float b, float c, float d) {
  if constexpr (kIsFloat32<T>) {
    return bits_as<Operand<T>>(Run<float, 4>{{a, b, c, d}});
  } else {
    return {{pack_pair<T>(a, b), pack_pair<T>(c, d)}};
  }
}

// Rounds one vector's worth of values to T, as they are stored: float32 keeps all their bits.
template <class T>
__device__ __forceinline__ Run<uint32_t, 4> pack_vector(const float* values) {
  Run<uint32_t, 4> words;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kIsFloat32<T>) {
      words.values[i] = bits_as<uint32_t>(values[i]);
    } else {
      words.values[i] = pack_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
  return words;
}

// A vector of gradients, carried back through the activation that made `outputs`.
template <class Formula, class T>
__device__ __forceinline__ Run<uint32_t, 4> carry_back(const Formula& formula,
                                                       const Vector<T>& gradients,
                                                       const Vector<T>& outputs) {
  if constexpr (std::is_same_v<Formula, Relu> && !kIsFloat32<T>) {
    // Two values at a time, in a quarter of the instructions.
    using Pair = PairOf<T>;
    auto words = bits_as<Run<uint32_t, 4>>(gradients);
    const auto pairs = bits_as<Run<Pair, 4>>(outputs);
#pragma unroll
    for (int i = 0; i < 4; ++i) words.values[i] &= ~__hle2_mask(pairs.values[i], bits_as<Pair>(0U));
    return words;
  } else {
    float values[Vector<T>::kSize];
#pragma unroll
    for (int i = 0; i < Vector<T>::kSize; ++i) {
      values[i] = formula.gradient(static_cast<float>(gradients.values[i]),
                                   static_cast<float>(outputs.values[i]));
    }
    return pack_vector<T>(values);
  }
}

// sums (16 x 8) += A (16 x 16) * B (16 x 8). `upper` and `lower` are rows quad and quad + 8 of A.
template <class T>
__device__ __forceinline__ void multiply(float (&sums)[4], const Operand<T>& upper,
                                         const Operand<T>& lower, const Operand<T>& column) {
  constexpr int kSteps = sizeof(T) / 2;
  uint32_t a[kSteps][4], b[kSteps][2];
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) {
    a[i / 2][i % 2 * 2] = upper.values[i];
    a[i / 2][i % 2 * 2 + 1] = lower.values[i];
    b[i / 2][i % 2] = column.values[i];
  }
  add_products<T>(sums, a, b);
}

// Calls body with a pointer to the view's data, as unsigned integers of its elements' size.
template <class Body>
__device__ __forceinline__ void with_raw_data(const View4& view, const Body& body) {
  if (view.dtype == DType::kFloat32) return body(static_cast<const uint32_t*>(view.data));
  return body(static_cast<const uint16_t*>(view.data));
}

// N values of any dtype on their way from memory. They stay raw bits until they are needed, so that
// all N loads are in flight at once, and other work can go on meanwhile.
template <int N>
class Fetch {
 public:
  // Value i is zero unless wanted(i).
  template <class Raw, class Wanted>
  __device__ __forceinline__ void start(const Raw* source, int64_t stride, const Wanted& wanted) {
#pragma unroll
    for (int i = 0; i < N; ++i, source += stride) bits_[i] = wanted(i) ? *source : 0U;
  }

  __device__ __forceinline__ float value(DType dtype, int i) const {
    const auto half = static_cast<float>(bits_as<__half>(static_cast<uint16_t>(bits_[i])));
    const auto other = bits_as<float>(bits_[i] << (dtype == DType::kBFloat16 ? 16 : 0));
    return dtype == DType::kFloat16 ? half : other;
  }

 private:
  uint32_t bits_[N] = {};
};

// A bias is rounded to T like any operand, except that it never meets a TF32 multiplier.
template <class T>
__device__ __forceinline__ float load_bias(const View4& bias, int64_t channel) {
  if (!bias.present() || channel >= bias.size.c) return 0;
  return static_cast<float>(static_cast<T>(load_any(bias, channel * bias.stride.c)));
}

// Unrolled, so that `channel` can index registers.
template <class Body>
__device__ __forceinline__ void for_each_thin_channel(const Pass& pass, const Body& body) {
#pragma unroll
  for (int channel = 0; channel < kMaxThinChannels; ++channel) {
    if (channel >= static_cast<int>(pass.thin.size.c)) break;
    body(channel);
  }
}

// The terms of a patch are numbered by thin channel, then tap row, then tap column.
struct Term {
  int channel, row, column;

  __device__ __forceinline__ Term(int index, int kernel) {
    // Exact for the few hundred terms there are.
    const int reciprocal = kernel == 3 ? 0x10000 / 3 + 1 : 0x10000 / 5 + 1;
    const int line = index * reciprocal >> 16;
    channel = line * reciprocal >> 16;
    row = line - channel * kernel;
    column = index - line * kernel;
  }

  __device__ __forceinline__ int64_t offset_in(const View4& filter, uint32_t wide_channel) const {
    return filter.offset(wide_channel, static_cast<uint32_t>(channel), static_cast<uint32_t>(row),
                         static_cast<uint32_t>(column));
  }
};

// One term's weights for N wide channels, 8 apart. With a channel to each quad and a term to each
// member, a warp's loads touch few cache lines in either memory format.
template <class T, int N>
class Weights {
 public:
  static constexpr int kSpacing = 8;

  __device__ __forceinline__ void start(const Pass& pass, int channel, int index) {
    const View4& filter = pass.filter;
    const Term term(index, pass.kernel);
    const int64_t first = term.offset_in(filter, channel);
    const int left = index < pass.depth() ? static_cast<int>(filter.size.n) - channel : 0;
    with_raw_data(filter, [&](const auto* data) {
      fetch_.start(data + first, kSpacing * filter.stride.n,
                   [&](int i) { return i * kSpacing < left; });
    });
  }

  __device__ __forceinline__ T value(const Pass& pass, int i) const {
    return static_cast<T>(staged<T>(fetch_.value(pass.filter.dtype, i)));
  }

 private:
  Fetch<N> fetch_;
};

}  // namespace tno::conv2d::thin
