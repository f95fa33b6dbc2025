// Brings the operands into a form that the tensor-core kernels take, copying as little as it can.
#include <algorithm>

#include "ops/matmul/tiles/kernels.h"

namespace tno::matmul {
namespace {

using namespace tiles;

// Whether `view` is best read row by row where it lies. Rows that start in the middle of a sector
// slow every read, which outweighs a copy once the other operand has many lines to read them for.
bool can_stay(const View4& view, const View4& other) {
  constexpr int kSectorBytes = 32;
  constexpr int64_t kManyLines = 2048;
  const bool fills_sectors = view.stride.h * size_of(view.dtype) % kSectorBytes == 0;
  return is_loadable(view) && (fills_sectors || other.size.h < kManyLines);
}

bool can_stay_either_way(const View4& view, const View4& other) {
  return can_stay(view, other) || can_stay(transposed(view), other);
}

View4 loadable_either_way(const View4& view, const View4& other, const Context& context) {
  if (can_stay_either_way(view, other)) return view;
  const Mode unsplit = view.dtype == DType::kFloat32 ? Mode::kTf32 : Mode::kHalf;
  if (view.stride.w <= view.stride.h) return repacked(view, unsplit, context);
  return transposed(repacked(transposed(view), unsplit, context));
}

Mode mode_of(const Product& product, bool allow_tf32) {
  if (product.a.dtype != DType::kFloat32) return Mode::kHalf;
  if (allow_tf32) return Mode::kTf32;
  // From this depth on, a plain float32 sum errs about as much as bfloat16 corrections do. A
  // skinny product waits for memory, and gains little from them.
  constexpr int64_t kLongSum = 1024;
  const bool is_skinny = std::min(product.rows(), product.columns()) <= kWidthStep;
  return product.depth() < kLongSum || is_skinny ? Mode::kTf32Corrections : Mode::kBf16Corrections;
}

// The elements to write first, if float32 operands take these roles.
int64_t copying_for(const View4& rows, const View4& columns, Mode mode) {
  const int64_t row_copies = can_stay_either_way(rows, columns) ? 0 : 1;
  const int64_t column_copies = is_split(mode) ? 2 : can_stay(columns, rows) ? 0 : 1;
  return row_copies * distinct(rows).numel() + column_copies * distinct(columns).numel();
}

}  // namespace

void multiply_tiles(const Product& product, bool allow_tf32, const Context& context) {
  const Mode mode = mode_of(product, allow_tf32);
  View4 rows = product.a, columns = transposed(product.b);
  const bool swapped =
      mode != Mode::kHalf && copying_for(columns, rows, mode) < copying_for(rows, columns, mode);
  if (swapped) std::swap(rows, columns);

  const Tiling tiling = tile_product(
      {mode, product.batch(), rows.size.h, columns.size.h, product.depth()}, context.gpu);
  const View4 first = first_part(product.output, tiling.parts, context);
  Job job{mode, tiling, loadable_either_way(rows, columns, context), columns,
          swapped ? transposed(first) : first};
  if (mode == Mode::kHalf) {
    job.columns = loadable_either_way(columns, rows, context);
    multiply_half(job, context);
  } else {
    if (is_split(mode) || !can_stay(columns, rows)) job.columns = repacked(columns, mode, context);
    multiply_float(job, context);
  }
  sum_parts(first, tiling.parts, product.output, context);
}

}  // namespace tno::matmul
