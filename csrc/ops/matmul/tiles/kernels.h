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
  Ready ready = Ready::kAfterPrevious;
};

void multiply_half(const Job& job, const Context& context);
void multiply_float(const Job& job, const Context& context);

}  // namespace tno::matmul::tiles
