// How grids that fit in the GPU's registers are cut into tiles, one for each multiprocessor.
//
// The batch is taken as one tall grid, since no cell reads across a ring. A tile owns a rectangle
// of it, and also holds a halo on each cut side, of which each step spoils one more cell.
#pragma once

#include <algorithm>
#include <optional>

#include "ops/heat_steps/tuned/plan.h"

namespace tno::heat {

// A tile is one warp wide, with a patch for each warp, one above the other.
constexpr int kResidentColumns = 4, kResidentWidth = kLanes * kResidentColumns;
constexpr int kSchedulers = 4;  // Each gets the same number of warps.

struct Span {
  int begin, end;

  TNO_HOST_DEVICE bool holds(int position) const { return position >= begin && position < end; }
};

// One side of the tall grid, cut into overlapping pieces.
struct Cuts {
  int size, halo;
  int stride, pieces;

  static Cuts of(int size, int piece, int halo) {
    const int stride = piece - 2 * halo;
    return {size, halo, stride, 1 + ceil_div(std::max(size - piece, 0), stride)};
  }

  // What piece `index` owns, grown by `halos` on each cut side.
  TNO_HOST_DEVICE Span span(int index, int halos) const {
    return {index == 0 ? 0 : index * stride + halo - halos * halo,
            index == pieces - 1 ? size : (index + 1) * stride + halo + halos * halo};
  }
};

struct ResidentPlan {
  Cuts down, across;
  int warps;
  int period;  // The steps between trades.
  int cycles;

  int tiles() const { return down.pieces * across.pieces; }
};

// Roughly what a step takes, fitted on an H100.
inline int cycles_of(const ResidentPlan& plan, int patch_rows, DType dtype) {
  const int words = size_of(dtype) / static_cast<int>(sizeof(float));
  const int instructions = words * (18 * patch_rows + 20) * plan.warps / kSchedulers;
  const int stalls = plan.warps == kSchedulers ? 180 : 110;  // A second warp fills some of them.
  const int trade = 1100 + 14 * plan.warps * patch_rows;
  return instructions + stalls + trade / plan.period;
}

// The fastest plan with patches of this many rows, if any fits.
inline std::optional<ResidentPlan> plan_resident(const Grids& grids, int patch_rows, int most_warps,
                                                 const GpuInfo& gpu) {
  const int64_t room = int64_t{gpu.multiprocessors} * most_warps * patch_rows * kResidentWidth;
  if (grids.cells() > room) return {};
  const int rows = static_cast<int>(grids.rows()), width = static_cast<int>(grids.width);
  const int height = static_cast<int>(grids.height);
  std::optional<ResidentPlan> best;
  for (int warps = kSchedulers; warps <= most_warps; warps += kSchedulers) {
    const int tile_rows = warps * patch_rows;
    const auto consider = [&](Cuts down, int period) {
      ResidentPlan plan{down, Cuts::of(width, kResidentWidth, period), warps, period, 0};
      if (int64_t{down.pieces} * plan.across.pieces > gpu.multiprocessors) return;
      if (down.halo == 0 && plan.across.pieces == 1) plan.period = INT32_MAX;  // No trades.
      plan.cycles = cycles_of(plan, patch_rows, grids.dtype);
      if (!best || plan.cycles < best->cycles) best = plan;
    };
    for (const int period : {4, 8, 12, 16}) {
      // Tiles of whole grids need no halo above or below.
      if (height <= tile_rows) consider(Cuts::of(rows, tile_rows / height * height, 0), period);
      // A halo must not reach past the next tile.
      if (3 * period <= tile_rows) consider(Cuts::of(rows, tile_rows, period), period);
    }
  }
  return best;
}

}  // namespace tno::heat
