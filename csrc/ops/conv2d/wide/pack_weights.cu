// Bottleneck: reads and writes run along different axes. A thread gathers eight columns and writes
// them as whole vectors, and neighbouring threads follow the source's own order.
#include <algorithm>
#include <array>
#include <tuple>

#include "core/divisor.h"
#include "core/element.cuh"
#include "core/launch.cuh"
#include "ops/conv2d/stager.h"
#include "ops/conv2d/wide/kernels.h"

namespace tno::conv2d::wide {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksAtOnce = 8;  // Leaves registers for all of a thread's loads to be in flight.
constexpr int kColumns = kWideMultiple;

// One digit of a thread's index.
struct Axis {
  Divisor size{1}, below{1};

  __device__ __forceinline__ int of(uint32_t index) const {
    below.split(index);
    return static_cast<int>(size.split(index));
  }
};

struct Params {
  View4 from;  // n and c are one group's rows and columns.
  View4 to;    // n counts the taps, and c the groups.
  int64_t group_stride;
  Slide across;
  Axis tap_rows, tap_columns, groups, rows, columns;
  uint32_t threads;
  Ready ready;
};

template <class From, class To, bool Fold>
__device__ __forceinline__ void pack_columns(const Params& p, int y, int x, int group, int row,
                                             int column) {
  const int columns_inside = row < p.from.size.n ? static_cast<int>(p.from.size.c) - column : 0;
  float sums[kColumns] = {};
  // A folded kernel is square. Each of its taps is the sum of up to 2x2 of the unfolded ones.
  const auto first_term = [&](int folded) {
    const int window = p.across.folded_window(), parity = folded < window ? 0 : 1;
    return 2 * (folded - parity * window) - p.across.folded_shift(parity);
  };
#pragma unroll
  for (int term = 0; term < (Fold ? 4 : 1); ++term) {
    const int r = Fold ? first_term(y) + term / 2 : y;
    const int s = Fold ? first_term(x) + term % 2 : x;
    const bool belongs = !Fold || (min(r, s) >= 0 && max(r, s) < p.from.size.w);
    const From* const first = &p.from.at<From>(row, column, r, s) + group * p.group_stride;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const From value = belongs && i < columns_inside ? first[i * p.from.stride.c] : From{};
      sums[i] += static_cast<float>(value);
    }
  }
  auto* const to =
      reinterpret_cast<Vector<To>*>(&p.to.at<To>(y * p.across.taps + x, group, row, column));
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
  const int y = p.tap_rows.of(index), x = p.tap_columns.of(index);
  const int group = p.groups.of(index);
  const int row = p.rows.of(index);
  const int column = p.columns.of(index) * kColumns;
  await_data(p.ready);
  release_next_kernel();
  if (index < p.threads) pack_columns<From, To, Fold>(p, y, x, group, row, column);
  if (index == 0) await_previous_kernel();
}

void order_axes(Params& p) {
  const Dims4 &size = p.to.size, &stride = p.from.stride;
  std::array<std::tuple<int64_t, int64_t, Axis*>, 5> axes{
      {{stride.w, p.across.taps, &p.tap_columns},
       {stride.h, size.n / p.across.taps, &p.tap_rows},
       {p.group_stride, size.c, &p.groups},
       {stride.n, size.h, &p.rows},
       {stride.c, size.w / kColumns, &p.columns}}};
  std::sort(axes.begin(), axes.end());
  p.threads = 1;
  for (const auto& [distance, count, axis] : axes) {
    *axis = {Divisor(count), Divisor(p.threads)};
    p.threads *= count;
  }
}

}  // namespace

TapMatrices pack_weights(View4 weight, DType dtype, const Filter& filter, Direction direction,
                         Ready ready, const Context& context) {
  // Only an autocast to float32 widens weights, which is too rare for kernels of its own.
  if (size_of(weight.dtype) < size_of(dtype)) {
    weight = Stager(dtype, context).dense(weight);
    ready = Ready::kAfterPrevious;
  }
  const bool transposed = direction == Direction::kBackward;
  Params p{.from = weight, .across = filter.x, .ready = ready};
  p.from.size.n /= filter.groups;
  p.group_stride = p.from.size.n * weight.stride.n;
  if (transposed) {
    std::swap(p.from.size.n, p.from.size.c);
    std::swap(p.from.stride.n, p.from.stride.c);
  }
  const int64_t rows = round_up(p.from.size.n, TapMatrices::kRowMultiple);
  const int64_t pitch = round_up(p.from.size.c, kSliceBytes / size_of(dtype));
  const int64_t matrix = pitch * rows;
  p.to = {nullptr,
          dtype,
          {filter.taps(), filter.groups, rows, pitch},
          {filter.groups * matrix, matrix, pitch, 1}};
  p.to.data = context.workspace->take(p.to.numel() * size_of(dtype));

  order_axes(p);
  const LaunchShape shape{ceil_div(p.threads, kThreads), kThreads};
  with_element(weight.dtype, [&](auto from) {
    with_element(dtype, [&](auto to) {
      using From = decltype(from);
      using To = decltype(to);
      if constexpr (sizeof(From) >= sizeof(To)) {
        if (!filter.folded) return launch<pack<From, To, false>>(context, shape, p);
        launch<pack<From, To, true>>(context, shape, p);
      }
    });
  });
  if (filter.split) {
    const Direction side = transposed ? Direction::kForward : Direction::kBackward;
    p.to.data = split_values(p.to, side, context).data;
  }
  return {p.to.data, pitch, pitch, p.to.stride.n};
}

}  // namespace tno::conv2d::wide
