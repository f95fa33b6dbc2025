// 3x3 convolutions on Hopper where both channel counts are multiples of 8. Images have the
// problem's dtype. Those that are read have aligned pixels (and in strict float32 are dense); those
// that are written are dense channels-last or, with no pool and not as the large side of an
// upsample, have pixel pairs (see layouts.h).
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

void wide_forward(const Problem& problem, const Forward& tensors, const Context& context);

// `grad_output` is the gradient at the convolution's own output, before activation and pool.
void wide_backward(const Problem& problem, const Backward& tensors, const Context& context);

}  // namespace tno::conv2d
