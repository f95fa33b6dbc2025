#include "machine/tensor_core.h"

#include <algorithm>
#include <bit>
#include <vector>

#include "machine/block.h"

namespace emulator {
namespace {

constexpr int kMostDepth = 16;
constexpr int kMostColumns = 256;

float from_half(uint32_t bits) {
  static const std::vector<float> table = [] {
    std::vector<float> values;
    for (uint32_t i = 0; i <= UINT16_MAX; ++i) values.push_back(__ushort_as_half(i));
    return values;
  }();
  return table[bits];
}

float element(Operand type, const Line& line, int k) {
  if (type == Operand::kTf32) return std::bit_cast<float>(line[k] & kTf32Bits);
  const uint32_t bits = line[k / 2] >> (k % 2 * 16) & UINT16_MAX;
  return type == Operand::kFloat16 ? from_half(bits) : std::bit_cast<float>(bits << 16);
}

int first_row(int thread) { return thread / kWarpSize * 16 + thread % kWarpSize / 4; }

}  // namespace

void multiply(Operand type, std::span<const Line> a, std::span<const Line> b, float* sums) {
  const int depth = type == Operand::kTf32 ? 8 : kMostDepth;
  const size_t columns = b.size();
  static float right[kMostDepth][kMostColumns];
  for (size_t column = 0; column < columns; ++column) {
    for (int k = 0; k < depth; ++k) right[k][column] = element(type, b[column], k);
  }
  for (const Line& line : a) {
    std::fill_n(sums, columns, 0.0F);
    for (int k = 0; k < depth; ++k) {
      const float left = element(type, line, k);
      for (size_t column = 0; column < columns; ++column) sums[column] += left * right[k][column];
    }
    sums += columns;
  }
}

void place_a_fragment(int thread, const uint32_t* registers, std::span<Line> a) {
  for (int i = 0; i < 4; ++i) {
    a[first_row(thread) + i % 2 * 8][thread % 4 + i / 2 * 4] = registers[i];
  }
}

void take_sums(int thread, const float* sums, int columns, bool accumulate, float* d) {
  for (int i = 0; i < columns / 2; ++i) {
    const int row = first_row(thread) + i / 2 % 2 * 8;
    const int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
    d[i] = sums[row * columns + column] + (accumulate ? d[i] : 0.0F);
  }
}

}  // namespace emulator
