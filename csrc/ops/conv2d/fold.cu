// Bottleneck: instructions, if each sum fetches its own four taps. So a thread takes the whole
// kernel of one pair of channels, and loads each tap once.
#include "ops/conv2d/fold.h"

#include "core/divisor.h"
#include "core/element.cuh"
#include "core/launch.cuh"

namespace tno::conv2d {
namespace {

constexpr int kThreads = 128;

struct Params {
  View4 weight, folded;
  int64_t row_offsets[FoldedPlaces().size()], column_offsets[FoldedPlaces().size()];
  // The digits of a thread's index: a run of channels, n, and the runs.
  Divisor by_run, by_n;
  int run;
  uint32_t threads;
  Ready ready;
};

template <class To, int kTaps>
__device__ __forceinline__ void fold_kernel_of(const Params& p, uint32_t n, uint32_t c) {
  const View4& weight = p.weight;
  float taps[kTaps + 2][kTaps + 2] = {};  // With zeros all around.
  if (n < weight.size.n && c < weight.size.c) {
    with_element(weight.dtype, [&]<class From>(From) {
      const From* row = &weight.at<From>(n, c, 0, 0);
#pragma unroll
      for (int y = 1; y <= kTaps; ++y, row += weight.stride.h) {
#pragma unroll
        for (int x = 1; x <= kTaps; ++x)
          taps[y][x] = static_cast<float>(row[(x - 1) * weight.stride.w]);
      }
    });
  }
  To* const first = &p.folded.at<To>(n, c, 0, 0);
#pragma unroll
  for (int y = 0; y <= kTaps; ++y) {
#pragma unroll
    for (int x = 0; x <= kTaps; ++x) {
      const float sum = (taps[y][x] + taps[y][x + 1]) + (taps[y + 1][x] + taps[y + 1][x + 1]);
      (first + p.row_offsets[y])[p.column_offsets[x]] = static_cast<To>(sum);
    }
  }
}

template <class To, int kTaps>
__global__ void __launch_bounds__(kThreads) fold_weights(const __grid_constant__ Params p) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  uint32_t runs = index;
  const uint32_t in_run = p.by_run.split(runs), n = p.by_n.split(runs), c = runs * p.run + in_run;
  await_data(p.ready);
  release_next_kernel();
  if (index < p.threads && c < p.folded.size.c) fold_kernel_of<To, kTaps>(p, n, c);
  if (index == 0) await_previous_kernel();
}

}  // namespace

void fold(const View4& weight, const View4& folded, const FoldedPlaces& places, Ready ready,
          const Context& context) {
  // Neighbouring threads fill a sector, and then follow the source's own order.
  const Dims4& size = folded.size;
  const auto run = static_cast<int>(
      weight.stride.n < weight.stride.c ? kSectorBytes / size_of(folded.dtype) : size.c);
  Params p{.weight = weight,
           .folded = folded,
           .by_run = Divisor(run),
           .by_n = Divisor(size.n),
           .run = run,
           .threads = static_cast<uint32_t>(size.n * round_up(size.c, run)),
           .ready = ready};
  for (size_t i = 0; i < places.size(); ++i) {
    p.row_offsets[i] = places[i] * folded.stride.h;
    p.column_offsets[i] = places[i] * folded.stride.w;
  }
  const LaunchShape shape{ceil_div(p.threads, kThreads), kThreads};
  with_element(folded.dtype, [&]<class To>(To) {
    if (weight.size.h == 3) return launch<fold_weights<To, 3>>(context, shape, p);
    launch<fold_weights<To, 5>>(context, shape, p);
  });
}

}  // namespace tno::conv2d
