// Bottleneck: memory, as long as loading and converting each value once for every tap does not cost
// more. A window in registers serves a row's taps, and the cache supplies the overlap between rows.
#include "core/launch.cuh"
#include "ops/conv2d/depthwise/strips.cuh"

namespace tno::conv2d::depthwise {
namespace {

constexpr int kThreads = 128;

struct Weights {
  const void* data;
  bool are_float;
  uint32_t channel_step, row_step, column_step;

  template <class S>
  __device__ __forceinline__ Pack<float, S::kChannels> at(uint32_t channel, int row,
                                                          int column) const {
    const uint32_t offset =
        channel * S::kChannels * channel_step + row * row_step + column * column_step;
    Pack<float, S::kChannels> weight;
    if (!S::kTakesOne || sizeof(typename S::Element) == sizeof(float) || are_float) {
      weight.load(static_cast<const float*>(data) + offset);
    } else {
      weight.fill([&](int) { return static_cast<const typename S::Element*>(data)[offset]; });
    }
    return weight;
  }
};

template <class S>
struct Params {
  Sweeps sweeps;
  Image<S> source, target;
  Weights weights;
  bool channels_inside;
  View4 bias;
  Raster strips;
  Divisor channels, multiplier, phases_x, phases_y;
  uint32_t threads;  // Of one phase.
};

// Left to itself the compiler aims for more blocks, and saves registers by loading half a window.
template <class S>
constexpr int blocks_at_once() {
#if __CUDA_ARCH__ != 750  // A Turing GPU's multiprocessor holds only eight.
  if (S::kTakesOne && S::kWindow <= 10) return 10;
#endif
  if (S::kTakesOne) return 8;
  return S::kRun > 3 && sizeof(typename S::Cell) == kVectorBytes ? 3 : 4;
}

// Four 16-bit channels leave registers for the next row's window, and too few bytes in flight
// without it.
template <class S>
constexpr bool kLooksAhead = sizeof(typename S::Cell) == 8 && S::kRun > 1;

template <int Strip, int Channels>
__device__ __forceinline__ void start_sums(float (&sums)[Strip][Channels], const View4& bias,
                                           uint32_t first) {
  with_element(bias.dtype, [&](auto tag) {
    decltype(tag) values[Channels] = {};
#pragma unroll
    for (int c = 0; c < Channels; ++c) {
      if (first + c < bias.size.c) values[c] = bias.at<decltype(tag)>(0, first + c, 0, 0);
    }
#pragma unroll
    for (int c = 0; c < Channels; ++c) sums[0][c] = static_cast<float>(values[c]);
  });
#pragma unroll
  for (int i = Channels; i < Strip * Channels; ++i)
    sums[i / Channels][i % Channels] = sums[0][i % Channels];
}

template <class S>
__global__ void __launch_bounds__(kThreads, blocks_at_once<S>())
    gather_kernel(const __grid_constant__ Params<S> p) {
  constexpr int kChannels = S::kChannels;
  const auto& [y, x] = p.sweeps;
  uint32_t index = blockIdx.x;
  const int phase_x = static_cast<int>(p.phases_x.split(index));
  const int phase_y = static_cast<int>(p.phases_y.split(index));
  const portable::Phase down = y.phase[phase_y], across = x.phase[phase_x];
  index = index * kThreads + threadIdx.x;
  const bool exists = index < p.threads;
  const bool channels_inside = !S::kTakesOne || p.channels_inside;
  uint32_t channel = channels_inside ? p.channels.split(index) : 0;
  Place at = S::strip_at(p.strips, index);
  if (!channels_inside) {
    uint32_t image = at.image;
    channel = p.channels.split(image);
    at.image = static_cast<int>(image);
  }
  const Place target{at.image, phase_y + at.y * y.target_step, phase_x + at.x * x.target_step};
  const bool works = exists && target.y < y.targets;
  const int top = down.origin + at.y * y.advance, left = across.origin + at.x * x.advance;
  uint32_t source_channel = channel;
  if (S::kTakesOne) p.multiplier.split(source_channel);
  using Window = typename S::Cell[S::kWindow];
  const auto load_run = [&](Window& window, int row, int column) {
    p.source.load(window, source_channel,
                  {at.image, top + row * y.spacing, left + column * x.spacing},
                  S::kRun == 1 ? x.advance : 1);
  };
  Window next;
  if constexpr (kLooksAhead<S>) {
    work_beside_previous_kernel();  // It packs the weights, or makes their gradient.
    if (works) load_run(next, 0, 0);
  }
  await_previous_kernel();
  release_next_kernel();
  if (!works) return;

  float sums[S::kStrip][kChannels];
  start_sums(sums, p.bias, channel * kChannels);
  const auto add_run = [&](const Window& window, int row, int column) {
#pragma unroll
    for (int tap = 0; tap < S::kRun; ++tap) {
      const auto weight = p.weights.template at<S>(channel, down.first_tap + row * y.tap_step,
                                                   across.first_tap + (column + tap) * x.tap_step);
#pragma unroll
      for (int i = 0; i < S::kStrip * kChannels; ++i) {
        const int c = i % kChannels, cell = i / kChannels * S::kAdvance + tap;
        sums[i / kChannels][c] += weight[c] * static_cast<float>(window[cell][c]);
      }
    }
  };
#pragma unroll 1
  for (int row = 0; row < down.taps; ++row) {
    Window window;
    if constexpr (kLooksAhead<S>) {
#pragma unroll
      for (int i = 0; i < S::kWindow; ++i) window[i] = next[i];
      if (row + 1 < down.taps) load_run(next, row + 1, 0);
    }
#pragma unroll 1
    for (int column = 0; column < (S::kRun == 1 ? across.taps : 1); ++column) {
      if constexpr (!kLooksAhead<S>) load_run(window, row, column);
      add_run(window, row, column);
    }
  }

  const uint32_t start = p.target.offset(channel, target);
#pragma unroll
  for (int i = 0; i < S::kStrip; ++i) {
    typename S::Cell result;
    result.fill([&](int c) { return sums[i][c]; });
    if (target.x + i * x.target_step >= x.targets) break;
    p.target.cells[start + i * x.target_step * p.target.column_step] = result;
  }
}

}  // namespace

void gather(const Gather& job, const Context& context) {
  with_shape(job.target.dtype, job.take, job.sweeps.x, [&]<class S>(S) {
    const auto& [y, x] = job.sweeps;
    const View4& weight = job.weight;
    const auto channels = static_cast<int>(ceil_div(job.target.size.c, S::kChannels));
    const Raster strips = S::strips(job.target.size.n, y.count, x.count);
    const Params<S> p{
        .sweeps = job.sweeps,
        .source = Image<S>(job.source),
        .target = Image<S>(job.target),
        .weights = {weight.data, weight.dtype == DType::kFloat32,
                    static_cast<uint32_t>(weight.stride.n), static_cast<uint32_t>(weight.stride.h),
                    static_cast<uint32_t>(weight.stride.w)},
        .channels_inside = has_channels_inside(job.target),
        .bias = job.bias.present() ? job.bias : View4{},
        .strips = strips,
        .channels = Divisor(channels),
        .multiplier = Divisor(job.target.size.c / job.source.size.c),
        .phases_x = Divisor(x.phases),
        .phases_y = Divisor(y.phases),
        .threads = strips.size * channels};
    const unsigned blocks = ceil_div(p.threads, kThreads) * y.phases * x.phases;
    launch<gather_kernel<S>>(context, {blocks, kThreads}, p);
  });
}

}  // namespace tno::conv2d::depthwise
