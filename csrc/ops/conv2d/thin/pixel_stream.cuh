// Brings one warp's columns of the wide image through shared memory, a chunk of channels at a time
// and some steps ahead of their use. Warps do not wait for each other here. Behind a pool it brings
// the pooled gradient instead, and the full one exists only in registers.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "ops/conv2d/thin/contract_plan.cuh"
#include "ops/conv2d/thin/operand.cuh"

namespace tno::conv2d::thin {

// One chunk of a band's pixels. Each row makes two B operands.
template <class B>
using BandPixels = uint32_t[B::kWideRows][4];

template <class T>
constexpr int kChunkChannels = kChunkBytes / sizeof(T);

// A warp's team, and the first of its columns in the tile.
struct Post {
  int team, column;
};

__device__ __forceinline__ Post my_post(const ContractPlan& plan) {
  const auto [team, rank] = plan.team_size.divide(static_cast<uint32_t>(my_seat().warp));
  return {static_cast<int>(team), rank * kWarpColumns};
}

template <class T, class B>
class PixelStream {
  using Plan = ContractPlan;
  static constexpr int kStageBytes = B::kStageBytes;

 public:
  // A quad copies one column.
  __device__ __forceinline__ PixelStream(const Pass& pass, const SavedOutput& saved,
                                         const Plan& plan, const Post& post, unsigned char* shared)
      : wide_(pass.wide), activation_(pass.fusion.activation), saved_(saved), plan_(plan) {
    const Seat seat = my_seat();
    const int column = post.column + seat.quad;
    unsigned char* stages = shared + seat.warp * Plan::kStages * kStageBytes;
    copy_to_ = stages + place_of(seat.quad, seat.member);
    read_from_ = stages + place_of(seat.lane % 8, seat.lane / 8);
    winners_ = stages + 2 * B::kPlaneBytes;
    first_channel_ = post.team * kChunkChannels<T> + seat.member * Vector<T>::kSize;
    rounds_left_ = column < plan.tile_outputs + B::kOverlap ? plan.rounds : 0;
    column_ = plan.columns.at(blockIdx.x * plan.tile_outputs + column);
    start_round();
  }

  __device__ __forceinline__ void request() {
    const int channel = first_channel_ + step_ * plan_.teams * kChunkChannels<T>;
    const int64_t height = inside_ && is_below(channel, wide_.size.c) ? wide_.size.h : 0;
    const int64_t row_step = pixel_offset(wide_.size, 0, 1, 0);
    const T* source = top_ + channel;
    int64_t at = source - static_cast<const T*>(wide_.data);
#pragma unroll
    for (int row = 0; row < B::kStoredRows; ++row, source += row_step, at += row_step) {
      const bool inside = is_below(y_ + row, height);
      copy_async(copy_to_ + stage_ + row * B::kRowBytes, source, inside);
      if constexpr (B::kPooled) request_saved(row, at, inside);
    }
    sides_ = sides_ << 1 | side_;
    commit_copies();
    stage_ = stage_ == (Plan::kStages - 1) * kStageBytes ? 0 : stage_ + kStageBytes;
    if (++step_ == plan_.steps) start_round();
  }

  // Takes the oldest of kStages requests, and makes a new one.
  __device__ __forceinline__ void take(BandPixels<B>& pixels) {
    await_copies<Plan::kStages - 1>();
    __syncwarp();
    Words stored[B::kStoredRows];
#pragma unroll
    for (int row = 0; row < B::kStoredRows; ++row) {
      load_matrices(stored[row], read_from_ + stage_ + row * B::kRowBytes);
    }
    if constexpr (B::kPooled) undo_activation(stored);
#pragma unroll
    for (Words& words : stored) {
#pragma unroll
      for (uint32_t& word : words) word = rounded_operand<T>(word);
    }
    if constexpr (!B::kPooled) {
      memcpy(pixels, stored, sizeof stored);
    } else if (plan_.pad_top % 2 == 0) {
      undo_pool<0>(stored, pixels);
    } else {
      undo_pool<1>(stored, pixels);
    }
    __syncwarp();
    request();
  }

 private:
  using Words = uint32_t[4];  // A lane's share of a pixel: one word of each vector.
  static constexpr int kSize = Vector<T>::kSize;
  static constexpr int kShift = B::kPooled ? 1 : 0;

