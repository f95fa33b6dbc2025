// Bottleneck: memory, nearly all of it the big image. The naive kernel spends far longer finding
// each element than moving it; core/windows.cuh finds up to 16 bytes and several rows at once.
#include "core/for_each.cuh"
#include "core/windows.cuh"
#include "ops/rearrange/formula.h"
#include "ops/upsample_nearest2d/formula.h"
#include "ops/upsample_nearest2d/pairs.cuh"

namespace tno::upsample {
namespace {

struct Sum {
  static constexpr bool kHasPositions = false;

  template <class F>
  struct Fold {
    F value = 0;

    __device__ void offer(F cell, uint32_t /*position*/) { value += cell; }
  };
};

bool is_nchw(const View4& image) {
  const auto [n, c, h, w] = image.size;
  const auto steps = [](int64_t size, int64_t stride, int64_t dense) {
    return size == 1 || stride == dense;
  };
  return steps(w, image.stride.w, 1) && steps(h, image.stride.h, w) &&
         steps(c, image.stride.c, h * w) && steps(n, image.stride.n, c * h * w);
}

// Such rows would be written in narrow pieces, whereas a flat kernel's vectors run on from row to
// row.
bool has_ragged_rows(const View4& input, const View4& output) {
  return is_nchw(input) && is_nchw(output) &&
         output.size.w * size_of(output.dtype) % kVectorBytes != 0;
}

bool suits_pairs(const View4& output, const Window& factors, const GpuInfo& gpu) {
  constexpr int64_t kSmallJob = 14'000;  // Elements for each multiprocessor.
  return factors.w == 2 && output.numel() > kSmallJob * gpu.multiprocessors &&
         output.numel() <= INT32_MAX && is_vector_aligned(output.data);
}

// Only long 16-bit rows of 2x2 windows have too many values to gather.
bool suits_flat_copy(const View4& output, const Window& factors) {
  constexpr int64_t kLongRow = 64;
  const bool gathers_slowly =
      size_of(output.dtype) == 2 && factors.is_2x2() && output.size.w >= kLongRow;
  return factors.w > 1 && !gathers_slowly;
}

Map as_flat_copy(const View4& input, const View4& output, const Window& factors) {
  const auto [n, c, h, w] = input.size;
  const int64_t row = output.size.w;
  return {.dtype = input.dtype,
          .rank = 4,
          .count = output.numel(),
          .data = {output.data, input.data},
          .size = {factors.w, w, factors.h, n * c * h},
          .stride = {{1, 0}, {factors.w, 1}, {row, 0}, {row * factors.h, w}}};
}

// Values are only moved, so neighbouring channels that fill no vector can still go as one element.
windows::Images with_channels_joined(windows::Images images) {
  const auto allow = [&](int lanes) {
    const int bytes = size_of(images.big.dtype);
    return windows::allows_lanes(images.big, bytes, &Dims4::c, lanes) &&
           windows::allows_lanes(images.small, bytes, &Dims4::c, lanes);
  };
  while (images.big.dtype != DType::kFloat64 && allow(2) &&
         !allow(kVectorBytes / size_of(images.big.dtype))) {
    for (View4* view : {&images.big, &images.small}) {
      view->dtype = view->dtype == DType::kFloat32 ? DType::kFloat64 : DType::kFloat32;
      view->size.c /= 2;
      view->stride = {view->stride.n / 2, 1, view->stride.h / 2, view->stride.w / 2};
    }
  }
  return images;
}

}  // namespace

void tuned_forward(const View4& input, const View4& output, const Window& factors,
                   const Context& context) {
  const bool is_ragged = has_ragged_rows(input, output);
  if (is_ragged && suits_pairs(output, factors, context.gpu)) {
    // A pair of doubles is a whole vector, so their rows are never ragged.
    return size_of(input.dtype) == 2 ? write_pairs<uint16_t>(input, output, context)
                                     : write_pairs<uint32_t>(input, output, context);
  }
  if (is_ragged && suits_flat_copy(output, factors)) {
    return rearrange::tuned_copy(as_flat_copy(input, output, factors), context);
  }
  const windows::Images images{output, input, {}, factors};
  // The 2x2 kernels have accesses of every width.
  windows::expand</*kRouted=*/false>(factors.is_2x2() ? images : with_channels_joined(images),
                                     context);
}

void tuned_backward(const View4& grad_output, const View4& grad_input, const Window& factors,
                    const Context& context) {
  with_cuda_dtype(grad_output.dtype, [&]<class T>(T) {
    windows::reduce<T, Sum>({grad_output, grad_input, {}, factors}, context);
  });
}

}  // namespace tno::upsample
