// One block's walk down its segment.
#pragma once

#include <cstdint>

#include "core/launch.cuh"
#include "ops/heat_steps/tuned/patch.cuh"

namespace tno::heat {

// One end of a circular queue in shared memory. The block's barriers keep the two ends apart.
template <int kSlot>
struct QueueEnd {
  int begin, end, at;

  __device__ __forceinline__ void advance() { at = at + kSlot == end ? begin : at + kSlot; }
};

// kAligned promises that rows are aligned for kVector cells, and that the grid ends where a lane
// does.
template <class Tile, Direction kDirection, bool kAligned>
__device__ __forceinline__ void walk(const Pass& pass, const Plan& plan) {
  using F = typename Tile::Value;
  using Cells = Patch<F, Tile::kRows, Tile::kColumns>;
  constexpr int kWidth = Tile::kWidth, kSlot = 2 * kWidth;
  constexpr int kAccess = kAligned ? Cells::kVector : 1;
  static_assert(Tile::kRows + 2 <= 32 && kMostSteps <= 32, "rows are described by 32-bit masks");
  // By way of a shuffle, the compiler knows that all lanes have the same number.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kLanes, 0), steps = plan.steps;

  // The last strip ends with the grid, which puts the ring in the last column of a lane.
  const unsigned strips = plan.strips, strip = blockIdx.x % strips;
  const bool is_first = strip == 0, is_last = strip == strips - 1;
  const int columns = min(pass.width, int64_t{kWidth});
  const int64_t nominal_left = int64_t{strip} * (kWidth - 2 * plan.margin);
  const int64_t left = is_last ? pass.width - columns : nominal_left;
  const int first_stored = is_first ? 0 : static_cast<int>(nominal_left - left) + plan.margin;
  const int end_stored = is_last ? columns : kWidth - plan.margin;
  uint32_t inner_columns = 0;
#pragma unroll
  for (int c = 0; c < Tile::kColumns; ++c) {
    const int column = lane() * Tile::kColumns + c;
    const bool inner = (column > 0 || !is_first) && (column < columns - 1 || !is_last);
    inner_columns |= uint32_t{inner} << c;
  }

  // Each warp reads from its own queue and writes to the next one's. The last warp writes to the
  // first's, which reads it one tile later, so that queue is `steps` slots longer.
  F* const shared = reinterpret_cast<F*>(dynamic_shared_memory());
  F* const scratch = shared + warp * kWidth;
  const auto queue_of = [&](int reader, int lead) {
    const int begin = Tile::kWarps * kWidth + (reader == 0 ? 0 : steps + 2 * reader) * kSlot;
    const int slots = reader == 0 ? steps + 2 : 2;
    return QueueEnd<kSlot>{begin, begin + slots * kSlot, begin + lead * kSlot};
  };
  auto above = queue_of(warp, 0);
  auto below = warp == Tile::kWarps - 1 ? queue_of(0, steps) : queue_of(warp + 1, 0);

  const int64_t first_row = blockIdx.x / strips * plan.segment_rows;
  const int64_t end_row = min(first_row + plan.segment_rows, pass.rows());
  await_previous_kernel();
  release_next_kernel();

  Cells cells;
  for (int64_t tile = first_row - steps; tile < end_row + steps; tile += Tile::kHeight) {
    const int64_t top = tile + warp * Tile::kRows, final_top = top - steps;
    const int64_t end_read = min(end_row + steps, pass.rows());
    with_stored_type<F>(pass.from_type, [&]<class T>(T) {
      cells.template load<kAccess>(static_cast<const T*>(pass.from) + top * pass.width + left,
                                   pass.width, {rows_between(top, 0, end_read), 0, columns});
    });
    const uint32_t upper = inner_rows(final_top - 1, pass.height);
    const uint32_t lower = inner_rows(final_top - 1 + kLanes, pass.height);
    cells.hand_down(shared + below.at);

    // A block on its own has no other to hide its wait for memory, unless that is busy anyway.
    constexpr int kStepsOfBusyMemory = 5;
    if (Tile::kResident == 1 && steps > kStepsOfBusyMemory) {
      const int64_t next = top + Tile::kHeight;
      const int size = size_of(pass.from_type);
      Cells::prefetch(static_cast<const char*>(pass.from) + (next * pass.width + left) * size,
                      pass.width * size, {rows_between(next, 0, end_read), 0, columns * size});
    }

    const auto take_steps = [&]<Ring kRing>() {
#pragma unroll 1
      for (int to_go = steps - 1; to_go >= 0; --to_go) {
        below.advance();
        __barrier_sync(0);  // Unlike __syncthreads, it lets warps be in different copies of a loop.
        const InnerCells<Tile::kColumns> inner{inner_columns, upper, lower, to_go};
        cells.template step<kDirection, kRing>(shared + above.at, shared + below.at, inner);
        above.advance();
      }
    };
    const uint64_t ring_rows = ~(uint64_t{lower} << 32 | upper);
    // Over all its steps, the patch reads the first kRows + steps + 1 of those rows.
    const bool meets_ring_row = ring_rows << (63 - Tile::kRows - steps) != 0;
    // The first case only pays where the time that it saves goes to another block.
    if (Tile::kResident > 1 && !meets_ring_row && !is_first && !is_last) {
      take_steps.template operator()<Ring::kNowhere>();
    } else if (!meets_ring_row && (kAligned || columns % Tile::kColumns == 0)) {
      take_steps.template operator()<Ring::kLaneEdges>();
    } else {
      take_steps.template operator()<kAligned ? Ring::kLaneEdgesAndRows : Ring::kAnywhere>();
    }

    with_stored_type<F>(pass.to_type, [&]<class T>(T) {
      cells.template store<kAccess>(
          static_cast<T*>(pass.to) + final_top * pass.width + left, pass.width,
          {rows_between(final_top, first_row, end_row), first_stored, end_stored}, scratch);
    });
  }
}

}  // namespace tno::heat
