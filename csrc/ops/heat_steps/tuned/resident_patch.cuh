// A warp's patch that keeps its place in the grid from step to step.
#pragma once

#include "ops/heat_steps/tuned/patch.cuh"
#include "ops/heat_steps/tuned/resident_plan.h"

namespace tno::heat {

// Some of a lane's cells: those whose row and column both have their bit set.
struct CellBits {
  uint32_t rows, columns;

  __device__ __forceinline__ bool holds(int r, int c) const {
    return has_bit(has_bit(columns, c) ? rows : 0, r);
  }
};

template <class F, Direction kDirection, int kRows>
class ResidentPatch {
  static constexpr int kColumns = kResidentColumns, kVector = Vector<F>::kSize;
  using Cells = F[kRows][kColumns];

 public:
  // Whether the ring keeps to the first and last rows and columns, where it costs next to nothing.
  __device__ __forceinline__ static bool has_inner_middle(CellBits inner) {
    constexpr uint32_t kMiddleRows = (1U << (kRows - 1)) - 2;
    constexpr uint32_t kMiddleColumns = (1U << (kColumns - 1)) - 2;
    return (~inner.rows & kMiddleRows) == 0 && (~inner.columns & kMiddleColumns) == 0;
  }

  // These two go cell by cell, which suits any alignment, since they run only once.
  template <class T>
  __device__ __forceinline__ void load(const T* from, int pitch, CellBits which) {
    T loaded[kRows][kColumns];
    for_each_cell(
        [&](int r, int c) { loaded[r][c] = which.holds(r, c) ? (from + r * pitch)[c] : T{}; });
    for_each_cell([&](int r, int c) { cells_[r][c] = widen(loaded[r][c]); });
  }

  template <class T>
  __device__ __forceinline__ void store(T* to, int pitch, CellBits which) const {
    for_each_cell([&](int r, int c) {
      if (which.holds(r, c)) (to + r * pitch)[c] = narrow<T>(cells_[r][c]);
    });
  }

  // All warps of the block call this alike. Each shows its first and last rows in `rim`, two rows
  // of shared memory between those of its neighbours, or by turns in another such, `spare` further
  // on. After every `period` steps, trade(number, cells) renews the halo.
  template <bool kInnerMiddle, class Trade>
  __device__ __forceinline__ void take_steps(int steps, int period, CellBits inner, F* rim,
                                             int spare, const Trade& trade) {
    const auto is_inner_cell = [&](int r, int c) {
      if constexpr (!kInnerMiddle) return inner.holds(r, c);
      const bool in_row = (r > 0 && r < kRows - 1) || has_bit(inner.rows, r);
      const bool in_column = (c > 0 && c < kColumns - 1) || has_bit(inner.columns, c);
      return in_row && in_column;
    };
    // In the adjoint the ring hands nothing on. With zeros in its place the inner cells take
    // forward steps, while the ring gathers its share on the side.
    Cells ring;
    for_each_cell([&](int r, int c) {
      ring[r][c] = cells_[r][c];
      cells_[r][c] = handed_on(kDirection, cells_[r][c], is_inner_cell(r, c));
    });
    for (int number = 0;; ++number) {
      show(rim);
#pragma unroll 1
      for (int to_go = min(steps, period); to_go > 0; --to_go) {
        for_each_sum(rim, [&](int r, int c, F sum) {
          ring[r][c] = next_from_sum(kDirection, sum, ring[r][c], false);
          cells_[r][c] = next_from_sum(Direction::kForward, sum, cells_[r][c], is_inner_cell(r, c));
        });
        rim += spare;
        spare = -spare;
        show(rim);
      }
      if (steps <= period) break;
      steps -= period;
      trade(number, cells_);
    }
    if constexpr (kDirection == Direction::kAdjoint) {
      for_each_cell([&](int r, int c) {
        cells_[r][c] = pick(is_inner_cell(r, c), cells_[r][c], ring[r][c]);
      });
    }
  }

 private:
  template <class Body>
  __device__ __forceinline__ static void for_each_cell(const Body& body) {
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) body(i / kColumns, i % kColumns);
  }

  __device__ __forceinline__ void show(F* rim) const {
    write_interleaved<kVector>(cells_[0], rim);
    write_interleaved<kVector>(cells_[kRows - 1], rim + kResidentWidth);
    __syncthreads();
  }

  // Calls use(r, c, the sum of that cell's neighbours), once no other sum needs the cell. So each
  // cell can keep its register, and a cell of the ring just skips the step's last instruction.
  template <class Use>
  __device__ __forceinline__ void for_each_sum(const F* rim, const Use& use) {
    F above[kColumns], below[kColumns];
    read_interleaved<kVector>(rim - kResidentWidth, above);
    read_interleaved<kVector>(rim + 2 * kResidentWidth, below);
    Cells sums;
    const auto add_up_and_down = [&](int r) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        sums[r][c] =
            (r > 0 ? cells_[r - 1] : above)[c] + (r < kRows - 1 ? cells_[r + 1] : below)[c];
      }
    };
    // The lane at either end of the warp has no neighbour there, which the adjoint's ring notices.
    const auto plus_unless_lane = [](int end, F sum, F value) {
      return pick(kDirection == Direction::kForward || lane() != end, sum + value, sum);
    };
    add_up_and_down(0);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r + 1 < kRows) add_up_and_down(r + 1);
      const F before = __shfl_up_sync(kAllLanes, cells_[r][kColumns - 1], 1);
      const F after = __shfl_down_sync(kAllLanes, cells_[r][0], 1);
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        F& sum = sums[r][c];
        sum = c > 0 ? sum + cells_[r][c - 1] : plus_unless_lane(0, sum, before);
        sum = c < kColumns - 1 ? sum + cells_[r][c + 1] : plus_unless_lane(kLanes - 1, sum, after);
      }
#pragma unroll
      for (int c = 0; c < kColumns; ++c) use(r, c, sums[r][c]);
    }
  }

  Cells cells_;
};

}  // namespace tno::heat
