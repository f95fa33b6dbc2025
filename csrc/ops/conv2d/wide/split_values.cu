// Bottleneck: memory. Each value is read once, and its two parts are written once.
#include "core/for_each.cuh"
#include "core/pack.cuh"
#include "mma/split.cuh"
#include "ops/conv2d/wide/kernels.h"

namespace tno::conv2d::wide {
namespace {

constexpr int kPack = Vector<float>::kSize;

template <Side S>
struct SplitPack {
  const float* values;
  uint32_t* corrections;
  uint32_t* highs;

  __device__ void operator()(int64_t index) const {
    Pack<float, kPack> loaded;
    loaded.load(values + index * kPack);
    float whole[kPack];
    uint32_t high[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) whole[i] = loaded[i];
    take_high_parts<Corrections::kBf16>(whole, high);
    Pack<uint32_t, kPack> words;
    words.fill([&](int i) { return high[i]; });
    words.store_global(highs + index * kPack);
    words.fill([&](int i) { return correction_of<Corrections::kBf16, S>(whole[i], high[i]); });
    words.store_global(corrections + index * kPack);
  }
};

}  // namespace

View4 split_values(const View4& dense, Direction direction, const Context& context) {
  const int64_t count = dense.numel();
  const auto* values = static_cast<const float*>(dense.data);
  auto* planes =
      static_cast<uint32_t*>(context.workspace->take(kSplitPlanes * count * sizeof(float)));
  if (direction == Direction::kForward) {
    cuda_for_each(context, count / kPack, SplitPack<Side::kRows>{values, planes, planes + count});
  } else {
    cuda_for_each(context, count / kPack,
                  SplitPack<Side::kColumns>{values, planes, planes + count});
  }
  return channels_last_view(planes, dense.dtype, dense.size);
}

}  // namespace tno::conv2d::wide
