#include "ops/matmul/tiles/tiling.h"

#include <algorithm>
#include <limits>

namespace tno::matmul::tiles {
namespace {

Tiling cut(const Problem& problem, int width, int64_t wanted_parts) {
  Tiling tiling{};
  tiling.width = width;
  tiling.row_tiles = static_cast<int>(ceil_div(problem.rows, kTileRows));
  tiling.column_tiles = static_cast<int>(ceil_div(problem.columns, width));
  tiling.slices = static_cast<int>(ceil_div(problem.depth, slice_depth(problem.mode)));
  tiling.part_slices = static_cast<int>(ceil_div(tiling.slices, wanted_parts));
  tiling.parts = ceil_div(tiling.slices, tiling.part_slices);
  tiling.jobs = problem.batch * tiling.row_tiles * tiling.column_tiles * tiling.parts;
  return tiling;
}

// In cycles of an H100.
double estimate(const Problem& problem, const Tiling& tiling, const GpuInfo& gpu) {
  constexpr double kSliceOverhead = 250;
  constexpr double kSliceCyclesPerColumn = 3.5;
  constexpr double kTileOverhead = 500;
  constexpr double kStoreCyclesPerColumn = 16;
  constexpr double kMemoryBytesPerCycle = 1750;
  constexpr double kSumOverhead = 2500;
  constexpr double kSummedPerCycle = 300;
  const int products = problem.mode == Mode::kTf32Corrections ? 3 : 1 + is_split(problem.mode);
  const double slice = kSliceOverhead + kSliceCyclesPerColumn * products * tiling.width;
  const double job =
      tiling.part_slices * slice + kTileOverhead + kStoreCyclesPerColumn * tiling.width;
  const int64_t bytes =
      problem.batch * (problem.rows + problem.columns) * tiling.slices * kSliceBytes;
  const double cycles =
      std::max(static_cast<double>(ceil_div(tiling.jobs, gpu.multiprocessors)) * job,
               static_cast<double>(bytes) / kMemoryBytesPerCycle);
  if (tiling.parts == 1) return cycles;
  const int64_t summed = problem.batch * problem.rows * problem.columns * tiling.parts;
  return cycles + kSumOverhead + static_cast<double>(summed) / kSummedPerCycle;
}

}  // namespace

Tiling tile_product(const Problem& problem, const GpuInfo& gpu) {
  // Parts are cut to fill whole waves of blocks. Beyond a few, the last wave hardly matters.
  constexpr int kMaxWavesOfParts = 4;
  Tiling best{};
  double least = std::numeric_limits<double>::infinity();
  for (int width = max_width(problem.mode); width > 0; width -= kWidthStep) {
    const int64_t tiles = cut(problem, width, 1).jobs;
    for (int64_t waves = 0; waves <= kMaxWavesOfParts; ++waves) {
      const Tiling tiling =
          cut(problem, width, std::max<int64_t>(waves * gpu.multiprocessors / tiles, 1));
      const double cycles = estimate(problem, tiling, gpu);
      if (cycles >= least) continue;
      least = cycles;
      best = tiling;
    }
  }
  return best;
}

}  // namespace tno::matmul::tiles
