// Reduce and expand for 2x2 windows.
//
// Bottleneck: memory. Each byte crosses the bus once, so what is left to win is full, coalesced
// accesses and enough of them in flight. Threads follow the memory order of the image they write,
// in either layout, with the widest access that sizes and alignment allow; the narrower it is, the
// more items a thread loads before it uses any. Coordinates cost three multiplies and shifts.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/index.h"
#include "core/launch.cuh"
#include "core/pack.cuh"
#include "core/windows.h"

namespace tno::windows {

// kLanes elements make one access to the big image.
template <class T, bool kChannels, int kLanes>
struct Shape {
  using Element = T;
  static constexpr bool kChannelsInner = kChannels;
  static constexpr int kBig = kLanes;
  static constexpr int kSmall = small_lanes(kChannels, kLanes);
  static constexpr bool kPaired = kSmall < kBig;  // One access holds both columns of its windows.

  static constexpr int kAccessBytes = kBig * sizeof(T);
  // Enough to cover 64 bytes of the big image, but at most four.
  static constexpr int kReduceItems = std::min(64 / ((kPaired ? 2 : 4) * kAccessBytes), 4);
};

// The windows of one item, as loaded.
template <class S>
class Cells {
  using T = typename S::Element;

 public:
  __device__ __forceinline__ void load(const Image& big, const Place& small) {
    const T* corner = big.at<T>({small.n, small.c, 2 * small.y, 2 * small.x});
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        packs_[row][column].load(corner + (row * big.stride.y + column * big.stride.x));
      }
    }
  }

  __device__ __forceinline__ T at(int lane, int row, int column) const {
    return S::kPaired ? packs_[row][0][2 * lane + column] : packs_[row][column % kColumns][lane];
  }

 private:
  static constexpr int kColumns = S::kPaired ? 1 : 2;
  Pack<T, S::kBig> packs_[2][kColumns];
};

// The results of neighbouring windows, from `place` on.
template <class T, class Rule, class Fold, int kLanes>
__device__ __forceinline__ void write_folds(const Plan& plan, const Place& place,
                                            const Fold (&folds)[kLanes]) {
  Pack<T, kLanes> values;
  values.fill([&](int lane) { return narrow<T>(folds[lane].value); });
  values.store(plan.small.at<T>(place));
  if constexpr (Rule::kHasPositions) {
    Pack<uint8_t, kLanes> positions;
    positions.fill([&](int lane) { return folds[lane].position; });
    if (plan.positions.data != nullptr) positions.store(plan.positions.at<uint8_t>(place));
  }
}

template <class S, class Rule>
__global__ void __launch_bounds__(kThreads) reduce_2x2_kernel(const Plan plan) {
  using T = typename S::Element;
  constexpr int kItems = S::kReduceItems;
  Place places[kItems];
  bool live[kItems];
  Cells<S> cells[kItems];
  await_previous_kernel();
  release_next_kernel();
#pragma unroll
  for (int turn = 0; turn < kItems; ++turn) {
    // Past the end a thread repeats the last item, which keeps branches from between its loads.
    const uint32_t item = (blockIdx.x * kItems + turn) * blockDim.x + threadIdx.x;
    live[turn] = item < plan.items;
    places[turn] = plan.locate<S::kChannelsInner>(min(item, plan.items - 1));
    (S::kChannelsInner ? places[turn].c : places[turn].x) *= S::kSmall;
    cells[turn].load(plan.big, places[turn]);
  }

#pragma unroll
  for (int turn = 0; turn < kItems; ++turn) {
    typename Rule::template Fold<Compute<T>> folds[S::kSmall];
#pragma unroll
    for (int lane = 0; lane < S::kSmall; ++lane) {
#pragma unroll
      for (int cell = 0; cell < 4; ++cell) {
        folds[lane].offer(widen(cells[turn].at(lane, cell / 2, cell % 2)), cell);
      }
    }
    if (live[turn]) write_folds<T, Rule>(plan, places[turn], folds);
  }
}

// A thread writes one access in each of a few rows. Every cell is written exactly once: with its
// window's value, or with kRouted only where the position points and with zero elsewhere, the odd
// last row and column included.
template <class S, bool kRouted>
__global__ void __launch_bounds__(kThreads) expand_2x2_kernel(const Plan plan) {
  using T = typename S::Element;
  constexpr int kWindows = expand_window_rows(S::kAccessBytes);
  const uint32_t item = blockIdx.x * blockDim.x + threadIdx.x;
  Place place = plan.locate<S::kChannelsInner>(item);
  (S::kChannelsInner ? place.c : place.x) *= S::kBig;
  place.y *= kWindows;
  await_previous_kernel();
  release_next_kernel();
  if (item >= plan.items) return;

  // Cells outside every window read the nearest one, which keeps branches from between the loads.
  const auto source = [&](int window) {
    return Place{place.n, place.c, min(place.y + window, plan.small_height - 1),
                 min(place.x / 2, plan.small_width - 1)};
  };
  Pack<T, S::kSmall> values[kWindows];
  Pack<uint8_t, S::kSmall> positions[kWindows];
#pragma unroll
  for (int window = 0; window < kWindows; ++window) {
    if constexpr (kRouted) positions[window].load(plan.positions.at<uint8_t>(source(window)));
  }
  if (S::kSmall > 1 && plan.gather_small) {
    const uint32_t step = S::kChannelsInner ? plan.small.stride.c : plan.small.stride.x;
#pragma unroll
    for (int window = 0; window < kWindows; ++window) {
      const T* from = plan.small.at<T>(source(window));
      values[window].fill([&](int lane) { return from[lane * step]; });
    }
  } else {
#pragma unroll
    for (int window = 0; window < kWindows; ++window) {
      values[window].load(plan.small.at<T>(source(window)));
    }
  }

  constexpr uint32_t kNowhere = 4;  // Matches no position.
  const uint32_t first_column = place.x / 2 >= plan.small_width ? kNowhere : place.x % 2;
  const auto write_rows = [&](bool near_bottom) {
    T* to = plan.big.at<T>({place.n, place.c, 2 * place.y, place.x});
#pragma unroll
    for (uint32_t row = 0; row < 2 * kWindows; ++row, to += plan.big.stride.y) {
      if (near_bottom && 2 * place.y + row >= plan.big_height) break;
      const uint32_t window = row / 2;
      const bool below = near_bottom && place.y + window >= plan.small_height;
      const uint32_t row_start = below ? kNowhere : 2 * (row % 2);
      Pack<T, S::kBig> cells;
      cells.fill([&](int lane) {
        const int small_lane = S::kPaired ? lane / 2 : lane;
        if constexpr (kRouted) {
          const uint32_t column = S::kPaired ? lane % 2 : first_column;
          if (positions[window][small_lane] != row_start + column) return T{0};
        }
        return values[window][small_lane];
      });
      cells.store(to);
    }
  };
  // Two copies, so that most threads run one with no bounds in it.
  place.y + kWindows <= plan.small_height ? write_rows(false) : write_rows(true);
}

}  // namespace tno::windows
