// Upsampling, for other ops to compose.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace tno::upsample {

// Differentiable. Unlike the public op, it keeps the input's dtype under autocast.
at::Tensor apply(const at::Tensor& input, at::IntArrayRef scale_factor, std::string_view backend);

// The backward pass: the sum of each window.
at::Tensor apply_backward(const at::Tensor& grad_output, at::IntArrayRef scale_factor,
                          bool channels_last, std::string_view backend);

}  // namespace tno::upsample
