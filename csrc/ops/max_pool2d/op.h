// Max pooling, for other ops to compose. All of these are differentiable.
//
// A position is row * width + column within its window: uint8 for windows of up to 256 cells, else
// int64. Positions have the pooled image's sizes, and any strides.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <tuple>

namespace tno::pool {

at::Tensor apply(const at::Tensor& input, at::IntArrayRef kernel_size, std::string_view backend);

// The pooled image and its positions.
std::tuple<at::Tensor, at::Tensor> with_positions(const at::Tensor& input,
                                                  at::IntArrayRef kernel_size,
                                                  std::string_view backend);

// The backward pass: an image of the given size with each value at its position, and zeros.
at::Tensor route(const at::Tensor& values, const at::Tensor& positions, at::IntArrayRef kernel_size,
                 c10::SymInt height, c10::SymInt width, bool channels_last,
                 std::string_view backend);

// Pools by known positions.
at::Tensor gather(const at::Tensor& input, const at::Tensor& positions, at::IntArrayRef kernel_size,
                  std::string_view backend);

}  // namespace tno::pool
