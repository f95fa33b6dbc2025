// The tuned kernels, among which choose.cu picks.
#pragma once

#include <cstdint>

#include "ops/heat_steps/formula.h"

namespace tno::heat {

// The most steps in one launch: few enough for a display's watchdog.
constexpr int kLongestLaunch = 1 << 16;

// One step, from and to the same type. The first needs rows of whole, aligned vectors.
void aligned_step(const Pass& pass, const Context& context);
bool fits_skewed_step(const Grids& grids);
void skewed_step(const Pass& pass, const Context& context);

// Any grids.
int walk_depth(const Grids& grids, int64_t steps, const GpuInfo& gpu);
void walk_steps(const Pass& pass, int steps, const Context& context);

// False if the grids do not fit in the GPU's registers.
bool try_resident_steps(const Pass& pass, int64_t steps, const Context& context);

// The rows of a thread in a small tile. Being odd, they put its neighbours in other banks.
constexpr int kShortPiece = 3, kLongPiece = 15;

constexpr int most_threads(int piece_rows) { return piece_rows == kLongPiece ? 512 : 1024; }

// The batch is taken as one tall grid, since no cell reads across a ring.
struct SmallTiles {
  int steps;
  int margin;  // The cells at each cut edge that a block does not store.
  int stored_rows, stored_columns;
  int columns, pieces;  // The threads across and down.
  int piece_rows;

  int threads() const { return columns * pieces; }
  int shared_bytes(DType dtype) const { return 2 * threads() * piece_rows * size_of(dtype); }
};

void small_steps(const Pass& pass, const SmallTiles& tiles, const Context& context);

}  // namespace tno::heat
