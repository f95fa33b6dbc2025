// 1x1 layers with so few channels on one side that plain multiplies keep up with memory. One launch
// reads the weights as they lie. Nothing is fused.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

bool suits_pointwise(const Problem& problem);
void pointwise_forward(const Problem& problem, const Forward& tensors, const Context& context);

// The input's gradient is such a layer too, with inputs and outputs exchanged.
bool suits_pointwise_gradient(const Problem& problem);
void pointwise_gradient(const Problem& problem, const Backward& tensors, const Context& context);

}  // namespace tno::conv2d
