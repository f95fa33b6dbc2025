// The last step of contract. Warps leave their sums in shared memory, and an output adds up those
// of its neighbouring columns: one for each tap column and team.
#pragma once

#include <cstdint>

#include "ops/conv2d/thin/pixel_stream.cuh"

namespace tno::conv2d::thin {

// For each row of outputs, a product of terms (thin channel, tap column) by a warp's columns.
template <class B>
using BandSums = float[B::kOutputRows][4];

// The grid's slice decides which thin channels a block makes.
template <class B>
__device__ __forceinline__ int first_thin_channel() {
  return B::kChannels < kMaxThinChannels ? static_cast<int>(blockIdx.y) * B::kChannels : 0;
}

template <class T, class B>
class ColumnSums {
  using Plan = ContractPlan;

 public:
  // A quad finishes the column that it copies. Each member makes one thin channel.
  __device__ __forceinline__ ColumnSums(const Pass& pass, const Plan& plan, const Post& post,
                                        unsigned char* shared)
      : pass_(pass),
        plan_(plan),
        post_(post),
        seat_(my_seat()),
        sums_(reinterpret_cast<float*>(shared)),
        channels_(min(static_cast<int>(pass.thin.size.c) - first_thin_channel<B>(), +B::kChannels)),
        column_(plan.columns.at(blockIdx.x * plan.tile_outputs + post.column + seat_.quad)) {}

  __device__ __forceinline__ void request_bias() {
    const View4& bias = pass_.bias;
    with_raw_data(bias, [&](const auto* data) {
      bias_.start(data + channel() * bias.stride.c, 0,
                  [&](int) { return bias.present() && seat_.member < channels_; });
    });
  }

  __device__ __forceinline__ void put(const BandSums<B>& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int term = seat_.quad + 8 * half;
      if (term >= channels_ * B::kKernel) break;
      float* first = sums_ + seat_.warp * plan_.warp_sums + term * B::kTermSums + 2 * seat_.member;
#pragma unroll
      for (int row = 0; row < B::kOutputRows; ++row) {
        *reinterpret_cast<Run<float, 2>*>(first + row * kWarpColumns) = {
            {sums[row][2 * half], sums[row][2 * half + 1]}};
      }
    }
  }

  // Writes this round's outputs. The caller puts a block barrier after put().
  __device__ __forceinline__ void finish_round() {
    const View4& thin = pass_.thin;
    const Plan::Column column = column_;
    plan_.columns.advance(column_);
    if (post_.column + seat_.quad >= plan_.tile_outputs || column.digit[0] >= plan_.width ||
        column.image >= thin.size.n || seat_.member >= channels_) {
      return;
    }
    // Behind an upsample a column makes four strips of outputs, which the teams share out.
#pragma unroll 1
    for (int strip = post_.team; strip < B::kScale * B::kScale; strip += plan_.teams) {
      const int row = strip / B::kScale * B::kRows;
      const int across = strip % B::kScale;
      Strip outputs;
      gather(row, across, outputs);
      store(column.image, column.digit[1] * B::kOutputRows + row,
            column.digit[0] * B::kScale + across, outputs);
    }
  }

 private:
  using Strip = float[B::kRows];

  __device__ __forceinline__ int channel() const { return first_thin_channel<B>() + seat_.member; }

  __device__ __forceinline__ void gather(int first_row, int across, Strip& outputs) const {
    // A bias is rounded to T like any operand, except that it never meets a TF32 multiplier.
    const auto bias = static_cast<float>(static_cast<T>(bias_.value(pass_.bias.dtype, 0)));
#pragma unroll
    for (float& output : outputs) output = bias;
    const float* first = sums_ + post_.column / kWarpColumns * plan_.warp_sums +
                         seat_.member * B::kKernel * B::kTermSums + first_row * kWarpColumns;
#pragma unroll 1
    for (int i = 0; i < plan_.teams; ++i, first += plan_.team_size.value() * plan_.warp_sums) {
#pragma unroll
      for (int tap = 0; tap < B::kKernel; ++tap) {
        const int column = seat_.quad + B::source(across, tap);
        const int next_warp = column < kWarpColumns ? 0 : plan_.warp_sums - kWarpColumns;
        const float* sums = first + next_warp + column + tap * B::kTermSums;
#pragma unroll
        for (int row = 0; row < B::kRows; ++row) outputs[row] += sums[row * kWarpColumns];
      }
    }
  }

  __device__ __forceinline__ void store(int64_t image, uint32_t y, uint32_t x,
                                        Strip& outputs) const {
    const View4& thin = pass_.thin;
    const int64_t offset = thin.offset(image, channel(), y, x);
    const int rows = static_cast<int>(thin.size.h - y);
    if constexpr (!B::kPooled) {  // Behind a pool, the activation is the wide tensor's.
      with_formula(pass_.fusion.activation, [&](auto formula) {
#pragma unroll
        for (float& output : outputs) output = formula.value(output);
      });
    }
    with_element(thin.dtype, [&](auto tag) {
      auto* target = static_cast<decltype(tag)*>(thin.data) + offset;
#pragma unroll
      for (int row = 0; row < B::kRows; ++row, target += thin.stride.h) {
        const auto value = static_cast<decltype(tag)>(outputs[row]);
        if (row < rows) *target = value;
      }
    });
  }

  const Pass& pass_;
  const Plan& plan_;
  Post post_;
  Seat seat_;
  float* sums_;
  int channels_;
  Plan::Column column_;
  Fetch<1> bias_;
};

}  // namespace tno::conv2d::thin
