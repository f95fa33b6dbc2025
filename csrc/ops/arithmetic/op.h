// Broadcasting, for other ops to use.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace tno::arithmetic {

// The gradient of an operand of these sizes, which was broadcast to the shape of `grad`.
at::Tensor sum_to(const at::Tensor& grad, c10::SymIntArrayRef sizes, std::string_view backend);

}  // namespace tno::arithmetic
