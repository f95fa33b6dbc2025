// One thread per element of each result, running the formula of formula.h.
#include "core/for_each.cuh"
#include "ops/conv2d/formula.h"

namespace tno::conv2d {

void naive_forward(const ForwardArgs& args, const Context& context) {
  with_cuda_dtype(args.output.dtype, [&]<class T>(T) {
    cuda_for_each(context, args.output.numel(), OutputElement<T>{args});
  });
}

// An absent gradient has no elements, so it launches nothing.
void naive_backward(const BackwardArgs& args, const Context& context) {
  with_cuda_dtype(args.grad_output.dtype, [&]<class T>(T) {
    cuda_for_each(context, args.grad_input.numel(), InputGradientElement<T>{args});
    cuda_for_each(context, args.grad_weight.numel(), WeightGradientElement<T>{args});
    cuda_for_each(context, args.grad_bias.numel(), BiasGradientElement<T>{args});
  });
}

}  // namespace tno::conv2d
