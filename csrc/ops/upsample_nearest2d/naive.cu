// One thread per written element: forward it copies a pixel, backward it adds up a window.
#include "core/cells.cuh"
#include "ops/upsample_nearest2d/formula.h"

namespace tno::upsample {

void naive_forward(const View4& input, const View4& output, const Window& factors,
                   const Context& context) {
  with_cuda_dtype(input.dtype, [&]<class T>(T) {
    cuda_for_each_cell(context, Repeat<T>{input, output, factors});
  });
}

void naive_backward(const View4& grad_output, const View4& grad_input, const Window& factors,
                    const Context& context) {
  with_cuda_dtype(grad_output.dtype, [&]<class T>(T) {
    cuda_for_each_cell(context, SumWindow<T>{grad_output, grad_input, factors});
  });
}

}  // namespace tno::upsample
