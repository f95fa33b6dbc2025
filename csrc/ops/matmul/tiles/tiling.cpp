#include "ops/matmul/tiles/tiling.h"

#include <algorithm>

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

bool is_copy(Route route) { return route == Route::kAligned || route == Route::kRepacked; }

int64_t elements_written(const Roles& roles) {
  const int64_t column_copies = is_split(roles.mode) ? 2 : int{is_copy(roles.of_columns)};
  return int{is_copy(roles.of_rows)} * distinct(roles.rows).numel() +
         column_copies * distinct(roles.columns).numel();
}

// The copy engine takes a line of a box in one piece only if that fills a cache line.
double time_per_line(const View4& view, Route route) {
  constexpr double kAligned = 1.3e-3;
  constexpr double kOnSector = 1.1e-3;
  constexpr double kOffSector = 2.5e-3;
  constexpr double kShort = 2.8e-3;
  if ((runs_along_rows(view) ? view.size.w : view.size.h) * size_of(view.dtype) < kSliceBytes)
    return kShort;
  if (is_copy(route)) return kAligned;
  const int64_t pitch = std::max(view.stride.h, view.stride.w) * size_of(view.dtype);
  if (pitch % kSliceBytes == 0) return kAligned;
  return pitch % kSectorBytes == 0 ? kOnSector : kOffSector;
}

class Estimate {
 public:
  Estimate(const Product& product, const Roles& roles, const GpuInfo& gpu)
      : product_(product), roles_(roles), gpu_(gpu) {}

  double operator()(const Tiling& tiling) const {
    constexpr double kLaunch = 2.1;
    constexpr double kPairLaunch = 0.33;
    constexpr double kPerTile = 0.2;
    const int blocks = blocks_per_tile(tiling);
    const double job = kPerTile + tiling.part_slices * slice_time(tiling) +
                       store_time(tiling) * rows_per_block(tiling) / kTileRows;
    const auto turns = static_cast<double>(ceil_div(tiling.jobs, gpu_.multiprocessors / blocks));
    return kLaunch + (blocks - 1) * kPairLaunch + copying_time() +
           overlapped(turns * job, memory_time(product_) + seams_time(product_, seams(tiling))) +
           summing_time(product_, tiling);
  }

 private:
  int planes() const { return is_split(roles_.mode) ? 2 : 1; }

  double copying_time() const {
    constexpr double kRepackLaunch = 1.6;
    constexpr double kSecondLaunch = 0.61;
    constexpr double kPerRepackedByte = 2.3e-7;
    const auto aligned = [](const View4& view, Route route) {
      return route == Route::kAligned ? padded_bytes_of(view) : 0;
    };
    const double aligning = aligning_time(aligned(roles_.rows, roles_.of_rows) +
                                          aligned(roles_.columns, roles_.of_columns));
    if (roles_.of_columns != Route::kRepacked) return aligning;
    const double bytes = (1 + planes()) * padded_bytes_of(roles_.columns, kBandRows, kSliceBytes);
    return aligning + (aligning == 0 ? kRepackLaunch : kSecondLaunch) + kPerRepackedByte * bytes;
  }

  double seams(const Tiling& tiling) const {
    constexpr double kInOneRun = 0.11;
    constexpr double kPerTransposedValue = 0.031;
    if (tiling.casting.swapped)
      return kPerTransposedValue * static_cast<double>(product_.columns());
    if (tiling.overlap > 0) return 1;
    return tiling.column_tiles > 1 ? tiling.column_tiles : kInOneRun;
  }

  double loading_time(const View4& view, Route route, double lines) const {
    constexpr double kPerSliceInWords = 0.27;
    constexpr double kPerLineInWords = 4.3e-3;
    constexpr double kBesideSplitting = 1.5;
    if (route != Route::kInWords) return lines * time_per_line(view, route);
    const double whole_boxes = std::max<double>(lines, slice_depth(roles_.mode));
    return (kPerSliceInWords + kPerLineInWords * whole_boxes) *
           (is_split(roles_.mode) ? kBesideSplitting : 1);
  }

