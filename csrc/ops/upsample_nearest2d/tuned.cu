// Bottleneck: memory, four fifths of it the big image. The naive kernel spends far longer finding
// each element than moving it; core/windows.cuh finds up to 16 bytes and two rows at a time.
#include "core/for_each.cuh"
#include "core/windows.cuh"
#include "ops/upsample_nearest2d/formula.h"

namespace tno::upsample {
namespace {

struct SumOfFour {
  static constexpr bool kHasPositions = false;

  template <class T>
  __device__ static T reduce(const T (&cells)[4], uint8_t& /*position*/) {
    return narrow<T>((widen(cells[0]) + widen(cells[1])) + (widen(cells[2]) + widen(cells[3])));
  }
};

}  // namespace

void tuned_forward(const View4& input, const View4& output, const Context& context) {
  windows::expand</*kRouted=*/false>({output, input, {}}, context);
}

void tuned_backward(const View4& grad_output, const View4& grad_input, const Context& context) {
  with_cuda_dtype(grad_output.dtype, [&]<class T>(T) {
    windows::reduce<T, SumOfFour>({grad_output, grad_input, {}}, context);
  });
}

}  // namespace tno::upsample
