// An upsample and a convolution together are the input gradient of a layer with stride 2, whose
// kernel is one tap longer: each of its taps is the sum of the 2 x 2 that fall on one small pixel.
// So the large input is never written, and a 3x3 kernel takes 4/9 of the multiplies.
#include "core/for_each.cuh"
#include "ops/conv2d/fold.h"
#include "ops/conv2d/portable/kernels.h"

namespace tno::conv2d::portable {
namespace {

// Each target element is the sum of a 2 x 2 window of the source's taps, counted from the far end.
// Folding and its gradient differ only in which side has the extra tap.
struct SumWindows {
  View4 source, target;
  // The digits of a thread's index: a run of channels, the tap, n, and the runs.
  Divisor by_run, by_width, by_height, by_n;
  uint32_t run;

  __device__ void operator()(int64_t thread) const {
    auto runs = static_cast<uint32_t>(thread);
    const uint32_t in_run = by_run.split(runs), w = by_width.split(runs), h = by_height.split(runs);
    const uint32_t n = by_n.split(runs), c = runs * run + in_run;
    if (c >= target.size.c) return;
    const auto last_row = static_cast<uint32_t>(min(source.size.h, target.size.h));
    const auto last_column = static_cast<uint32_t>(min(source.size.w, target.size.w));
    float sum = 0;
#pragma unroll
    for (int cell = 0; cell < 4; ++cell) {
      const uint32_t y = last_row - h - cell / 2, x = last_column - w - cell % 2;
      if (c < source.size.c && y < source.size.h && x < source.size.w) {
        sum += load_any(source, source.offset(n, c, y, x));
      }
    }
    store_any(target, target.offset(n, c, h, w), sum);
  }
};

void sum_windows(const View4& source, const View4& target, const Context& context) {
  const Dims4& size = target.size;
  // A run fills the target's sectors, and the rest follows the source.
  const auto run =
      static_cast<uint32_t>(is_planar(target) ? 1 : kSectorBytes / size_of(target.dtype));
  cuda_for_each(context, size.n * round_up(size.c, run) * size.h * size.w,
                SumWindows{source, target, Divisor(run), Divisor(size.w), Divisor(size.h),
                           Divisor(size.n), run});
}

}  // namespace

Problem strided_twin(const Problem& problem) {
  return {.dtype = problem.dtype,
          .input = {problem.input.n, problem.out_channels, problem.conv_height, problem.conv_width},
          .out_channels = problem.input.c,
          .kernel = problem.kernel + 1,
          .pad_top = problem.kernel - 1 - problem.pad_top,
          .pad_left = problem.kernel_width - 1 - problem.pad_left,
          .conv_height = problem.input.h,
          .conv_width = problem.input.w,
          .kernel_width = problem.kernel_width + 1,
          .stride = {2, 2},
          .strict = problem.strict};
}

Chunks folded_chunks(const View4& weight, DType dtype, const Context& context) {
  const Dims4& size = weight.size;
  const int chunks = chunks_for(size.c, dtype);
  const View4 folded =
      Stager(dtype, context)
          .scratch({size.n, chunks * kVectorBytes / size_of(dtype), size.h + 1, size.w + 1});
  if (can_fold(weight)) {
    FoldedPlaces places{};
    for (int sum = 0; sum <= size.h; ++sum) places[sum] = static_cast<int>(size.h) - sum;
    fold(weight, folded, places, Ready::kAfterPrevious, context);
  } else {
    sum_windows(weight, folded, context);
  }
  return {folded.data, chunks, chunks};
}

void unfold(const View4& folded_gradient, const View4& grad_weight, const Context& context) {
  sum_windows(folded_gradient, grad_weight, context);
}

}  // namespace tno::conv2d::portable
