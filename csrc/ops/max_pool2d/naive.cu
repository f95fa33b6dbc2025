// One thread per written element: forward it searches a window, backward it asks whether it won.
#include "core/cells.cuh"
#include "ops/max_pool2d/formula.h"

namespace tno::pool {
namespace {

// Calls body(T{}, P{}).
template <class Body>
void with_types(const Images& images, const Body& body) {
  with_cuda_dtype(images.big.dtype, [&](auto element) {
    with_position_type(images.window, [&](auto position) { body(element, position); });
  });
}

}  // namespace

void naive_forward(const Images& images, const Context& context) {
  with_types(images, [&]<class T, class P>(T, P) {
    cuda_for_each_cell(context,
                       Maximum<T, P>{images.big, images.small, images.positions, images.window});
  });
}

void naive_backward(const Images& images, const Context& context) {
  with_types(images, [&]<class T, class P>(T, P) {
    cuda_for_each_cell(context,
                       Route<T, P>{images.small, images.big, images.positions, images.window});
  });
}

void naive_gather(const Images& images, const Context& context) {
  with_types(images, [&]<class T, class P>(T, P) {
    cuda_for_each_cell(context,
                       Gather<T, P>{images.big, images.small, images.positions, images.window});
  });
}

void naive_indices(const View4& indices, const View4& positions, const Window& window,
                   int64_t input_width, const Context& context) {
  with_position_type(window, [&]<class P>(P) {
    cuda_for_each_cell(context, PlaneIndex<P>{indices, positions, window, input_width});
  });
}

}  // namespace tno::pool
