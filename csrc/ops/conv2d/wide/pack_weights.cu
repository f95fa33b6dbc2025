// Bottleneck: reads and writes run along different axes. A thread gathers eight columns and writes
// them as whole vectors, and neighbouring threads follow the source's own order.
#include <algorithm>
#include <array>

#include "core/element.cuh"
#include "core/launch.cuh"
#include "ops/conv2d/wide/kernels.h"

namespace tno::conv2d::wide {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksAtOnce = 8;  // Leaves registers for all of a thread's loads to be in flight.
constexpr int kColumns = kWideMultiple;

// One digit of a thread's index.
struct Axis {
  uint32_t size;
  uint32_t divisor;

  __device__ __forceinline__ int of(uint32_t index) const {
    return static_cast<int>(index / divisor % size);
  }
};

struct Params {
  View4 from;  // n and c are the matrices' rows and columns.
  View4 to;    // n counts the taps of all planes.
  Axis taps, rows, columns;
  bool reverse;
};

template <class From, class To, bool Fold>
__device__ __forceinline__ void pack_columns(const Params& p, int tap, int row, int column) {
  constexpr int kWindow = Fold ? 2 : kKernel;
  constexpr int kTaps = kWindow * kWindow;
  const int plane = tap / kTaps;
  const int source = p.reverse ? kTaps - 1 - tap % kTaps : tap % kTaps;
  float sums[kColumns] = {};
  // A folded tap is the sum of some of the 2x2 taps that start at its own place in the kernel.
#pragma unroll
  for (int term = 0; term < (Fold ? 4 : 1); ++term) {
    const int r = source / kWindow + term / 2;
    const int s = source % kWindow + term % 2;
    const bool belongs = !Fold || (folded_tap(plane / 2, r) == source / kWindow &&
                                   folded_tap(plane % 2, s) == source % kWindow);
    const From* const first = &p.from.at<From>(row, column, r, s);
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const From value = belongs && row < p.from.size.n ? first[i * p.from.stride.c] : From{};
      sums[i] += static_cast<float>(value);
    }
  }
  auto* const to = reinterpret_cast<Vector<To>*>(&p.to.at<To>(tap, 0, row, column));
#pragma unroll
  for (int first = 0; first < kColumns; first += Vector<To>::kSize) {
    Vector<To> vector;
#pragma unroll
    for (int i = 0; i < Vector<To>::kSize; ++i) vector.values[i] = static_cast<To>(sums[first + i]);
    to[first / Vector<To>::kSize] = vector;
  }
}

template <class From, class To, bool Fold>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce) pack(const __grid_constant__ Params p) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const int tap = p.taps.of(index);
  const int row = p.rows.of(index);
  const int column = p.columns.of(index) * kColumns;
  await_previous_kernel();
  release_next_kernel();
  if (index < p.to.numel() / kColumns) pack_columns<From, To, Fold>(p, tap, row, column);
}

// Returns the number of threads.
uint32_t order_axes(Params& p) {
  std::array<std::pair<int64_t, Axis*>, 3> axes{
      {{p.from.stride.w, &p.taps}, {p.from.stride.n, &p.rows}, {p.from.stride.c, &p.columns}}};
  std::sort(axes.begin(), axes.end());
  uint32_t threads = 1;
  for (const auto& [stride, axis] : axes) {
    axis->divisor = threads;
    threads *= axis->size;
  }
  return threads;
}

}  // namespace

TapMatrices pack_weights(const View4& weight, DType dtype, const Stencil& stencil,
                         Direction direction, const Context& context) {
  Params p{.from = weight, .reverse = direction == Direction::kBackward};
  if (p.reverse) {
    std::swap(p.from.size.n, p.from.size.c);
    std::swap(p.from.stride.n, p.from.stride.c);
  }
  p.taps.size = (stencil.is_folded() ? kMaxPlanes : 1) * stencil.taps();
  p.rows.size = round_up(p.from.size.n, TapMatrices::kRowMultiple);
  p.columns.size = p.from.size.c / kColumns;
  p.to = channels_last_view(nullptr, dtype, {p.taps.size, 1, p.rows.size, p.from.size.c});
  p.to.data = context.workspace->take(p.to.numel() * size_of(dtype));

  const LaunchShape shape{ceil_div(order_axes(p), kThreads), kThreads};
  with_element(weight.dtype, [&](auto from) {
    with_element(dtype, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      if (!stencil.is_folded()) return launch<pack<From, To, false>>(context, shape, p);
      return launch<pack<From, To, true>>(context, shape, p);
    });
  });
  if (stencil.is_split()) {
    p.to = split_values(p.to, p.reverse ? Direction::kForward : Direction::kBackward, context);
  }
  return {p.to.data, p.to.stride.h, p.to.stride.n};
}

}  // namespace tno::conv2d::wide
