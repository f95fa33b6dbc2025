// Copies between layouts, for other ops' kernels to use.
#pragma once

#include <ATen/core/Tensor.h>

#include "binding/call.h"

namespace tno::rearrange {

// On the call's backend. The tensors have one dtype and device, and `from` broadcasts to `to`.
void copy(const Call& call, const at::Tensor& from, const at::Tensor& to);

}  // namespace tno::rearrange
