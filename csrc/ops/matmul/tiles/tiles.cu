// Brings the operands into a form that the Hopper kernels take, and launches those.
#include "ops/matmul/repack.h"
#include "ops/matmul/tiles/kernels.h"

namespace tno::matmul {

void multiply_tiles(const Product& product, const Tiling& tiling, bool allow_tf32,
                    const Context& context) {
  using namespace tiles;
  const auto [mode, rows, columns, of_rows, of_columns] =
      assign_roles(product, allow_tf32, tiling.casting);
  const View4 first = first_part(product.output, tiling.parts, context);
  Job job{mode, tiling, rows, columns, tiling.casting.swapped ? transposed(first) : first};
  align_operands(of_rows == Route::kAligned ? &job.rows : nullptr,
                 of_columns == Route::kAligned ? &job.columns : nullptr, context);
  if (of_columns == Route::kRepacked) {
    const Ready ready = of_rows == Route::kAligned ? Ready::kAlready : Ready::kAfterPrevious;
    job.columns = is_split(mode) ? split_copy(columns, corrections_of(mode), ready, context)
                                 : repacked(columns, ready, context);
  }
  mode == Mode::kHalf ? multiply_half(job, context) : multiply_float(job, context);
  sum_parts(first, tiling.parts, product.output, context);
}

}  // namespace tno::matmul
