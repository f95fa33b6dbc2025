// 3x3 convolutions on Hopper where both channel counts are multiples of 8. Images are
// channels-last, in the problem's dtype, with aligned rows; those that are written are dense.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

void wide_forward(const Problem& problem, const Forward& tensors, const Context& context);

// `grad_output` is the gradient at the convolution's own output, before activation and pool.
void wide_backward(const Problem& problem, const Backward& tensors, const Context& context);

}  // namespace tno::conv2d
