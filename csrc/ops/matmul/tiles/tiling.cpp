#include "ops/matmul/tiles/tiling.h"

#include <algorithm>

#include "ops/matmul/tiles/estimate.h"

namespace tno::matmul::tiles {
namespace {

// A last wave that would leave many multiprocessors idle is better cut off, and cut smaller.
Plan plan_with_rest(const Extent& whole, const Tiling& tiling, Mode mode, const Estimate& estimate,
                    const GpuInfo& gpu) {
  constexpr int kManyWaves = 8, kFewSlices = 8;
  const int slots = gpu.multiprocessors / blocks_per_tile(tiling);
  const int64_t waves = tiling.jobs / slots, last = tiling.jobs % slots;
  Plan best;
  if (whole.batch > 1 || whole.slices < kFewSlices || tiling.parts > 1 || tiling.overlap > 0 ||
      waves == 0 || waves > kManyWaves || last == 0 || 3 * last > 2 * slots) {
    return best;
  }
  const auto consider = [&](int64_t Extent::* side, int64_t length) {
    if (length == 0) return;
    Extent most = whole, left = whole;
    most.*side = length;
    left.*side -= length;
    Tiling first = cut(most, tiling.height, tiling.width, whole.slices);
    first.casting = tiling.casting;
    for (int height = least_height(mode); height <= kTileRows; height *= 2) {
      for (int width = kWidthStep; width <= std::min(tiling.width, kTileRows);
           width += kWidthStep) {
        Tiling rest = cut(left, height, width, whole.slices);
        rest.casting = tiling.casting;
        best.consider({first, estimate(first, rest), rest});
      }
    }
  };
  consider(&Extent::rows, waves * slots / tiling.column_tiles * tiling.height);
  consider(&Extent::columns, waves * slots / tiling.row_tiles * tiling.width);
  return best;
}

Plan plan_casting(const Product& product, const Casting& casting, const Roles& roles,
                  const GpuInfo& gpu) {
  Extent extent = extent_of(product);
  if (casting.swapped) std::swap(extent.rows, extent.columns);
  const Estimate estimate(product, roles, gpu);
  const int sector = kSectorBytes / size_of(product.output.dtype);
  // A split tile starts where a band of its columns does, and is too slow to need a pair.
  const bool is_plain = !is_split(roles.mode);
  const bool may_overlap = is_plain && !casting.swapped && extent.columns % sector != 0;
  // Only a GPU with many multiprocessors can outrun its L2 cache.
  constexpr int kManyMultiprocessors = 64;
  const bool may_pair = is_plain && extent.rows > kTileRows &&
                        gpu.multiprocessors >= kManyMultiprocessors && !casting.rows_in_words &&
                        !casting.columns_in_words;
  Plan best;
  const auto consider = [&](int height, int width, int64_t parts, int overlap = 0) {
    Tiling tiling = cut(extent, height, width, ceil_div(extent.slices, parts), overlap);
    tiling.casting = casting;
    best.consider({tiling, estimate(tiling)});
    if (width > kWidthStep)
      best.consider(plan_with_rest(extent, tiling, roles.mode, estimate, gpu));
  };
  for (int width = kWidthStep; width <= max_width(roles.mode); width += kWidthStep) {
    const int64_t tiles = cut(extent, kTileRows, width, extent.slices).jobs;
    consider(kTileRows, width, 1);
    // Parts are cut to fill whole waves of blocks. Beyond a few, the last wave hardly matters.
    constexpr int kMaxWavesOfParts = 4;
    for (int64_t waves = 1; waves <= kMaxWavesOfParts; ++waves) {
      const int64_t parts = waves * gpu.multiprocessors / tiles;
      if (parts > 1) consider(kTileRows, width, parts);
      if (parts >= extent.slices) break;
    }
    const bool pairs = may_pair && width > kWidthStep;
    if (pairs) consider(2 * kTileRows, width, std::max<int64_t>(gpu.multiprocessors / tiles, 1));
    if (least_height(roles.mode) < kTileRows &&
        (tiles < gpu.multiprocessors || extent.rows < kTileRows)) {
      const int64_t low_tiles = cut(extent, kTileRows / 2, width, extent.slices).jobs;
      consider(kTileRows / 2, width, 1);
      if (const int64_t parts = gpu.multiprocessors / low_tiles; parts > 1) {
        consider(kTileRows / 2, width, parts);
      }
    }
    if (width >= extent.columns) break;
    if (may_overlap) consider(kTileRows, width, 1, sector);
    if (may_overlap && pairs) consider(2 * kTileRows, width, 1, sector);
  }
  return best;
}

}  // namespace

Plan plan_product(const Product& product, bool allow_tf32, const GpuInfo& gpu) {
  Plan best;
  for (const Casting& casting : castings_of(product, allow_tf32)) {
    best.consider(plan_casting(product, casting, assign_roles(product, allow_tf32, casting), gpu));
  }
  return best;
}

}  // namespace tno::matmul::tiles
