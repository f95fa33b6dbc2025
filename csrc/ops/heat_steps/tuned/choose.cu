// Which tuned kernel takes a pass, and in what tiles.
#include <algorithm>
#include <cmath>
#include <optional>

#include "ops/heat_steps/tuned/kernels.h"
#include "ops/heat_steps/tuned/plan.h"

namespace tno::heat {
namespace {

// The most steps in a pass of small tiles that are cut from larger grids.
constexpr int kDeepSmallTiles = 16;

// Tiles that store this much each, or nothing if a block cannot hold one.
std::optional<SmallTiles> tiles_storing(const Grids& grids, int steps, int64_t rows,
                                        int64_t columns, int piece_rows, const GpuInfo& gpu) {
  const int margin = columns == grids.width && rows % grids.height == 0 ? 0 : steps;
  const int64_t across = std::min(columns + 2 * margin, grids.width);
  const int64_t pieces = ceil_div(rows + 2 * margin, piece_rows);
  if (rows < 1 || across * pieces > most_threads(piece_rows)) return {};
  const SmallTiles tiles{steps,
                         margin,
                         static_cast<int>(rows),
                         static_cast<int>(columns),
                         static_cast<int>(across),
                         static_cast<int>(pieces),
                         piece_rows};
  if (tiles.shared_bytes(grids.dtype) > gpu.shared_bytes_per_block) return {};
  return tiles;
}

// For so few cells that each multiprocessor gets at most one tile, where the time of a step counts.
std::optional<SmallTiles> for_few_cells(const Grids& grids, int steps, const GpuInfo& gpu) {
  const int64_t rows = ceil_div(grids.count, gpu.multiprocessors) * grids.height;
  const auto whole = tiles_storing(grids, steps, rows, grids.width, kShortPiece, gpu);
  // For few steps the margins are thin, and worth putting idle multiprocessors to use.
  if (whole && (steps > kFewSteps || 2 * grids.count > gpu.multiprocessors)) return whole;

  const double side = std::sqrt(static_cast<double>(grids.cells()) / gpu.multiprocessors);
  const int64_t strips = std::clamp<int64_t>(std::llround(static_cast<double>(grids.width) / side),
                                             1, gpu.multiprocessors);
  const int64_t bands = gpu.multiprocessors / strips;
  const auto cut = tiles_storing(grids, steps, ceil_div(grids.rows(), bands),
                                 ceil_div(grids.width, strips), kShortPiece, gpu);
  return cut ? cut : whole;
}

// Over few steps, two such tiles for each multiprocessor still beat the walk's long start.
std::optional<SmallTiles> for_few_steps(const Grids& grids, int steps, GpuInfo gpu) {
  gpu.multiprocessors *= 2;
  return steps <= kFewSteps ? for_few_cells(grids, steps, gpu) : std::nullopt;
}

// For many grids, or tall ones, that would fill less than half of the walk's narrower tile.
std::optional<SmallTiles> for_narrow_grids(const Grids& grids, int steps, const GpuInfo& gpu) {
  constexpr int kWidest = 64, kUsualThreads = 128;
  if (grids.width > kWidest) return {};
  const int64_t usual_rows = kUsualThreads / grids.width * kLongPiece;
  const int64_t whole_rows = std::max<int64_t>(usual_rows / grids.height, 1) * grids.height;
  if (auto whole = tiles_storing(grids, steps, whole_rows, grids.width, kLongPiece, gpu)) {
    return whole;
  }

  constexpr int64_t kRowsPerStep = 7;  // The margins then take little more than a quarter.
  const int64_t rows = round_up(std::max(usual_rows, kRowsPerStep * steps), kLongPiece);
  return tiles_storing(grids, steps, rows - 2 * steps, grids.width, kLongPiece, gpu);
}

}  // namespace

bool try_tuned_at_once(const Pass& pass, int64_t steps, const Context& context) {
  if (steps <= kFewSteps) return false;
  // Small tiles are faster where few cells make the time of a step count, or lanes would be idle.
  constexpr int kNarrowest = 48;
  if (pass.width < kNarrowest || for_few_cells(pass, kDeepSmallTiles, context.gpu)) return false;
  // A cooperative launch cannot overlap the kernel before it, so it has to replace a few others.
  const int depth = tuned_depth(pass, steps, context.gpu);
  return steps > 2 * std::min(depth, kMostSteps) && try_resident_steps(pass, steps, context);
}

int tuned_depth(const Grids& grids, int64_t steps, const GpuInfo& gpu) {
  for (const auto tiles_for : {for_few_cells, for_narrow_grids}) {
    for (const int most : {kLongestLaunch, kDeepSmallTiles, 12, 8, 4}) {
      const auto depth = static_cast<int>(std::min<int64_t>(most, steps));
      if (tiles_for(grids, depth, gpu)) return depth;
    }
  }
  return walk_depth(grids, steps, gpu);
}

void tuned_steps(const Pass& pass, int steps, const Context& context) {
  if (const auto tiles = for_few_cells(pass, steps, context.gpu)) {
    return small_steps(pass, *tiles, context);
  }
  if (steps == 1 && pass.from_type == pass.to_type && fits_skewed_step(pass)) {
    const int64_t row_bytes = pass.width * size_of(pass.from_type);
    const bool is_aligned = is_vector_aligned(pass.from) && row_bytes % kVectorBytes == 0;
    return is_aligned ? aligned_step(pass, context) : skewed_step(pass, context);
  }
  if (const auto tiles = for_narrow_grids(pass, steps, context.gpu)) {
    return small_steps(pass, *tiles, context);
  }
  if (const auto tiles = for_few_steps(pass, steps, context.gpu)) {
    return small_steps(pass, *tiles, context);
  }
  walk_steps(pass, steps, context);
}

}  // namespace tno::heat
