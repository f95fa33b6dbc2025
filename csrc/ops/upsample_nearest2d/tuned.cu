// Bottleneck: memory, nearly all of it the big image. The naive kernel spends far longer finding
// each element than moving it; core/windows.cuh finds up to 16 bytes and several rows at once.
#include "core/for_each.cuh"
#include "core/windows.cuh"
#include "ops/rearrange/formula.h"
#include "ops/upsample_nearest2d/formula.h"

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

// Rows that are not whole vectors would be written in narrow pieces, whereas a copy's vectors run
// on from row to row. Only long 16-bit rows of 2x2 windows have too many values to gather.
bool suits_flat_copy(const View4& input, const View4& output, const Window& factors) {
  constexpr int64_t kLongRow = 64;
  const int bytes = size_of(output.dtype);
  const bool gathers_slowly = bytes == 2 && factors.is_2x2() && output.size.w >= kLongRow;
  return is_nchw(input) && is_nchw(output) && output.size.w * bytes % kVectorBytes != 0 &&
         factors.w > 1 && !gathers_slowly;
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

}  // namespace

void tuned_forward(const View4& input, const View4& output, const Window& factors,
                   const Context& context) {
  if (suits_flat_copy(input, output, factors)) {
    return rearrange::tuned_copy(as_flat_copy(input, output, factors), context);
  }
  windows::expand</*kRouted=*/false>({output, input, {}, factors}, context);
}

void tuned_backward(const View4& grad_output, const View4& grad_input, const Window& factors,
                    const Context& context) {
  with_cuda_dtype(grad_output.dtype, [&]<class T>(T) {
    windows::reduce<T, Sum>({grad_output, grad_input, {}, factors}, context);
  });
}

}  // namespace tno::upsample
