// How a pass of many steps is cut up among blocks.
//
// The batch is taken as one tall grid, since no cell reads across a ring. It is cut into strips as
// wide as a tile, and the strips into segments. A block walks down one segment, tile by tile. Each
// step spoils one more cell on each cut side, so strips and segments overlap by that much.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/heat_steps/formula.h"

namespace tno::heat {

constexpr int kLanes = 32;
// Beyond this, the margins cost more than the trips through memory that they save.
constexpr int kMostSteps = 20;
// Up to this, a pass takes less time for its steps than to start, load and store.
constexpr int kFewSteps = 8;

// What a block holds at a time: a patch for each warp, one above the other.
template <class F, int Rows, int Columns, int Warps, int Resident>
struct TileOf {
  using Value = F;
  static constexpr int kRows = Rows, kColumns = Columns;  // Of one lane.
  static constexpr int kWarps = Warps, kThreads = Warps * kLanes;
  static constexpr int kResident = Resident;  // Blocks on each multiprocessor.
  static constexpr int kHeight = Warps * Rows, kWidth = kLanes * Columns;

  // A scratch row for each warp, and the queues of pairs of rows between the warps.
  static constexpr int shared_bytes(int steps) {
    return (kWarps + 2 * (2 * kWarps + steps)) * kWidth * static_cast<int>(sizeof(F));
  }
};

struct Plan {
  int steps;
  int margin;  // The columns on each cut side of a strip that it does not store.
  int64_t strips, segments;
  int64_t segment_rows;  // The rows that a segment stores.
  double cost;           // The work of the busiest multiprocessor, in updates of a cell.

  int64_t blocks() const { return strips * segments; }
};

// Makes as many segments as fit in `waves` full loads of the GPU, each a whole number of tiles.
template <class Tile>
Plan make_plan(const Grids& grids, int steps, const GpuInfo& gpu, int waves) {
  Plan plan{steps, round_up(steps, kVectorBytes / size_of(grids.dtype)), 1, 1, 1, 0};
  if (grids.width > Tile::kWidth) {
    plan.strips += ceil_div(grids.width - Tile::kWidth, Tile::kWidth - 2 * plan.margin);
  }
  const int64_t wave = gpu.multiprocessors * Tile::kResident;
  const int64_t share = ceil_div(grids.rows(), std::max<int64_t>(waves * wave / plan.strips, 1));
  const int64_t rows_walked = round_up(share + 2 * steps, Tile::kHeight);
  plan.segment_rows = rows_walked - 2 * steps;
  plan.segments = ceil_div(grids.rows(), plan.segment_rows);
  constexpr int kStepsToLoadAndStore = 7;
  const int64_t turns = ceil_div(plan.blocks(), wave) * Tile::kResident;
  plan.cost =
      static_cast<double>(turns * rows_walked * Tile::kWidth) * (steps + kStepsToLoadAndStore);
  return plan;
}

// Memory is fastest when the running blocks all work on one band of the grid. For few steps that is
// worth the overlap of short segments, though less so where 16-bit cells leave half the time.
template <class Tile>
Plan banded_plan(const Pass& pass, int steps, const GpuInfo& gpu) {
  const int rows_per_step = size_of(pass.from_type) == 2 ? 24 : 8;
  Plan plan = make_plan<Tile>(pass, steps, gpu, 1);
  const int rows_walked = round_up(rows_per_step * steps, Tile::kHeight);
  plan.segment_rows = std::min<int64_t>(plan.segment_rows, rows_walked - 2 * steps);
  plan.segments = ceil_div(pass.rows(), plan.segment_rows);
  return plan;
}

// One wave has the least overlap, but a very wide grid may leave much of it empty.
template <class Tile>
Plan best_plan(const Grids& grids, int steps, const GpuInfo& gpu) {
  const Plan one = make_plan<Tile>(grids, steps, gpu, 1);
  const Plan several = make_plan<Tile>(grids, steps, gpu, 4);
  return several.cost < one.cost ? several : one;
}

}  // namespace tno::heat
