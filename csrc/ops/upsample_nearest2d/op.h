// Upsampling, for other ops to compose.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace tno::upsample {

// Differentiable. Unlike the public op, it keeps the input's dtype under autocast.
at::Tensor apply(const at::Tensor& input, at::IntArrayRef scale_factor, std::string_view backend);

}  // namespace tno::upsample