  double slice_time(const Tiling& tiling) const {
    constexpr double kPerHalfSlice = 0.1;
    constexpr double kPerFloatSlice = 0.17;
    constexpr double kPerSplitSlice = 0.26;
    constexpr double kPerColumn = 1.9e-3;
    const Mode mode = roles_.mode;
    const int products = mode == Mode::kTf32Corrections ? 3 : planes();
    const double overhead = mode == Mode::kHalf ? kPerHalfSlice
                            : is_split(mode)    ? kPerSplitSlice
                                                : kPerFloatSlice;
    constexpr double kSharedLoad = 0.43;
    const auto rows =
        static_cast<double>(std::min<int64_t>(roles_.rows.size.h, rows_per_block(tiling)));
    const auto columns =
        static_cast<double>(std::min<int64_t>(roles_.columns.size.h, tiling.width));
    const double loads = loading_time(roles_.rows, roles_.of_rows, rows) +
                         planes() * loading_time(roles_.columns, roles_.of_columns, columns) *
                             (blocks_per_tile(tiling) == 1 ? 1 : kSharedLoad);
    constexpr double kPairSlowdown = 1;
    constexpr double kOneWarpgroup = 0.78;
    const double multiplying = overhead + kPerColumn * products * tiling.width *
                                              (tiling.height < kTileRows ? kOneWarpgroup : 1);
    return overlapped(multiplying * (blocks_per_tile(tiling) == 1 ? 1 : kPairSlowdown), loads);
  }

  double store_time(const Tiling& tiling) const {
    constexpr double kPerBoxColumn = 2.4e-3;
    constexpr double kPerRaggedColumn = 5.1e-3;
    constexpr double kPerRaggedFloatColumn = 9.9e-3;
    constexpr double kPerTransposedColumn = 6.2e-3;
    constexpr double kPerRaggedTransposedColumn = 0.023;
    const auto columns =
        static_cast<double>(std::min<int64_t>(roles_.columns.size.h, tiling.width));
    const bool is_aligned = has_aligned_rows(product_.output);
    if (tiling.casting.swapped) {
      return columns * (is_aligned ? kPerTransposedColumn : kPerRaggedTransposedColumn);
    }
    const bool is_float = roles_.mode != Mode::kHalf || tiling.parts > 1;
    if (!is_aligned || tiling.overlap > 0) {
      constexpr double kPerRaggedTile = 0.72;
      return kPerRaggedTile + tiling.width * (is_float ? kPerRaggedFloatColumn : kPerRaggedColumn);
    }
    constexpr double kPerStraddlingColumn = 3.7e-3;
    const bool fills_lines = product_.columns() * size_of(product_.output.dtype) % kSliceBytes == 0;
    return std::max<double>(columns, kWidthStep) * (1 + int{is_float}) *
           (fills_lines ? kPerBoxColumn : kPerStraddlingColumn);
  }

  const Product& product_;
  const Roles& roles_;
  const GpuInfo& gpu_;
};

Plan plan_casting(const Product& product, const Casting& casting, const Roles& roles,
                  const GpuInfo& gpu) {
  Extent extent = extent_of(product);
  if (casting.swapped) std::swap(extent.rows, extent.columns);
  const Estimate estimate(product, roles, gpu);
  const int sector = kSectorBytes / size_of(product.output.dtype);
  const bool may_overlap = !casting.swapped && extent.columns % sector != 0;
  // Only a GPU with many multiprocessors can outrun its L2 cache.
  constexpr int kManyMultiprocessors = 64;
  const bool may_pair = extent.rows > kTileRows && gpu.multiprocessors >= kManyMultiprocessors &&
                        !casting.rows_in_words && !casting.columns_in_words;
  Plan best;
  const auto consider = [&](int height, int width, int64_t parts, int overlap = 0) {
    Tiling tiling = cut(extent, height, width, ceil_div(extent.slices, parts), overlap);
    tiling.casting = casting;
    best.consider({tiling, estimate(tiling)});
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
    if (may_pair) consider(2 * kTileRows, width, std::max<int64_t>(gpu.multiprocessors / tiles, 1));
    if (roles.mode == Mode::kHalf && (tiles < gpu.multiprocessors || extent.rows < kTileRows)) {
      const int64_t low_tiles = cut(extent, kTileRows / 2, width, extent.slices).jobs;
      consider(kTileRows / 2, width, 1);
      if (const int64_t parts = gpu.multiprocessors / low_tiles; parts > 1) {
        consider(kTileRows / 2, width, parts);
      }
    }
    if (width >= extent.columns) break;
    if (may_overlap) consider(kTileRows, width, 1, sector);
    if (may_overlap && may_pair) consider(2 * kTileRows, width, 1, sector);
  }
  return best;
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

Plan plan_product(const Product& product, bool allow_tf32, const GpuInfo& gpu) {
  Plan best;
  for (const Casting& casting : castings_of(product, allow_tf32)) {
    best.consider(plan_casting(product, casting, assign_roles(product, allow_tf32, casting), gpu));
  }
  return best;
}

}  // namespace tno::matmul::tiles
