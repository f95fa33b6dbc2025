// How long the Hopper kernels should take over a product: see ../estimate.h.
#pragma once

#include <algorithm>

#include "ops/matmul/tiles/tiling.h"

namespace tno::matmul::tiles {

inline bool is_in_squares(const View4& view, Route route) {
  return route != Route::kRepacked && !runs_along_rows(view);
}

// The copy engine takes a line of a box in one piece only if that fills a cache line.
inline double time_per_line(const View4& view, Route route) {
  constexpr double kAligned = 9.9e-4;
  constexpr double kOnSector = 1.4e-3;
  constexpr double kOffSector = 2.4e-3;
  constexpr double kShortInDepth = 2.1e-3;
  constexpr double kShort = 1.1e-3;
  const bool along = runs_along_rows(view);
  if ((along ? view.size.w : view.size.h) * size_of(view.dtype) < kSliceBytes) {
    return along ? kShortInDepth : kShort;
  }
  if (is_copy(route)) return kAligned;
  const int64_t pitch = std::max(view.stride.h, view.stride.w) * size_of(view.dtype);
  if (pitch % kSliceBytes == 0) return kAligned;
  return pitch % kSectorBytes == 0 ? kOnSector : kOffSector;
}

class Estimate {
 public:
  Estimate(const Product& product, const Roles& roles, const GpuInfo& gpu)
      : product_(product), roles_(roles), gpu_(gpu), copying_time_(copying_time()) {}

  double operator()(const Tiling& tiling, const Tiling& rest = {}) const {
    constexpr double kLaunch = 2.2;
    constexpr double kPairLaunch = 0.19;
    constexpr double kRestLaunch = 2.5;
    constexpr double kRestSlowdown = 1.1;
    const double busy =
        busy_time(tiling) + (rest.jobs == 0 ? 0 : kRestLaunch + kRestSlowdown * busy_time(rest));
    return kLaunch + (blocks_per_tile(tiling) - 1) * kPairLaunch + copying_time_ +
           overlapped(busy, streaming_time(tiling)) + summing_time(product_, tiling);
  }

  double busy_time(const Tiling& tiling) const {
    constexpr double kPerTile = 0.014;
    constexpr double kPerTinyTile = 0.16;
    const int slots = gpu_.multiprocessors / blocks_per_tile(tiling);
    const double job = kPerTile + tiling.part_slices * slice_time(tiling) +
                       store_time(tiling) * rows_per_block(tiling) / kTileRows;
    return static_cast<double>(ceil_div(tiling.jobs, slots)) *
           (job + (tiling.height < kTileRows ? kPerTinyTile : 0));
  }

 private:
  int planes() const { return is_split(roles_.mode) ? 2 : 1; }

  double copying_time() const {
    constexpr double kRepackLaunch = 1.4;
    constexpr double kSecondLaunch = 0.98;
    constexpr double kPerRepackedByte = 2.6e-7;
    const auto aligned = [](const View4& view, Route route) {
      return route == Route::kAligned ? padded_bytes_of(view) : 0;
    };
    const double aligning = aligning_time(aligned(roles_.rows, roles_.of_rows) +
                                          aligned(roles_.columns, roles_.of_columns));
    if (roles_.of_columns != Route::kRepacked) return aligning;
    const double bytes = (1 + planes()) * padded_bytes_of(roles_.columns, kBandRows, kSliceBytes);
    return aligning + (aligning == 0 ? kRepackLaunch : kSecondLaunch) + kPerRepackedByte * bytes;
  }

  // From DRAM, for which small stages keep too few bytes in flight, and from the L2 cache.
  double streaming_time(const Tiling& tiling) const {
    constexpr double kMemory = 0.9;
    constexpr double kLinesInFlight = 1.8;
    const auto lines =
        static_cast<double>(std::min<int64_t>(roles_.rows.size.h, rows_per_block(tiling)) +
                            std::min<int64_t>(roles_.columns.size.h, tiling.width));
    constexpr double kPerCachedLine = 8.0e-6;
    const double cached =
        kPerCachedLine * lines * static_cast<double>(tiling.jobs) * tiling.part_slices;
    return overlapped((kMemory + kLinesInFlight / lines) * memory_time(product_), cached) +
           seams_time(product_, seams(tiling));
  }

