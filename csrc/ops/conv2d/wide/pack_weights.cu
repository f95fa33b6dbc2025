// Bottleneck: reads and writes run along different axes. A thread gathers eight columns and writes
// them as whole vectors, and neighbouring threads follow the source's own order.
#include <algorithm>
#include <array>
#include <tuple>

#include "core/divisor.h"
#include "core/element.cuh"
#include "core/launch.cuh"
#include "ops/conv2d/fold.h"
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
  int taps_across;
  Axis tap_rows, tap_columns, groups, rows, columns;
  uint32_t threads;
  Ready ready;
};

template <class From, class To>
__device__ __forceinline__ void pack_columns(const Params& p, int y, int x, int group, int row,
                                             int column) {
  const int columns_inside = row < p.from.size.n ? static_cast<int>(p.from.size.c) - column : 0;
  const From* const first = &p.from.at<From>(row, column, y, x) + group * p.group_stride;
  float values[kColumns];
#pragma unroll
  for (int i = 0; i < kColumns; ++i) {
    values[i] = static_cast<float>(i < columns_inside ? first[i * p.from.stride.c] : From{});
  }
  auto* const to =
      reinterpret_cast<Vector<To>*>(&p.to.at<To>(y * p.taps_across + x, group, row, column));
#pragma unroll
  for (int first = 0; first < kColumns; first += Vector<To>::kSize) {
    Vector<To> vector;
#pragma unroll
    for (int i = 0; i < Vector<To>::kSize; ++i)
      vector.values[i] = static_cast<To>(values[first + i]);
    to[first / Vector<To>::kSize] = vector;
  }
}

template <class From, class To>
__global__ void __launch_bounds__(kThreads, kBlocksAtOnce) pack(const __grid_constant__ Params p) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const int y = p.tap_rows.of(index), x = p.tap_columns.of(index);
  const int group = p.groups.of(index);
  const int row = p.rows.of(index);
  const int column = p.columns.of(index) * kColumns;
  await_data(p.ready);
  release_next_kernel();
  if (index < p.threads) pack_columns<From, To>(p, y, x, group, row, column);
  if (index == 0) await_previous_kernel();
}

void order_axes(Params& p) {
  const Dims4 &size = p.to.size, &stride = p.from.stride;
  std::array<std::tuple<int64_t, int64_t, Axis*>, 5> axes{
      {{stride.w, p.taps_across, &p.tap_columns},
       {stride.h, size.n / p.taps_across, &p.tap_rows},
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

void launch_pack(Params p, const Context& context) {
  order_axes(p);
  const LaunchShape shape{ceil_div(p.threads, kThreads), kThreads};
  with_element(p.from.dtype, [&]<class From>(From) {
    with_element(p.to.dtype, [&]<class To>(To) {
      if constexpr (sizeof(From) >= sizeof(To)) launch<pack<From, To>>(context, shape, p);
    });
  });
}

// A folded kernel is square, and has one group.
void launch_fold(const Params& p, const Slide& slide, const Context& context) {
  FoldedPlaces places{};
  for (int parity = 0; parity < 2; ++parity) {
    for (int i = 0; i < slide.folded_window(); ++i) {
      places[2 * i + 1 - slide.folded_shift(parity)] = parity * slide.folded_window() + i;
    }
  }
  const Dims4 &size = p.to.size, &stride = p.to.stride;
  fold(p.from,
       {p.to.data,
        p.to.dtype,
        {size.h, size.w, slide.taps, slide.taps},
        {stride.h, 1, slide.taps * stride.n, stride.n}},
       places, p.ready, context);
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
  Params p{.from = weight, .taps_across = filter.x.taps, .ready = ready};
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

  filter.folded ? launch_fold(p, filter.x, context) : launch_pack(p, context);
  if (filter.split) {
    const Direction side = transposed ? Direction::kForward : Direction::kBackward;
    p.to.data = split_values(p.to, side, context).data;
  }
  return {p.to.data, pitch, pitch, p.to.stride.n};
}

}  // namespace tno::conv2d::wide
