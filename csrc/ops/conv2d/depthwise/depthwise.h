// Convolutions with one input and one output channel in each group, and the forward pass of those
// with several outputs. Tensors may have any layout.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

void depthwise_forward(const Problem& problem, const Forward& tensors, const Context& context);
void depthwise_backward(const Problem& problem, const Backward& tensors, const Context& context);

}  // namespace tno::conv2d
