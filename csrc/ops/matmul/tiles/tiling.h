// How a product reaches the Hopper kernels. Plain host code: it needs no GPU.
#pragma once

#include <cstdint>
#include <vector>

#include "core/context.h"
#include "core/portable.h"
#include "mma/corrections.h"
#include "ops/matmul/estimate.h"

namespace tno::matmul::tiles {

// How the tensor cores multiply. The last two give float32 accuracy: see mma/split.cuh.
enum class Mode : uint8_t { kHalf, kTf32, kBf16Corrections, kTf32Corrections };

TNO_HOST_DEVICE constexpr bool is_split(Mode mode) {
  return mode == Mode::kBf16Corrections || mode == Mode::kTf32Corrections;
}

TNO_HOST_DEVICE constexpr Corrections corrections_of(Mode mode) {
  return mode == Mode::kBf16Corrections ? Corrections::kBf16 : Corrections::kTf32;
}

// Of one block. A tiling twice as high is for pairs of blocks, which share their loads of columns.
// One half as high spreads a small 16-bit product over more multiprocessors.
constexpr int kTileRows = 128;

inline int blocks_per_tile(const Tiling& tiling) { return ceil_div(tiling.height, kTileRows); }
inline int rows_per_block(const Tiling& tiling) { return std::min(tiling.height, kTileRows); }

constexpr int least_height(Mode mode) { return mode == Mode::kHalf ? kTileRows / 2 : kTileRows; }

// One wgmma takes a step of a slice.
constexpr int kStepBytes = 32;
constexpr int kSteps = kSliceBytes / kStepBytes;
constexpr int kRowOperandBytes = kTileRows * kSliceBytes;

TNO_HOST_DEVICE constexpr int slice_depth(Mode mode) {
  return kSliceBytes / (mode == Mode::kHalf ? 2 : 4);
}

// A split tile keeps two sets of sums in its registers.
TNO_HOST_DEVICE constexpr int max_width(Mode mode) { return is_split(mode) ? 128 : 256; }
constexpr int kWidthStep = 64;

// Whether the copy engine can take a view row by row.
inline bool is_loadable(const View4& view) {
  return has_aligned_rows(view) && (view.size.h == 1 || view.stride.h != 0);
}

// How an operand gets to shared memory.
enum class Route : uint8_t {
  kDirect,    // By the copy engine, from where it lies.
  kInWords,   // By threads, from where it lies.
  kAligned,   // By the copy engine, from a copy in the same order.
  kRepacked,  // Likewise, from a copy that is transposed or split.
};

constexpr bool is_copy(Route route) { return route >= Route::kAligned; }

// The operands as lines by depth.
struct Roles {
  Mode mode;
  View4 rows, columns;
  Route of_rows, of_columns;
};

Roles assign_roles(const Product& product, bool allow_tf32, const Casting& casting);

// Those that are possible, and worth weighing.
std::vector<Casting> castings_of(const Product& product, bool allow_tf32);

// The cut that should finish soonest.
Plan plan_product(const Product& product, bool allow_tf32, const GpuInfo& gpu);

}  // namespace tno::matmul::tiles
