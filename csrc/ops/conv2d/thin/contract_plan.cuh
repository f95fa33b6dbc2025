// How contract cuts up its work and its shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/context.h"
#include "ops/conv2d/thin/odometer.h"
#include "ops/conv2d/thin/operand.cuh"
#include "ops/conv2d/thin/pass.h"

namespace tno::conv2d::thin {

constexpr int kWarpColumns = 8;
constexpr int kChunkBytes = 4 * kVectorBytes;  // Of one pixel's channels.

// The rows of the wide image that a warp multiplies together, and the outputs that they make.
template <int Kernel, bool Upsample, bool Pooled = false>
struct Band {
  static constexpr int kKernel = Kernel;
  static constexpr bool kPooled = Pooled;
  static constexpr int kScale = Upsample ? 2 : 1;
  // Behind an upsample, the taps of either kernel size fall on 3 x 3 wide pixels.
  static constexpr int kOverlap = Upsample ? 2 : Kernel - 1;
  static constexpr int kRows = 8;
  static constexpr int kWideRows = kRows + kOverlap;
  static constexpr int kOutputRows = kRows * kScale;
  // Eight warps keep enough bytes in flight, and twelve hide a 5x5 kernel's longer products or the
  // undoing of a pool. Registers allow no more, and a second block on a multiprocessor only for the
  // plain 3x3 outside strict float32.
  static constexpr int kMostWarps = (Kernel == 5) != Pooled && !Upsample ? 12 : 8;
  static constexpr int kMostBlocks = Kernel == 3 && !Upsample && !Pooled ? 2 : 1;
  // A product has 16 rows, one for each thin channel and tap column. A 5x5 kernel's fourth channel
  // does not fit, and is left to a second slice of the grid.
  static constexpr int kChannels = std::min(16 / Kernel, kMaxThinChannels);
  // In shared memory, a spare row keeps the sums of neighbouring terms in different banks.
  static constexpr int kTermSums = (kOutputRows + 1) * kWarpColumns;
  // A term's weights for one chunk and all tap rows, and a gap to the same end.
  static constexpr int kTermBytes = Kernel * kChunkBytes + kVectorBytes;
  static constexpr int kRowBytes = kWarpColumns * kChunkBytes;
  // Behind a pool, a stage holds the windows that the rows fall in: their gradients, their outputs
  // and their positions, which take at most half the room.
  static constexpr int kStoredRows = Pooled ? kWideRows / 2 + 1 : kWideRows;
  static constexpr int kPlaneBytes = kStoredRows * kRowBytes;
  static constexpr int kStageBytes = Pooled ? 2 * kPlaneBytes + kPlaneBytes / 2 : kPlaneBytes;

  // The wide row or column that an output meets through a tap.
  static TNO_HOST_DEVICE constexpr int source(int output, int tap) {
    return (output + tap + (Upsample && Kernel == 3 ? 1 : 0)) / kScale;
  }
};

// The padded bands of all images lie side by side, as one long run of columns. A block takes a tile
// of that run in each round. Its warps share out the tile's columns, and then the chunks of
// channels.
struct ContractPlan {
  using Column = Odometer<2>::Reading;

  static constexpr int kStages = 2;

  int width;  // Of the output, before any upsample.
  int pad_top, pad_left;
  Odometer<2> columns;  // The digits are column and band.
  int tile_outputs;     // The tile's first columns. The others overlap the next tile.
  int blocks, slices, rounds;

  Divisor team_size;  // A team of warps spans the tile, and takes one chunk in each step.
  int teams;
  int steps, resident_steps;  // In all, and whose weights fit in shared memory.
  Divisor thin_channels;
  int loaders;  // The threads that load each thin channel's weights.

  int warp_sums;                               // In floats.
  int filter_start, sums_start, shared_bytes;  // The warps' pixel streams come first.

