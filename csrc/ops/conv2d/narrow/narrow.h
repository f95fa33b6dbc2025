// Convolutions with few channels in a group, on one side or both: small groups, stems, and thin
// layers of any geometry. Tensors may have any layout, and are read and written as they lie.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

// Whether these kernels can run a layer, and whether they usually should.
bool fits_narrow(const Problem& problem);
bool suits_narrow(const Problem& problem);

// Fuses everything.
void narrow_forward(const Problem& problem, const Forward& tensors, const Context& context);
// Fuses an upsample.
void narrow_backward(const Problem& problem, const Backward& tensors, const Context& context);

}  // namespace tno::conv2d
