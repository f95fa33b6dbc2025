// The cells that one warp keeps in registers: kRows rows, of which each lane has kColumns
// neighbouring cells.
#pragma once

#include <cstdint>

#include "ops/heat_steps/tuned/cells.cuh"
#include "ops/heat_steps/tuned/plan.h"
#include "ptx/fetch.cuh"

namespace tno::heat {

constexpr unsigned kAllLanes = 0xffffffff;

__device__ __forceinline__ int lane() { return threadIdx.x % kLanes; }

// Bit i tells whether row `first + i` lies in [begin, end).
__device__ __forceinline__ uint32_t rows_between(int64_t first, int64_t begin, int64_t end) {
  return __ballot_sync(kAllLanes, first + lane() >= begin && first + lane() < end);
}

// Bit i tells whether row `first + i` of the tall grid is an inner one.
__device__ __forceinline__ uint32_t inner_rows(int64_t first, int64_t height) {
  int64_t row = first + lane();
  if (row < 0) row = -1 - row;  // Above the first grid, any rows will do that end in a ring.
  if (row >= height) row -= height;
  if (row >= height) row %= height;  // Slow, and only for batches.
  return __ballot_sync(kAllLanes, is_inner(row, height));
}

// A row of shared memory in which the lanes take turns, kAccess cells at a time.
template <int kAccess, class F, int kColumns>
__device__ __forceinline__ void read_interleaved(const F* row, F (&values)[kColumns]) {
#pragma unroll
  for (int c = 0; c < kColumns; c += kAccess) {
    read_cells<kAccess>(row + c * kLanes + lane() * kAccess, values + c);
  }
}

template <int kAccess, class F, int kColumns>
__device__ __forceinline__ void write_interleaved(const F (&values)[kColumns], F* row) {
#pragma unroll
  for (int c = 0; c < kColumns; c += kAccess) {
    write_cells<kAccess>(values + c, row + c * kLanes + lane() * kAccess);
  }
}

// The cells of a patch that a load or store touches: a bit for each row, and a range of columns.
struct Extent {
  uint32_t rows;
  int first_column, end_column;

  __device__ __forceinline__ bool holds(int row, int column) const {
    return has_bit(rows, row) && column >= first_column && column < end_column;
  }
};

// Where the ring may cross a patch. Each cell that it may cross costs a step an instruction.
enum class Ring : uint8_t {
  kNowhere,
  kLaneEdges,  // The first and last column of any lane.
  kLaneEdgesAndRows,
  kAnywhere,
};

// Which of a lane's cells are inner ones.
template <int kColumns>
struct InnerCells {
  uint32_t columns;       // Bit 0 is for column 0.
  uint32_t upper, lower;  // 64 bits for rows,
  int shift;              // of which this one is for row -2.

  // Columns are merged before the shift, which leaves one instruction to test a cell.
  template <Ring kRing>
  __device__ __forceinline__ bool holds(int r, int c) const {
    if constexpr (kRing == Ring::kNowhere) return true;
    const bool mid_lane = kRing != Ring::kAnywhere && c > 0 && c < kColumns - 1;
    const bool in_column = mid_lane || has_bit(columns, c);
    if constexpr (kRing == Ring::kLaneEdges) return in_column;
    return has_bit(__funnelshift_r(in_column ? upper : 0, in_column ? lower : 0, shift), r + 2);
  }

  template <Ring kRing>
  __device__ __forceinline__ Mask mask(int r, int c) const {
    if constexpr (kRing == Ring::kNowhere) return {~0U};
    const bool mid_lane = kRing != Ring::kAnywhere && c > 0 && c < kColumns - 1;
    const uint32_t in_column = mid_lane ? ~0U : Mask::of_bit(columns, c).bits;
    if constexpr (kRing == Ring::kLaneEdges) return {in_column};
    return {in_column & Mask::of_bit(__funnelshift_r(upper, lower, shift), r + 2).bits};
  }
};

template <class F, int kRows, int kColumns>
class Patch {
 public:
  static constexpr int kWidth = kLanes * kColumns;
  static constexpr int kVector = kVectorBytes / sizeof(F);

