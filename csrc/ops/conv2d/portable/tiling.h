// How the portable products are cut into blocks. Plain host code: it needs no GPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/context.h"
#include "core/portable.h"
#include "mma/warp_step.h"

namespace tno::conv2d::portable {

using warp_product::kDepthBytes;
using warp_product::kThreads;

constexpr int kRows = 128;
constexpr int kStages = 3;
constexpr int kFewestColumns = 16;

// Strict float32 keeps two sets of sums in registers.
constexpr int most_columns(bool strict) { return strict ? 64 : 128; }

constexpr int blocks_at_once(int columns, bool strict) {
  if (columns == most_columns(strict)) return 2;
  return columns == kFewestColumns ? 4 : 3;
}

// `copies` independent products, each of `columns` columns and `steps` steps.
struct Products {
  int64_t copies, row_tiles, columns, steps;
  bool strict;
};

struct Tiling {
  int columns;
  int splits;  // Of the steps, among blocks.
};

// The busiest multiprocessor's time, in units of one step of one column.
inline double cost_of(const Products& work, const Tiling& tiling, const GpuInfo& gpu) {
  constexpr double kStartCost = 200, kStoreCostPerColumn = 8;
  const double row_cost = work.strict ? 12 : 64, scale = work.strict ? 3 : 1;
  const int64_t blocks =
      work.copies * work.row_tiles * ceil_div(work.columns, tiling.columns) * tiling.splits;
  const int64_t share = ceil_div(blocks, gpu.multiprocessors);
  // The last blocks have fewer beside them to hide their waits.
  const int at_once = blocks_at_once(tiling.columns, work.strict);
  const double turns = static_cast<double>(share + round_up(share, at_once)) / 2;
  const auto steps = static_cast<double>(ceil_div(work.steps, tiling.splits));
  return turns * (steps * scale * (tiling.columns + row_cost) + kStartCost +
                  kStoreCostPerColumn * tiling.columns);
}

inline Tiling choose_convolve_tiling(const Products& work, const GpuInfo& gpu) {
  constexpr int kMostSplits = 64;
  constexpr double kJoinCost = 900, kJoinCostPerColumn = 3;
  Tiling best{};
  double least = 0;
  for (int columns = kFewestColumns; columns <= most_columns(work.strict); columns *= 2) {
    const int64_t tiles = work.copies * work.row_tiles * ceil_div(work.columns, columns);
    const int64_t most =
        tiles > gpu.multiprocessors ? 1 : std::min<int64_t>(kMostSplits, work.steps);
    for (int splits = 1; splits <= most; splits += ceil_div(splits, 4)) {
      const double cost = cost_of(work, {columns, splits}, gpu) +
                          (splits == 1 ? 0 : kJoinCost + kJoinCostPerColumn * columns * splits);
      if (best.columns != 0 && cost >= least) continue;
      best = {columns, splits};
      least = cost;
    }
  }
  return best;
}

inline Tiling choose_correlate_tiling(const Products& work, const GpuInfo& gpu) {
  // Keeps the rounding errors of a block's float32 sums below those of strict float32's products.
  constexpr int kMostStrictSteps = 256;
  const int64_t fewest_splits = work.strict ? ceil_div(work.steps, kMostStrictSteps) : 1;
  constexpr int kMostTurns = 8;
  Tiling best{};
  double least = 0;
  for (int columns = kFewestColumns; columns <= most_columns(work.strict); columns *= 2) {
    const int64_t tiles = work.copies * work.row_tiles * ceil_div(work.columns, columns);
    const int64_t fewest_turns = ceil_div(tiles * fewest_splits, gpu.multiprocessors);
    for (int extra = 0; extra < kMostTurns; ++extra) {
      const int64_t splits = (fewest_turns + extra) * gpu.multiprocessors / tiles;
      const Tiling tiling{columns, static_cast<int>(std::clamp<int64_t>(splits, 1, work.steps))};
      const double cost = cost_of(work, tiling, gpu);
      if (best.columns != 0 && cost >= least) continue;
      best = tiling;
      least = cost;
    }
  }
  return best;
}

}  // namespace tno::conv2d::portable