  // Where a vector of a pixel lies in its row. The swizzle spreads the columns over all banks.
  static __device__ __forceinline__ int place_of(int column, int vector) {
    return column * kChunkBytes + (vector ^ column / 2) * kVectorBytes;
  }

  // Positions are stored as [row][vector][column][value], so that a warp reads them in lane order.
  __device__ __forceinline__ unsigned char* winners_of(int row, int vector) const {
    return winners_ + stage_ + (row * 4 + vector) * kWarpColumns * kSize;
  }

  __device__ __forceinline__ void request_saved(int row, int64_t at, bool inside) const {
    const Seat seat = my_seat();
    copy_async<kSize>(winners_of(row, seat.member) + seat.quad * kSize, saved_.positions + at,
                      inside);
    if (activation_.kind == ActivationKind::kIdentity) return;
    copy_async(copy_to_ + stage_ + B::kPlaneBytes + row * B::kRowBytes,
               static_cast<const T*>(saved_.values) + at, inside);
  }

  __device__ __forceinline__ void undo_activation(Words (&gradients)[B::kStoredRows]) const {
    with_formula(activation_, [&](auto formula) {
#pragma unroll
      for (int row = 0; row < B::kStoredRows; ++row) {
        Words outputs = {};
        if constexpr (!std::is_same_v<decltype(formula), Identity>) {
          load_matrices(outputs, read_from_ + stage_ + B::kPlaneBytes + row * B::kRowBytes);
        }
        const auto carried =
            carry_back(formula, bits_as<Vector<T>>(gradients[row]), bits_as<Vector<T>>(outputs));
        memcpy(gradients[row], &carried, sizeof carried);
      }
    });
  }

  // A pixel gets its window's gradient in the channels where it won. The band starts in this row of
  // its first window.
  template <int FirstRow>
  __device__ __forceinline__ void undo_pool(const Words (&gradients)[B::kStoredRows],
                                            BandPixels<B>& pixels) const {
    const uint32_t side = sides_ >> (Plan::kStages - 1) & 1;
#pragma unroll
    for (int row = FirstRow; row < FirstRow + B::kWideRows; ++row) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pixels[row - FirstRow][i] =
            gradients[row / 2][i] & wins(winners_of(row / 2, i), row % 2 * 2 + side);
      }
    }
  }

  // All ones in those of this lane's values that the cell won.
  static __device__ __forceinline__ uint32_t wins(const unsigned char* winners, uint32_t cell) {
    const int lane = my_seat().lane;
    if constexpr (kIsFloat32<T>) {
      return winners[lane] == cell ? ~0U : 0;
    } else {
      // Only as floating-point numbers can both halves of a word be compared at once.
      const uint32_t halves =
          __byte_perm(reinterpret_cast<const uint16_t*>(winners)[lane], 0, 0x4140);
      return __heq2_mask(bits_as<__half2>(halves), bits_as<__half2>(cell * 0x10001));
    }
  }

  __device__ __forceinline__ void start_round() {
    const int x = (column_.digit[0] - plan_.pad_left) >> kShift;
    side_ = (column_.digit[0] - plan_.pad_left) & kShift;
    y_ = (column_.digit[1] * B::kRows - plan_.pad_top) >> kShift;
    inside_ = rounds_left_ > 0 && column_.image < wide_.size.n && is_below(x, wide_.size.w);
    top_ = static_cast<const T*>(wide_.data) + pixel_offset(wide_.size, column_.image, 0, x) +
           y_ * pixel_offset(wide_.size, 0, 1, 0);
    step_ = 0;
    --rounds_left_;
    plan_.columns.advance(column_);
  }

  const View4& wide_;
  const Activation& activation_;
  const SavedOutput& saved_;
  const Plan& plan_;
  unsigned char* copy_to_;
  const unsigned char* read_from_;
  unsigned char* winners_;
  int stage_ = 0;  // The one to fill next. Once all are in use, it is also the oldest.
  int step_ = 0;
  int first_channel_, rounds_left_;
  Plan::Column column_;  // The next round's.
  const T* top_ = nullptr;
  int y_ = 0;
  bool inside_ = false;
  uint32_t side_ = 0;   // Of its window, on which this round's column lies.
  uint32_t sides_ = 0;  // The same for each request under way.
};

}  // namespace tno::conv2d::thin