  // `corner` is the patch's first cell. Cells outside the extent may get any value. Each access
  // moves kAccess cells for a lane; where that leaves gaps, the L1 cache serves the next access.
  template <int kAccess, class T>
  __device__ __forceinline__ void load(const T* corner, int64_t pitch, Extent extent) {
    const T* from = corner + lane() * kColumns;
#pragma unroll
    for (int r = 0; r < kRows; ++r, from += pitch) {
#pragma unroll
      for (int c = 0; c < kColumns; c += kAccess) {
        const bool exists = extent.holds(r, lane() * kColumns + c);
        if constexpr (std::is_same_v<T, F>) {
          if (exists) read_cells<kAccess>(from + c, &cells_[r][c]);
        } else {
          // Widened outside the condition, or each load would wait for the one before.
          Pack<T, kAccess> pack{};
          if (exists) pack.load(from + c);
#pragma unroll
          for (int i = 0; i < kAccess; ++i) cells_[r][c + i] = widen(pack[i]);
        }
      }
    }
  }

  // The pitch and the extent's columns count bytes.
  __device__ __forceinline__ static void prefetch(const char* corner, int64_t pitch,
                                                  Extent extent) {
    constexpr int kLine = 128, kLines = kWidth * sizeof(F) / kLine;
#pragma unroll
    for (int first = 0; first < kRows * kLines; first += kLanes) {
      const int r = (first + lane()) / kLines, c = lane() % kLines * kLine;
      if (r < kRows && extent.holds(r, c)) prefetch_line(corner + r * pitch + c);
    }
  }

  // No cache closes the gaps in a store, so each row is first sorted in `scratch`, shared memory.
  template <int kAccess, class T>
  __device__ __forceinline__ void store(T* corner, int64_t pitch, Extent extent, F* scratch) {
    T* to = corner + lane() * kAccess;
#pragma unroll
    for (int r = 0; r < kRows; ++r, to += pitch) {
      if constexpr (kAccess < kColumns) {
        write_cells<kColumns>(cells_[r], scratch + lane() * kColumns);
        __syncwarp();
        read_interleaved<kAccess>(scratch, cells_[r]);
        __syncwarp();
      }
#pragma unroll
      for (int c = 0; c < kColumns; c += kAccess) {
        const int column = c * kLanes + lane() * kAccess;
        if (extent.holds(r, column)) {
          store_cells<kAccess>(&cells_[r][c], to + c * kLanes);
        }
      }
    }
  }

  // Writes the two rows that the patch below needs for its next step.
  __device__ __forceinline__ void hand_down(F* below) const {
    write_interleaved<kVector>(cells_[kRows - 2], below);
    write_interleaved<kVector>(cells_[kRows - 1], below + kWidth);
  }

  // Takes a step and moves one row up the grid: row r becomes the next value of row r - 1. Going
  // from the bottom up, that overwrites only what is no longer needed. `above` holds rows -2 and
  // -1. The new last rows are handed down early, to be there long before they are waited for.
  template <Direction kDirection, Ring kRing>
  __device__ __forceinline__ void step(const F* above, F* below, InnerCells<kColumns> inner) {
    F incoming[2][kColumns] = {};
    const auto old = [&](int r, int c) { return r < 0 ? incoming[r + 2][c] : cells_[r][c]; };
    const auto is_inner_cell = [&](int r, int c) {
      if constexpr (kDirection == Direction::kForward) {
        return inner.template holds<kRing>(r, c);
      } else {
        return inner.template mask<kRing>(r, c);
      }
    };
    const auto handed = [&](int r, int c) {
      return handed_on(kDirection, old(r, c), is_inner_cell(r, c));
    };
    // The lane at either end of the warp has no neighbour there, and its cell may be the ring's.
    const auto unless_lane = [](int end, F value) {
      return handed_on(kDirection, value, kRing == Ring::kNowhere || lane() != end);
    };
#pragma unroll
    for (int r = kRows - 1; r >= 0; --r) {
      if (r == 3) {
        read_interleaved<kVector>(above, incoming[0]);
        read_interleaved<kVector>(above + kWidth, incoming[1]);
      }
      const F before = unless_lane(0, __shfl_up_sync(kAllLanes, handed(r - 1, kColumns - 1), 1));
      const F after = unless_lane(kLanes - 1, __shfl_down_sync(kAllLanes, handed(r - 1, 0), 1));
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        const F left = c > 0 ? handed(r - 1, c - 1) : before;
        const F right = c < kColumns - 1 ? handed(r - 1, c + 1) : after;
        cells_[r][c] = next_from(kDirection, {handed(r - 2, c), handed(r, c), left, right},
                                 old(r - 1, c), is_inner_cell(r - 1, c));
      }
      if (r == kRows - 2) hand_down(below);
    }
  }

 private:
  static_assert(kRows >= 4 && kColumns % kVector == 0);

  F cells_[kRows][kColumns] = {};
};

}  // namespace tno::heat
