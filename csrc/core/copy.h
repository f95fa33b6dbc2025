// Moves an image batch between layouts and element types.
#pragma once

#include "core/context.h"
#include "core/view.h"

namespace tno {

// The views have equal sizes and any strides, and both or neither are float64. Between NCHW and
// channels-last it runs near the speed of a plain copy, at any size and alignment.
void copy_image(const View4& from, const View4& to, const Context& context);

}  // namespace tno
