// Convolutions with many channels on both sides, on Hopper's wgmma. They stage their own operands.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

void wide_forward(const Problem& problem, const Forward& tensors, const Context& context);

// `grad_output` is the gradient at the convolution's own output, before activation and pool.
// Where a kernel of ours has just made it, `weights` can be kAlready.
void wide_backward(const Problem& problem, const Backward& tensors, Ready weights,
                   const Context& context);

}  // namespace tno::conv2d
