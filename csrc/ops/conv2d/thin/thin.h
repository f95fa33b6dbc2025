// Convolutions with 1 to 4 channels on one side and 8 or more on the other, 3x3 or 5x5, with any
// padding below the kernel size. The layer is thin-input when its input is the narrow side. A pool
// needs a multiple of 8 output channels.
#pragma once

#include "core/context.h"
#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

// Thin-input layers may fuse an activation and a pool; thin-output ones an upsample and an
// activation.
void thin_forward(const Problem& problem, const Forward& tensors, const Context& context);

// Thin-input layers may fuse an activation and a pool, if the input's gradient is not wanted;
// thin-output ones an upsample.
void thin_backward(const Problem& problem, const Backward& tensors, const Context& context);

}  // namespace tno::conv2d
