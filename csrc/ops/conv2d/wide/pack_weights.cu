// Bottleneck: latency alone. A thread takes one filter, so that its nine loads are in flight at
// once.
#include "core/element.cuh"
#include "core/launch.cuh"
#include "ops/conv2d/wide/kernels.h"

namespace tno::conv2d::wide {
namespace {

constexpr int kBlockColumns = 16;
constexpr int kBlockRows = 8;

// In `from`, n and c are the matrices' rows and columns. In `to`, n counts the taps.
template <bool Fold>
__global__ void __launch_bounds__(kBlockColumns* kBlockRows)
    pack(const View4 from, const View4 to, const bool reverse) {
  await_previous_kernel();
  release_next_kernel();
  const int64_t column_blocks = ceil_div(to.size.w, kBlockColumns);
  const int64_t column = blockIdx.x % column_blocks * kBlockColumns + threadIdx.x;
  const int64_t row = blockIdx.x / column_blocks * kBlockRows + threadIdx.y;
  if (column >= to.size.w) return;

  constexpr int kKernelTaps = kKernel * kKernel;
  float filter[kKernelTaps] = {};
  with_element(from.dtype, [&](auto tag) {
    if (row >= from.size.n) return;
#pragma unroll
    for (int i = 0; i < kKernelTaps; ++i) {
      filter[i] = static_cast<float>(from.at<decltype(tag)>(row, column, i / kKernel, i % kKernel));
    }
  });

  constexpr int kTaps = Fold ? 4 : kKernelTaps;
#pragma unroll
  for (int plane = 0; plane < (Fold ? kMaxPlanes : 1); ++plane) {
    float taps[kTaps] = {};
#pragma unroll
    for (int i = 0; i < kKernelTaps; ++i) {
      const int folded =
          2 * folded_tap(plane / 2, i / kKernel) + folded_tap(plane % 2, i % kKernel);
      taps[Fold ? folded : i] += filter[i];
    }
#pragma unroll
    for (int i = 0; i < kTaps; ++i) {
      const int tap = plane * kTaps + (reverse ? kTaps - 1 - i : i);
      store_any(to, to.offset(tap, 0, row, column), taps[i]);
    }
  }
}

}  // namespace

TapMatrices pack_weights(const View4& weight, DType dtype, const Stencil& stencil,
                         Direction direction, const Context& context) {
  const bool backward = direction == Direction::kBackward;
  View4 from = weight;
  if (backward) {
    std::swap(from.size.n, from.size.c);
    std::swap(from.stride.n, from.stride.c);
  }
  const int64_t rows = round_up(from.size.n, TapMatrices::kRowMultiple);
  View4 to = channels_last_view(nullptr, dtype,
                                {int64_t{stencil.planes} * stencil.taps(), 1, rows, from.size.c});
  to.data = context.workspace->take(to.numel() * size_of(dtype));

  const auto blocks = static_cast<unsigned>(ceil_div(to.size.w, kBlockColumns) * rows / kBlockRows);
  const LaunchShape shape{blocks, dim3(kBlockColumns, kBlockRows)};
  if (stencil.planes == 1) {
    launch<pack<false>>(context, shape, from, to, backward);
  } else {
    launch<pack<true>>(context, shape, from, to, backward);
  }
  return {to.data, to.stride.h, to.stride.n};
}

}  // namespace tno::conv2d::wide
