// One block's part of correlate: each warp's sums in registers, and their way out to memory.
#pragma once

#include <cstdint>

#include "ops/conv2d/thin/halo.cuh"
#include "ops/conv2d/thin/planar_tile.cuh"

namespace tno::conv2d::thin {

// A warp sums kWarpChannels channels by kWarpTerms terms. Warps that have the same ones form a
// team, and share out each tile's rows.
constexpr int kWarpTerms = 32;
constexpr int kTermOctets = kWarpTerms / 8;
constexpr int kSumPitch = kWarpChannels + 4;

// A warp reads runs of up to 9 cells from four rows, which this pitch puts 9 banks apart.
template <class T, WideMode M>
using CorrelateHalo = Halo<T, WideTile<T, M>::kRows, 41, M == WideMode::kBoxed>;

struct CorrelateJob {
  Pass pass;
  SavedOutput saved;
  BiasSide side;
  TileOdometer tiles;
  Divisor slices;
  int channel_groups, term_groups;  // One team for each combination.
  Divisor team_size;
  float* partials;   // Indexed (walker, term, channel). The term after the last holds the bias.
  int64_t channels;  // Of the partial sums: whole vectors.
};

// What a block's warps hand to each other at the end, in the place of the wide tiles.
struct BlockSums {
  float products[kTileWarps][kWarpTerms][kSumPitch];
  float thin_totals[kTileWarps][kMaxThinChannels];
};

template <class T, WideMode M>
class WarpSums {
 public:
  __device__ __forceinline__ WarpSums(const CorrelateJob& job, const CorrelateHalo<T, M>& halo)
      : job_(job), halo_(halo), seat_(my_seat()) {
    const auto [team, rank] = job.team_size.divide(static_cast<uint32_t>(seat_.warp));
    const bool paired = job.channel_groups == 2;
    const auto term_group = static_cast<int>(paired ? team / 2 : team);
    const bool idle = term_group >= job.term_groups || !job.pass.wide.present();
    first_row_ = idle ? WideTile<T, M>::kRows : 2 * rank;
    channel_ = (paired && team % 2 != 0 ? kWarpChannels : 0) + 4 * seat_.quad;
    const int location = halo.locate(term_group * kWarpTerms + seat_.lane);
#pragma unroll
    for (int i = 0; i < kTermOctets; ++i) {
      locations_[i] = __shfl_sync(kAllLanes, location, 8 * i + seat_.quad);
    }
  }

  __device__ __forceinline__ void add(const Tile& tile, const WideTile<T, M>& wide) {
    constexpr int kRows = WideTile<T, M>::kRows;
    constexpr int kWindow = M == WideMode::kPooled ? 2 : 1;
    const Dims4& size = job_.pass.wide.size;
    const int rows = static_cast<int>(size.h) * kWindow - tile.digit[1] * kRows;
    const int columns = static_cast<int>(size.w) * kWindow - tile.digit[0] * kTileColumns;
#pragma unroll 1
    for (int row = first_row_; row < kRows && row < rows; row += 2 * job_.team_size.value()) {
      if (row + 2 <= rows && columns >= kTileColumns) {
        add_windows<false>(wide, row, 0, 0, 0);
        add_windows<false>(wide, row, kTileColumns / 2, 0, 0);
        continue;
      }
#pragma unroll 1
      for (int column = 0; column < kTileColumns && column < columns; column += kTileColumns / 2) {
        add_windows<true>(wide, row, column, rows, columns);
      }
    }
  }

  __device__ __forceinline__ void publish(BlockSums& block) const {
#pragma unroll
    for (int i = 0; i < 2 * kTermOctets; ++i) {
      const auto& sums = sums_[i / 2];
      const int odd = i % 2;
      float* row = block.products[seat_.warp][i / 2 * 8 + 2 * seat_.member + odd];
      reinterpret_cast<Run<float, 4>*>(row)[seat_.quad] = {
          {sums[0][odd], sums[0][2 + odd], sums[1][odd], sums[1][2 + odd]}};
    }
  }

 private:
  // Sums over four 2 x 2 windows side by side, one for each member.
  template <bool Ragged>
  __device__ __forceinline__ void add_windows(const WideTile<T, M>& wide, int row, int first_column,
                                              int rows, int columns) {
    const int column = first_column + 2 * seat_.member;
    Operand<T> channels[4];
    wide.read_window(row, column, channel_, channels);
#pragma unroll
    for (int i = 0; i < kTermOctets; ++i) {
      const float* term = halo_.term_at(locations_[i], row, 2 * seat_.member);
      float values[4];
#pragma unroll
      for (int pixel = 0; pixel < 4; ++pixel) {
        values[pixel] = term[halo_.offset(pixel / 2, first_column + pixel % 2)];
        // Past the edge the wide value is zero, but the patch may still hold a NaN.
        if (Ragged && (row + pixel / 2 >= rows || column + pixel % 2 >= columns)) values[pixel] = 0;
      }
      const Operand<T> terms = pack<T>(values[0], values[1], values[2], values[3]);
      multiply<T>(sums_[i][0], channels[0], channels[1], terms);
      multiply<T>(sums_[i][1], channels[2], channels[3], terms);
    }
  }

  const CorrelateJob& job_;
  const CorrelateHalo<T, M>& halo_;
  Seat seat_;
  int first_row_, channel_;
  int locations_[kTermOctets];
  float sums_[kTermOctets][2][4] = {};
};

__device__ __forceinline__ void publish_totals(const float (&totals)[kMaxThinChannels],
                                               BlockSums& block) {
  const Seat seat = my_seat();
#pragma unroll
  for (int channel = 0; channel < kMaxThinChannels; ++channel) {
    float total = totals[channel];
#pragma unroll
    for (int apart = kLanes / 2; apart > 0; apart /= 2) {
      total += __shfl_xor_sync(kAllLanes, total, apart);
    }
    if (seat.lane == 0) block.thin_totals[seat.warp][channel] = total;
  }
}

// Adds up each team's sums. A thread takes four channels of one term.
__device__ __forceinline__ void write_partials(const CorrelateJob& job, const BlockSums& block,
                                               int64_t walker, int first_channel) {
  const int depth = job.pass.depth();
  const int64_t channels = job.channels;
  const unsigned offset = threadIdx.x % (kWarpChannels / 4) * 4;
  const unsigned row = threadIdx.x / (kWarpChannels / 4);
  static_assert(kTileThreads == kWarpTerms * kWarpChannels / 4);
  int warp = 0;
#pragma unroll 1
  for (int term = static_cast<int>(row); term <= depth; term += kWarpTerms) {
#pragma unroll 1
    for (int group = 0; group < job.channel_groups; ++group, warp += job.team_size.value()) {
      const bool thin_bias = term == depth && job.side == BiasSide::kThin;
      const float* source = thin_bias ? block.thin_totals[0] : &block.products[warp][row][offset];
      const int stride = thin_bias ? kMaxThinChannels : kWarpTerms * kSumPitch;
      const int count = thin_bias ? kTileWarps : job.team_size.value();
      Run<float, 4> total{};
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        const auto part = *reinterpret_cast<const Run<float, 4>*>(source + i * stride);
#pragma unroll
        for (int j = 0; j < 4; ++j) total.values[j] += part.values[j];
      }
      const int64_t channel = first_channel + group * kWarpChannels + offset;
      float* target = job.partials + (walker * (depth + 1) + term) * channels + channel;
      if (channel < channels) store_vector(target, total);
    }
  }
}

}  // namespace tno::conv2d::thin
