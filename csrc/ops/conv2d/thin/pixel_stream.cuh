// Brings one warp's share of contract's wide pixels through shared memory, a line of channels at a
// time and some stages ahead of their use. Warps do not wait for each other here.
#pragma once

#include <cstdint>

#include "ops/conv2d/thin/contract_plan.h"
#include "ops/conv2d/thin/operand.cuh"

namespace tno::conv2d::thin {

// One line of 16 pixels as B operands. A step, which is one product, takes 32 bytes of channels.
struct PixelLine {
  static constexpr int kSteps = ContractPlan::kLineBytes / 32;

  uint32_t words[kSteps][4];  // Two for pixels 0 to 7, then two for 8 to 15.
  bool full;                  // If not, the channels end in the first half.
};

template <class T>
class PixelStream {
  using Plan = ContractPlan;

 public:
  static constexpr int kLineChannels = Plan::kLineBytes / sizeof(T);

  // A quad copies two pixels, 8 apart. Its even members track the first, its odd ones the second.
  __device__ __forceinline__ PixelStream(const Pass& pass, const Plan& plan, unsigned char* shared,
                                         int64_t begin, int64_t places)
      : wide_(pass.wide),
        plan_(plan),
        seat_(my_seat()),
        stages_(shared + seat_.warp * Plan::kWarpStreamBytes) {
    // Neighbouring quads take pixels four apart, whose lines start in opposite banks.
    const int pixel = seat_.quad / 2 + seat_.quad % 2 * 4;
    const int tracked = seat_.warp * Plan::kWarpPlaces + pixel + seat_.member % 2 * 8;
    target_ = pixel * Plan::kPixelPitch + seat_.member * kVectorBytes;
    places_left_ = places - tracked;
    place_ = plan.places.at(begin + tracked);
  }

  __device__ __forceinline__ void request() {
    if (channel_ == 0) start_round();
    const int channels_left = static_cast<int>(wide_.size.c) - channel_;
    const int mine = seat_.member * Vector<T>::kSize;
    const T* source = static_cast<const T*>(wide_.data) + channel_ + mine;
    unsigned char* target = stages_ + stage_ + target_;
#pragma unroll
    for (int half = 0; half < kLineChannels; half += kLineChannels / 2) {
      if (half > 0 && half >= channels_left) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_async(target + 8 * i * Plan::kPixelPitch + half * sizeof(T),
                   source + offsets_[i] + half, offsets_[i] >= 0 && half + mine < channels_left);
      }
    }
    commit_copies();
    stage_ = stage_ + Plan::kStageBytes == Plan::kWarpStreamBytes ? 0 : stage_ + Plan::kStageBytes;
    channel_ = channels_left > kLineChannels ? channel_ + kLineChannels : 0;
  }

  // Takes the oldest of kStages requests, which must be line number `index`, and makes a new one.
  __device__ __forceinline__ void take(int index, PixelLine& line) {
    const unsigned char* row = stages_ + stage_ + seat_.lane / 8 % 2 * kVectorBytes +
                               (seat_.lane / 16 * 8 + seat_.lane % 8) * Plan::kPixelPitch;
    line.full = static_cast<int>(wide_.size.c) - index * kLineChannels > kLineChannels / 2;
    await_copies<Plan::kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < PixelLine::kSteps; ++step) {
      if (step == PixelLine::kSteps / 2 && !line.full) break;
      load_matrices(line.words[step], row + 2 * step * kVectorBytes);
      if constexpr (kIsTf32<T>) {
#pragma unroll
        for (uint32_t& word : line.words[step]) word = round_to_tf32(bits_as<float>(word));
      }
    }
    __syncwarp();
    request();
  }

 private:
  __device__ __forceinline__ void start_round() {
    const int x = place_.digit[2] * plan_.strip_width + place_.digit[0] - plan_.pad_left;
    const int y = place_.digit[1] - plan_.pad_top;
    const bool inside = places_left_ > 0 && is_below(x, wide_.size.w) && is_below(y, wide_.size.h);
    const int64_t offset = inside ? pixel_offset(wide_.size, place_.image, y, x) : kOutside;
    offsets_[0] = __shfl_sync(kAllLanes, offset, 0, 2);
    offsets_[1] = __shfl_sync(kAllLanes, offset, 1, 2);
    places_left_ -= plan_.round_places;
    plan_.places.advance(place_);
  }

  static constexpr int64_t kOutside = -kLineChannels;  // Negative, and still aligned.

  const View4& wide_;
  const Plan& plan_;
  Seat seat_;
  unsigned char* stages_;
  int target_;
  int stage_ = 0;  // The one to fill next, in bytes. Once all are in use, it is also the oldest.
  int channel_ = 0;
  int64_t places_left_;
  Plan::Place place_;
  int64_t offsets_[2] = {};
};

}  // namespace tno::conv2d::thin
