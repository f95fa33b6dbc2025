// How a product is cut into tiles, slices and parts. Plain host code: it needs no GPU.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/portable.h"
#include "mma/corrections.h"

namespace tno::matmul::tiles {

// How the tensor cores multiply. The last two give float32 accuracy: see mma/split.cuh.
enum class Mode : uint8_t { kHalf, kTf32, kBf16Corrections, kTf32Corrections };

TNO_HOST_DEVICE constexpr bool is_split(Mode mode) {
  return mode == Mode::kBf16Corrections || mode == Mode::kTf32Corrections;
}

TNO_HOST_DEVICE constexpr Corrections corrections_of(Mode mode) {
  return mode == Mode::kBf16Corrections ? Corrections::kBf16 : Corrections::kTf32;
}

constexpr int kTileRows = 128;
// A stage holds this much of each of a tile's lines: a slice. One wgmma takes a step of it.
constexpr int kSliceBytes = 128;
constexpr int kStepBytes = 32;
constexpr int kSteps = kSliceBytes / kStepBytes;
constexpr int kRowOperandBytes = kTileRows * kSliceBytes;

TNO_HOST_DEVICE constexpr int slice_depth(Mode mode) {
  return kSliceBytes / (mode == Mode::kHalf ? 2 : 4);
}

// A split tile keeps two sets of sums in its registers.
TNO_HOST_DEVICE constexpr int max_width(Mode mode) { return is_split(mode) ? 128 : 256; }
constexpr int kWidthStep = 64;

struct Problem {
  Mode mode;
  int64_t batch, rows, columns, depth;
};

struct Tiling {
  int width;  // Of a tile: a multiple of kWidthStep columns.
  int row_tiles, column_tiles;
  int slices, part_slices, parts;
  int64_t jobs;  // One for each part of each tile.
};

// The cut that should finish soonest.
Tiling tile_product(const Problem& problem, const GpuInfo& gpu);

}  // namespace tno::matmul::tiles
