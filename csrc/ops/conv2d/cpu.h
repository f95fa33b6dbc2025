// conv2d on the CPU: the formula, and a faster path through matrix products.
#pragma once

#include <ATen/core/Tensor.h>

#include "ops/conv2d/formula.h"
#include "ops/conv2d/layer.h"

namespace tno::conv2d {

void formula_forward(const ForwardArgs& args);
void formula_backward(const BackwardArgs& args);

void im2col_forward(const Geometry& geometry, const at::Tensor& input, const at::Tensor& weight,
                    const at::Tensor& bias, const at::Tensor& output);
void im2col_backward(const Geometry& geometry, const at::Tensor& grad_output,
                     const at::Tensor& input, const at::Tensor& weight, const Gradients& gradients);

}  // namespace tno::conv2d
