// How resident tiles trade their halos: through copies of the tall grid in global memory, of which
// only the cells near a cut are ever touched.
//
// A flag would have to wait for the cells to land, and the cells to be read for the flag: three
// trips through the L2 cache. Here the cells announce themselves, by replacing a mark that none of
// them equals, and their sender later puts the mark back.
#pragma once

#include <cstring>

#include "ops/heat_steps/tuned/patch.cuh"
#include "ops/heat_steps/tuned/resident_plan.h"
#include "ptx/message.cuh"

namespace tno::heat {

// Trades take turns with the copies. At trade t, a tile has had its neighbours' cells of t - 1, so
// they have read its own of t - 2, and it marks those. The fence of t + 1 makes sure of the marks.
// Its cells of t + 2 follow that, and a neighbour that has them fences at t + 3, so at t + 4 it
// finds the marks or new cells.
constexpr int kCopies = 6, kMarkedAhead = kCopies - 2;

// A copy is cut into stripes this wide, which puts a lane's rows a fixed distance apart.
constexpr int kStripe = 32;

TNO_HOST_DEVICE int cells_of_copy(const ResidentPlan& plan) {
  return plan.down.size * round_up(plan.across.size, kStripe);
}

// One lane's share. `sent` and `received` have a bit for each of its rows.
template <class F, int kRows>
class Mailbox {
 public:
  __device__ __forceinline__ Mailbox(F* copies, const ResidentPlan& plan, int top, int column,
                                     uint32_t sent, uint32_t received)
      : first_(copies + (column / kStripe * plan.down.size + top) * kStripe + column % kStripe),
        copy_cells_(cells_of_copy(plan)),
        sent_(sent),
        received_(received) {}

  // Every thread of the grid calls this first.
  __device__ __forceinline__ void open() const {
#pragma unroll 1
    for (int trade = 0; trade < kCopies; ++trade) mark(trade);
    sync_grid();
  }

  // Every thread of the block calls this, with a barrier between one trade and the next.
  __device__ __forceinline__ void trade(int trade, F (&cells)[kRows][kResidentColumns]) const {
    uint4* const copy = copy_for(trade);
    for_each_message(sent_, [&](int r, int c, int place) {
      uint4 message;
      memcpy(&message, &cells[r][c], sizeof message);
      message.w = min(message.w, kMark - 1);  // From one NaN to another.
      post_message(copy + place, message);
    });
    // Both take place while the neighbours' cells are on their way.
    if (threadIdx.x < kLanes) fence_gpu();
    mark(trade + kMarkedAhead);

    uint32_t missing = received_;
    while (__any_sync(kAllLanes, missing != 0)) {
      for_each_message(missing, [&](int r, int c, int place) {
        const uint4 message = peek_message(copy + place);
        memcpy(&cells[r][c], &message, sizeof message);
      });
      uint32_t marked = 0;
      for_each_message(~0U, [&](int r, int c, int /*place*/) {
        uint4 message;
        memcpy(&message, &cells[r][c], sizeof message);
        marked |= uint32_t{message.w == kMark} << r;
      });
      missing &= marked;
    }
  }

 private:
  static constexpr uint32_t kMark = ~0U;  // In a message's last word.
  static constexpr int kVector = Vector<F>::kSize;

  __device__ __forceinline__ uint4* copy_for(int trade) const {
    return reinterpret_cast<uint4*>(first_ + trade % kCopies * copy_cells_);
  }

  // Calls body(row, first column, place in a copy).
  template <class Body>
  __device__ __forceinline__ static void for_each_message(uint32_t rows, const Body& body) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int c = 0; c < kResidentColumns; c += kVector) {
        if (has_bit(rows, r)) body(r, c, (r * kStripe + c) / kVector);
      }
    }
  }

  __device__ __forceinline__ void mark(int trade) const {
    uint4* const copy = copy_for(trade);
    for_each_message(sent_, [&](int /*r*/, int /*c*/, int place) {
      post_message(copy + place, {kMark, kMark, kMark, kMark});
    });
  }

  F* first_;
  int copy_cells_;
  uint32_t sent_, received_;
};

}  // namespace tno::heat