  double seams(const Tiling& tiling) const {
    constexpr double kInOneRun = 0.17;
    constexpr double kPerTransposedValue = 0.017;
    if (tiling.casting.swapped)
      return kPerTransposedValue * static_cast<double>(product_.columns());
    if (tiling.overlap > 0) return 1;
    return tiling.column_tiles > 1 ? tiling.column_tiles : kInOneRun;
  }

  double loading_time(const View4& view, Route route, double lines) const {
    constexpr double kPerSliceInWords = 0.15;
    constexpr double kPerLineInWords = 5.7e-3;
    constexpr double kBesideSplitting = 1.7;
    const double whole_boxes = std::max<double>(lines, slice_depth(roles_.mode));
    if (route != Route::kInWords) {
      return (is_in_squares(view, route) ? whole_boxes : lines) * time_per_line(view, route);
    }
    return (kPerSliceInWords + kPerLineInWords * whole_boxes) *
           (is_split(roles_.mode) ? kBesideSplitting : 1);
  }

  double slice_time(const Tiling& tiling) const {
    constexpr double kPerHalfSlice = 0.077;
    constexpr double kPerFloatSlice = 0.21;
    constexpr double kPerSplitSlice = 0.3;
    constexpr double kPerColumn = 2.3e-3;
    const Mode mode = roles_.mode;
    constexpr double kTf32Products = 0.82;
    constexpr double kProductsWithTf32 = 2.4;
    constexpr double kProductsWithBf16 = 2.5;
    const double products = mode == Mode::kHalf              ? 1
                            : mode == Mode::kTf32            ? kTf32Products
                            : mode == Mode::kTf32Corrections ? kProductsWithTf32
                                                             : kProductsWithBf16;
    const double overhead = mode == Mode::kHalf ? kPerHalfSlice
                            : is_split(mode)    ? kPerSplitSlice
                                                : kPerFloatSlice;
    constexpr double kSharedLoad = 0.49;
    const auto rows =
        static_cast<double>(std::min<int64_t>(roles_.rows.size.h, rows_per_block(tiling)));
    const auto columns =
        static_cast<double>(std::min<int64_t>(roles_.columns.size.h, tiling.width));
    // Square boxes of overlapping tiles start in the middle of a cache line.
    constexpr double kStraddling = 1.1;
    const bool straddles = tiling.overlap > 0 && is_in_squares(roles_.columns, roles_.of_columns);
    const double loads = loading_time(roles_.rows, roles_.of_rows, rows) +
                         planes() * loading_time(roles_.columns, roles_.of_columns, columns) *
                             (straddles ? kStraddling : 1) *
                             (blocks_per_tile(tiling) == 1 ? 1 : kSharedLoad);
    constexpr double kOneWarpgroup = 0.52;
    const double multiplying = overhead + kPerColumn * products * tiling.width *
                                              (tiling.height < kTileRows ? kOneWarpgroup : 1);
    return overlapped(multiplying, loads);
  }

  double store_time(const Tiling& tiling) const {
    constexpr double kPerBoxColumn = 3.7e-3;
    constexpr double kPerRaggedColumn = 8.6e-3;
    constexpr double kPerRaggedFloatColumn = 0.013;
    constexpr double kPerTransposedColumn = 7.3e-3;
    constexpr double kPerRaggedTransposedColumn = 0.021;
    const auto columns =
        static_cast<double>(std::min<int64_t>(roles_.columns.size.h, tiling.width));
    const bool is_aligned = has_aligned_rows(product_.output);
    if (tiling.casting.swapped) {
      return columns * (is_aligned ? kPerTransposedColumn : kPerRaggedTransposedColumn);
    }
    const bool is_float = roles_.mode != Mode::kHalf || tiling.parts > 1;
    if (!is_aligned || tiling.overlap > 0) {
      constexpr double kPerRaggedTile = 0.098;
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
  double copying_time_;
};

}  // namespace tno::matmul::tiles
