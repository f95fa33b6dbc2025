// Which operand gives the tiles their rows, and how each gets to shared memory.
#include <algorithm>

#include "ops/matmul/tiles/tiling.h"

namespace tno::matmul::tiles {
namespace {

// Whether `view` is best read row by row where it lies. Rows that start in the middle of a sector
// slow every read, which outweighs a copy once the other operand has many lines to read them for.
bool can_stay(const View4& view, int64_t other_lines) {
  constexpr int64_t kManyLines = 3072;
  const bool fills_sectors = view.stride.h * size_of(view.dtype) % kSectorBytes == 0;
  return is_loadable(view) && (fills_sectors || other_lines < kManyLines);
}

// Threads copy words more slowly than the tensor cores take them. So that can beat an aligned copy
// only for an operand that is read a few times.
bool may_go_in_words(const View4& view, int64_t other_lines) {
  constexpr int64_t kFewLines = 1024;
  const View4 ordered = runs_along_rows(view) ? view : transposed(view);
  return other_lines <= kFewLines && !is_loadable(view) && !is_loadable(transposed(view)) &&
         ordered.stride.w == 1 && moves_by(ordered, int{sizeof(uint32_t)} / size_of(view.dtype));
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

Route route_in_its_order(const View4& view, int64_t other_lines) {
  const bool stays = can_stay(view, other_lines) || can_stay(transposed(view), other_lines);
  return stays ? Route::kDirect : Route::kAligned;
}

// wgmma takes float32 columns only with their depth contiguous.
Route route_of_columns(Mode mode, const View4& columns, int64_t row_lines) {
  const int64_t readers = row_lines / 2;  // A pair of blocks reads its columns once.
  if (mode == Mode::kHalf) return route_in_its_order(columns, readers);
  if (is_split(mode)) return Route::kRepacked;
  if (can_stay(columns, readers)) return Route::kDirect;
  return runs_along_rows(columns) ? Route::kAligned : Route::kRepacked;
}

int64_t elements_written(const Roles& roles) {
  const int64_t column_copies = is_split(roles.mode) ? 2 : int{is_copy(roles.of_columns)};
  return int{is_copy(roles.of_rows)} * distinct(roles.rows).numel() +
         column_copies * distinct(roles.columns).numel();
}

}  // namespace

Roles assign_roles(const Product& product, bool allow_tf32, const Casting& casting) {
  const Mode mode = mode_of(product, allow_tf32);
  View4 rows = product.a, columns = transposed(product.b);
  if (casting.swapped) std::swap(rows, columns);
  return {
      mode, rows, columns,
      casting.rows_in_words ? Route::kInWords : route_in_its_order(rows, columns.size.h),
      casting.columns_in_words ? Route::kInWords : route_of_columns(mode, columns, rows.size.h)};
}

std::vector<Casting> castings_of(const Product& product, bool allow_tf32) {
  const Roles plain = assign_roles(product, allow_tf32, {});
  const bool a_in_words = may_go_in_words(plain.rows, product.columns());
  const bool b_in_words = may_go_in_words(plain.columns, product.rows());
  std::vector<Casting> castings{{}};
  if (a_in_words) castings.push_back({.rows_in_words = true});
  if (plain.mode == Mode::kHalf) {
    if (b_in_words) castings.push_back({.columns_in_words = true});
    if (a_in_words && b_in_words) castings.push_back({false, true, true});
    return castings;
  }
  // float32 columns need the copy engine, which rounds them. A swap may spare them a copy.
  const Roles swapped = assign_roles(product, allow_tf32, {.swapped = true});
  if (elements_written(swapped) < elements_written(plain)) castings.push_back({.swapped = true});
  if (b_in_words) castings.push_back({.swapped = true, .rows_in_words = true});
  return castings;
}

}  // namespace tno::matmul::tiles
