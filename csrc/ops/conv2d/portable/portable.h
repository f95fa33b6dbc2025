// Convolutions of any geometry, as implicit matrix products on mma.sync (sm_80 and later). Tensors
// may have any layout. An activation's gradient must have been applied already.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

void portable_forward(const Problem& problem, const Forward& tensors, const Context& context);
void portable_backward(const Problem& problem, const Backward& tensors, const Context& context);

}  // namespace tno::conv2d