  TNO_HOST_DEVICE int threads() const { return teams * team_size.value() * kLanes; }
};

template <class B>
ContractPlan plan_contract(const Pass& pass, const GpuInfo& gpu) {
  const bool upsample = pass.fusion.upsample;
  const Dims4& size = upsample ? pass.wide.size : pass.thin.size;
  const auto thin_channels = static_cast<int>(pass.thin.size.c);
  ContractPlan plan{};
  plan.width = static_cast<int>(size.w);
  plan.pad_top = upsample ? 1 : pass.pad_top;
  plan.pad_left = upsample ? 1 : pass.pad_left;
  plan.columns = {{Divisor(size.w + B::kOverlap), Divisor(ceil_div(size.h, B::kRows))}, {}};
  plan.slices = ceil_div(thin_channels, B::kChannels);
  plan.thin_channels = Divisor(thin_channels);
  const int terms = std::min(thin_channels, B::kChannels) * B::kKernel;
  plan.warp_sums = round_up(terms * B::kTermSums, kLanes);

  const auto chunks =
      static_cast<int>(ceil_div(pass.wide.size.c * size_of(pass.dtype), kChunkBytes));
  const int weight_bytes = thin_channels * B::kKernel * B::kTermBytes;
  const int resident = std::min(chunks, gpu.shared_bytes_per_block * 3 / 8 / weight_bytes);
  const int stream_bytes = ContractPlan::kStages * B::kStageBytes;
  const int warp_bytes = stream_bytes + plan.warp_sums * int{sizeof(float)};
  const int filter_bytes = resident * weight_bytes;
  // Two teams read whole cache lines between them.
  const int least_teams = std::min(chunks, 2);
  const int64_t columns = plan.columns.places_per_image() * size.n;

  // One block for each multiprocessor starts soonest. But if two fit, they pile up on those that
  // the previous kernel left first, so a long job fills every place with smaller blocks.
  constexpr int kLongJob = 32;  // Warps' tiles for each multiprocessor.
  constexpr int kPairedWarps = 6;
  const bool paired =
      B::kMostBlocks == 2 && !pass.strict &&
      columns * least_teams > int64_t{kLongJob} * kWarpColumns * gpu.multiprocessors &&
      2 * (filter_bytes + kPairedWarps * warp_bytes) < gpu.shared_bytes_per_block;
  const int most_blocks = std::max((paired ? 2 : 1) * gpu.multiprocessors / plan.slices, 1);
  const int most_warps = std::min(paired ? kPairedWarps : B::kMostWarps,
                                  (gpu.shared_bytes_per_block - filter_bytes) / warp_bytes);

  // Equal tiles, in as few rounds as can be. Warps that a narrow tile does not need form more
  // teams.
  const int64_t share = ceil_div(columns, most_blocks);
  const int widest = most_warps / least_teams * kWarpColumns - B::kOverlap;
  plan.rounds = static_cast<int>(ceil_div(share, widest));
  plan.tile_outputs = static_cast<int>(ceil_div(share, plan.rounds));
  plan.blocks = static_cast<int>(ceil_div(columns, int64_t{plan.rounds} * plan.tile_outputs));
  plan.columns.step = plan.columns.at(int64_t{plan.blocks} * plan.tile_outputs);
  const int team_size = ceil_div(plan.tile_outputs + B::kOverlap, kWarpColumns);
  plan.team_size = Divisor(team_size);
  plan.steps = ceil_div(chunks, std::min(most_warps / team_size, resident));
  plan.teams = ceil_div(chunks, plan.steps);
  plan.resident_steps = resident == chunks ? plan.steps : resident / plan.teams;

  const int warps = plan.teams * team_size;
  plan.loaders = plan.threads() / thin_channels;
  plan.filter_start = warps * stream_bytes;
  plan.sums_start = plan.filter_start + filter_bytes;
  plan.shared_bytes = filter_bytes + warps * warp_bytes;
  return plan;
}

}  // namespace tno::conv2d::thin
