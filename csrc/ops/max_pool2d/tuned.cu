// Bottleneck: memory. torch writes an 8-byte index beside each 2- or 4-byte output, and reads it
// back for the gradient. Here the winner takes one byte, and the backward pass writes each cell
// once, zeros included, with the wide accesses of core/windows.cuh.
#include "core/for_each.cuh"
#include "core/windows.cuh"
#include "ops/max_pool2d/formula.h"

namespace tno::pool {
namespace {

struct MaximumOfFour {
  static constexpr bool kHasPositions = true;

  template <class T>
  __device__ static T reduce(const T (&cells)[4], uint8_t& position) {
    Leader<Compute<T>, int> leader{widen(cells[0])};
#pragma unroll
    for (int cell = 1; cell < 4; ++cell) leader.offer(widen(cells[cell]), cell);
    position = static_cast<uint8_t>(leader.position);
    return narrow<T>(leader.value);
  }
};

}  // namespace

void tuned_forward(const Images& images, const Context& context) {
  with_cuda_dtype(images.big.dtype, [&]<class T>(T) {
    windows::reduce<T, MaximumOfFour>({images.big, images.small, images.positions}, context);
  });
}

void tuned_backward(const Images& images, const Context& context) {
  windows::expand</*kRouted=*/true>({images.big, images.small, images.positions}, context);
}

}  // namespace tno::pool
