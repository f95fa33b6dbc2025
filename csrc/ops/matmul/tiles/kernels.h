// The launchers behind multiply_tiles.
#pragma once

#include "ops/matmul/tiles/tiling.h"
#include "ops/matmul/tuned.h"

namespace tno::matmul::tiles {

// output = rows * transposed(columns). Both operands are lines by depth, in a layout that the copy
// engine takes. In float32 the depth of `columns` is contiguous, and `output` may be transposed.
struct Job {
  Mode mode;
  Tiling tiling;
  View4 rows, columns;
  View4 output;  // The first part.
};

// Whether the copy engine can take a view row by row.
inline bool is_loadable(const View4& view) {
  return has_aligned_rows(view) && (view.size.h == 1 || view.stride.h != 0);
}

void multiply_half(const Job& job, const Context& context);
void multiply_float(const Job& job, const Context& context);

// Without the repeats of a broadcast.
inline View4 distinct(View4 view) {
  if (view.stride.n == 0) view.size.n = 1;
  if (view.stride.c == 0) view.size.c = 1;
  return view;
}

// A loadable copy. Split, each slice of a line becomes two: its high parts, then its corrections.
View4 repacked(const View4& view, Mode mode, const Context& context);

}  // namespace tno::matmul::tiles
