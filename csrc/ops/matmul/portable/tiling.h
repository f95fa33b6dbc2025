// The tiles of the portable kernel, and the choice among them. Plain host code: it needs no GPU.
#pragma once

#include <array>
#include <cstdint>

#include "ops/matmul/estimate.h"

namespace tno::matmul::portable {

// The most that one copy can take from an operand: 16 bytes, 4, or 2.
enum class Access : uint8_t { kChunks, kWords, kHalves };

struct Operand {
  View4 view;  // With the smaller stride last: lines by depth, or if turned, depth by lines.
  bool turned;
  Access access;
  // Whether every block reads the same few bytes. Without the L1 cache they would queue for them.
  bool is_reread;
};

Operand describe(const View4& lines_by_depth);

struct Shape {
  int height, width, warps_across, stages;
  // The groups of warps, in one block or several, that a multiprocessor has registers for: if both
  // operands come in chunks, and if not.
  int blocks, ragged_blocks;
};

constexpr int kShapes = 5;

// Strict float32 keeps two sets of sums in registers. The largest tile takes only chunks.
constexpr std::array<Shape, kShapes> shapes(bool strict) {
  return {{{32, 32, 2, 6, 8, 5},
           {64, 64, 2, 4, strict ? 3 : 4, 3},
           {128, 32, 1, 3, strict ? 3 : 5, 3},
           {32, 128, 4, 3, strict ? 3 : 5, 3},
           {128, strict ? 64 : 128, 2, 3, 2, 0}}};
}

// Whether several groups of warps may share a block. In other tiles that would cost registers.
TNO_HOST_DEVICE constexpr bool takes_groups(int height, int width, bool strict) {
  return height == width && height <= (strict ? 32 : 64);
}

// A group's results take its ring's place once the sums are done. This gap after each of their rows
// puts neighbouring rows in other banks.
constexpr int kResultsGap = 8;

inline int group_bytes(const Shape& shape, const Tiling& tiling) {
  const int stages = std::min(tiling.part_slices / tiling.groups, shape.stages);
  return std::max(stages * (shape.height + shape.width) * kSliceBytes,
                  shape.height * (shape.width + kResultsGap) * int{sizeof(float)});
}

Plan plan_product(const Product& product, bool strict, const GpuInfo& gpu);

}  // namespace tno::matmul::portable
