// The arithmetic that mma.sync and wgmma share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstdint>
#include <span>
#include <type_traits>

namespace emulator {

enum class Operand : uint8_t { kTf32, kFloat16, kBFloat16 };

template <class T>
constexpr Operand operand_of() {
  if constexpr (std::is_same_v<T, float>) return Operand::kTf32;
  return std::is_same_v<T, __half> ? Operand::kFloat16 : Operand::kBFloat16;
}

constexpr uint32_t kTf32Bits = 0xffffe000;

// Ties go to even.
inline uint32_t nearest_tf32(uint32_t bits) {
  const bool is_nan = (bits & INT32_MAX) > 0x7f800000;
  return (is_nan ? INT32_MAX : bits + 0xfff + (bits >> 13 & 1)) & kTf32Bits;
}

// A row of A or a column of B: 32 bytes along K.
using Line = std::array<uint32_t, 8>;

// sums[row * b.size() + column] = a[row] . b[column]. TF32 operands lose their low bits.
void multiply(Operand type, std::span<const Line> a, std::span<const Line> b, float* sums);

// Puts a thread's four registers of A in their places; warps follow each other by 16 rows.
void place_a_fragment(int thread, const uint32_t* registers, std::span<Line> a);

// Hands a thread its `columns` / 2 elements of a product.
void take_sums(int thread, const float* sums, int columns, bool accumulate, float* d);

}  // namespace emulator
