// Brings the operands into a form that the Hopper kernels take, and launches those.
#include "ops/matmul/repack.h"
#include "ops/matmul/tiles/kernels.h"

namespace tno::matmul {
namespace {

using namespace tiles;

// Moves the indices from `first` on out of `view`, and returns them.
View4 cut_off(View4& view, int64_t Dims4::* axis, int64_t first) {
  View4 rest = view;
  rest.data = static_cast<char*>(view.data) + first * (view.stride.*axis) * size_of(view.dtype);
  rest.size.*axis -= first;
  view.size.*axis = first;
  return rest;
}

// Moves what its tiling leaves out of `job` to one of its own, which starts on each multiprocessor
// as the first leaves it.
Job cut_off_rest(Job& job, const Tiling& tiling) {
  Job rest{job.mode, tiling, job.rows, job.columns, job.output, Ready::kAlready};
  if (const int rows = job.tiling.row_tiles * job.tiling.height; rows < job.rows.size.h) {
    rest.rows = cut_off(job.rows, &Dims4::h, rows);
    rest.output = cut_off(job.output, &Dims4::h, rows);
  } else {
    const int columns = job.tiling.column_tiles * job.tiling.width;
    rest.columns = cut_off(job.columns, &Dims4::h, columns);
    rest.output = cut_off(job.output, &Dims4::w, columns);
  }
  return rest;
}

}  // namespace

void multiply_tiles(const Product& product, const Choice& choice, bool allow_tf32,
                    const Context& context) {
  const Tiling& tiling = choice.tiling;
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
  const auto multiply = mode == Mode::kHalf ? multiply_half : multiply_float;
  if (choice.rest.jobs == 0) {
    multiply(job, context);
    return sum_parts(first, tiling.parts, product.output, context);
  }
  const Job rest = cut_off_rest(job, choice.rest);
  multiply(job, context);
  multiply(rest, context);
}

}  // namespace tno::matmul
