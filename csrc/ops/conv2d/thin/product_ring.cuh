// The products of contract's latest places with every term, and the outputs made from them.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "ops/conv2d/thin/contract_plan.h"
#include "ops/conv2d/thin/operand.cuh"
#include "ops/conv2d/thin/thin.h"

namespace tno::conv2d::thin {

// One warp's products in one round, indexed by term group and by octet of places.
using Products = float[ContractPlan::kMostTermGroups][2][4];

class ProductRing {
  using Plan = ContractPlan;
  using Pixel = float[kMaxThinChannels];

 public:
  // There are two threads for each of a round's places. The second works only behind an upsample,
  // where a place has two rows of two outputs.
  __device__ __forceinline__ ProductRing(const Pass& pass, const Plan& plan, unsigned char* shared,
                                         int64_t begin)
      : pass_(pass), plan_(plan), products_(reinterpret_cast<float*>(shared)) {
    const auto thread = static_cast<int>(threadIdx.x);
    down_ = thread < plan.round_places ? 0 : 1;
    index_ = thread - down_ * plan.round_places;
    // Outputs trail the products by the reach, so the first ones may lie before the first image.
    place_ = plan.places.at(begin + index_ - plan.reach + plan.places.places_per_image());
    --place_.image;
  }

  __device__ __forceinline__ void put(const Products& products) const {
    const Seat seat = my_seat();
    float* targets[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int place = seat.warp * Plan::kWarpPlaces + i / 2 * 8 + 2 * seat.member + i % 2;
      targets[i] = products_ + wrap(head_ + place) * plan_.ring_pitch + seat.quad;
    }
#pragma unroll
    for (int group = 0; group < Plan::kMostTermGroups; ++group) {
      if (group >= plan_.term_groups) break;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        targets[i][group * Plan::kGroupTerms] = products[group][i / 2][i % 2];
        targets[i][group * Plan::kGroupTerms + 8] = products[group][i / 2][2 + i % 2];
      }
    }
  }

  // Writes the outputs that this round completes. `done` counts the places of earlier rounds.
  __device__ __forceinline__ void finish_round(int64_t done, int64_t block_outputs,
                                               const Run<float, kMaxThinChannels>& bias) {
    const int scale = pass_.fusion.upsample ? 2 : 1;
    if (down_ >= scale) return skip_round();
    const auto output = static_cast<uint64_t>(done + index_ - plan_.reach);
    const int x = place_.digit[2] * plan_.strip_width + place_.digit[0];
    const int y = place_.digit[1];
    if (output < static_cast<uint64_t>(block_outputs) && place_.digit[0] < plan_.strip_width &&
        x < plan_.width && y < plan_.height) {
      const int first = wrap(wrap(head_ + index_) + plan_.ring_places - plan_.reach);
      int64_t offset = pass_.thin.offset(place_.image, 0, static_cast<uint32_t>(scale * y + down_),
                                         static_cast<uint32_t>(scale * x));
#pragma unroll 1
      for (int across = 0; across < scale; ++across, offset += pass_.thin.stride.w) {
        Run<float, kMaxThinChannels> pixel = bias;
        if (pass_.kernel == 3) {
          gather<3>(first, across, pixel.values);
        } else {
          gather<5>(first, across, pixel.values);
        }
        store(offset, pixel.values);
      }
    }
    plan_.places.advance(place_);
    skip_round();
  }

 private:
  __device__ __forceinline__ void skip_round() { head_ = wrap(head_ + plan_.round_places); }

  __device__ __forceinline__ int wrap(int place) const {
    const auto inside = static_cast<unsigned>(place);
    const auto past = static_cast<unsigned>(place - plan_.ring_places);
    return static_cast<int>(past < inside ? past : inside);
  }

  // Behind an upsample, the taps of either kernel size fall on 3 x 3 places.
  template <int Kernel>
  __device__ __forceinline__ void gather(int first, int across, Pixel& pixel) const {
    constexpr int kTaps = Kernel * Kernel;
    const int halve = pass_.fusion.upsample ? 1 : 0;
    const int lead = Kernel == 3 ? halve : 0;
    const float* taps[kTaps];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const int row = (down_ + lead + tap / Kernel) >> halve;
      const int column = (across + lead + tap % Kernel) >> halve;
      const int place = wrap(first + row * plan_.places.radix[0].value() + column);
      taps[tap] = products_ + place * plan_.ring_pitch + tap;
    }
    for_each_thin_channel(pass_, [&](int channel) {
#pragma unroll
      for (const float* tap : taps) pixel[channel] += tap[channel * kTaps];
    });
  }

  __device__ __forceinline__ void store(int64_t offset, Pixel& pixel) const {
    const View4& thin = pass_.thin;
    with_formula(pass_.fusion.activation, [&](auto formula) {
#pragma unroll
      for (float& value : pixel) value = formula.value(value);
    });
    with_element(thin.dtype, [&](auto tag) {
      auto* target = static_cast<decltype(tag)*>(thin.data) + offset;
      for_each_thin_channel(pass_, [&](int channel) {
        *target = static_cast<decltype(tag)>(pixel[channel]);
        target += thin.stride.c;
      });
    });
  }

  const Pass& pass_;
  const Plan& plan_;
  float* products_;
  int down_, index_;
  int head_ = 0;  // Where this round's first product goes.
  Plan::Place place_;
};

}  // namespace tno::conv2d::thin
