// Reduce and expand for windows of any size.
//
// Bottleneck: memory, once coordinates are cheap. They cost a few multiplies and shifts here, for a
// whole window or a column of one, where the naive kernels divide 64-bit numbers for every element.
#pragma once

#include <cstdint>
#include <utility>

#include "core/windows_2x2.cuh"

namespace tno::windows {

// A thread takes the windows of kLanes neighbouring channels, or else one window. Its neighbours'
// loads share its cache lines.
template <class T, int kLanes, class Rule>
__global__ void __launch_bounds__(kThreads) reduce_any_kernel(const Plan plan) {
  constexpr int kInFlight = 9;  // One trip for 3x3, and few idle loads for 4x4, 5x5 or 6x6.
  const uint32_t item = blockIdx.x * blockDim.x + threadIdx.x;
  Place place = plan.channels_inner ? plan.locate<true>(item) : plan.locate<false>(item);
  place.c *= kLanes;
  await_previous_kernel();
  release_next_kernel();
  if (item >= plan.items) return;

  const T* corner =
      plan.big.at<T>({place.n, place.c, place.y * plan.window_height, place.x * plan.window_width});
  typename Rule::template Fold<Compute<T>> folds[kLanes];
  // split(cell) leaves the cell's row, and returns its column.
  const auto take_trip = [&](uint32_t first, uint32_t cells, const auto& split) {
    Pack<T, kLanes> packs[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      uint32_t row = min(first + i, cells - 1);
      const uint32_t column = split(row);
      packs[i].load(corner + (row * plan.big.stride.y + column * plan.big.stride.x));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if (first + i < cells) folds[lane].offer(widen(packs[i][lane]), first + i);
      }
    }
  };
  if (plan.window_height == 3 && plan.window_width == 3) {
    // With constants, the most common of these windows needs no divisions or bounds.
    static_assert(kInFlight >= 3 * 3);
    take_trip(0, 3 * 3, [](uint32_t& cell) { return std::exchange(cell, cell / 3) % 3; });
  } else {
    const uint32_t cells = plan.window_height * plan.window_width;
    for (uint32_t first = 0; first < cells; first += kInFlight) {
      take_trip(first, cells, [&](uint32_t& cell) { return plan.window_columns.split(cell); });
    }
  }
  write_folds<T, Rule>(plan, place, folds);
}

// A thread writes one access in each row of a window. With kRouted a cell gets its window's value
// only if the position points to it, and otherwise zero, as do the cells outside every window.
template <class T, int kLanes, bool kRouted>
__global__ void __launch_bounds__(kThreads) expand_any_kernel(const Plan plan) {
  const uint32_t item = blockIdx.x * blockDim.x + threadIdx.x;
  Place place = plan.channels_inner ? plan.locate<true>(item) : plan.locate<false>(item);
  (plan.channels_inner ? place.c : place.x) *= kLanes;
  await_previous_kernel();
  release_next_kernel();
  if (item >= plan.items) return;

  constexpr uint32_t kNowhere = 1U << 30;  // The start of no row.
  T values[kLanes];
  uint32_t row_starts[kLanes];  // If the winner is in this column, its position less the column.
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    Place source = place;
    (plan.channels_inner ? source.c : source.x) += lane;
    const uint32_t column = plan.window_columns.split(source.x);
    const bool outside = source.x >= plan.small_width || source.y >= plan.small_height;
    source.x = min(source.x, plan.small_width - 1);
    source.y = min(source.y, plan.small_height - 1);
    values[lane] = *plan.small.at<T>(source);
    if constexpr (kRouted) {
      row_starts[lane] = *plan.positions.at<uint8_t>(source) - (outside ? kNowhere : column);
    }
  }

  place.y *= plan.window_height;
  T* to = plan.big.at<T>(place);
  const uint32_t rows = min(plan.window_height, plan.big_height - place.y);
#pragma unroll 1
  for (uint32_t row = 0; row < rows; ++row, to += plan.big.stride.y) {
    Pack<T, kLanes> cells;
    cells.fill([&](int lane) {
      return kRouted && row_starts[lane] != row * plan.window_width ? T{0} : values[lane];
    });
    cells.store_global(to);
  }
}

}  // namespace tno::windows
