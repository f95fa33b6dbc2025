// What conv_block reuses of conv2d's ops. Both convolutions are differentiable, and take batches.
#pragma once

#include <string_view>

#include "binding/op.h"
#include "ops/conv2d/layer.h"

namespace tno::conv2d {

struct Options {
  Geometry geometry;
  Precision precision;
  std::string_view backend;
};

at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight,
                    const std::optional<at::Tensor>& bias, const Options& options,
                    at::MemoryFormat format);

// `bias_dtype` is empty if that gradient is not wanted.
Gradients convolve_backward(const at::Tensor& grad_output, const at::Tensor& input,
                            const at::Tensor& weight, const Options& options, bool for_input,
                            bool for_weight, std::optional<at::ScalarType> bias_dtype);

// For a Function whose third argument is the bias, of which the backward pass needs only this.
void save_bias_dtype(AutogradContext* ctx, const std::optional<at::Tensor>& bias);
std::optional<at::ScalarType> wanted_bias_dtype(AutogradContext* ctx);

// Applies `op` to a batch, or to one image as a batch of one.
template <class Op>
at::Tensor as_batch(const at::Tensor& input, const Op& op) {
  return input.dim() == 4 ? op(input) : op(input.unsqueeze(0)).squeeze(0);
}

}  // namespace tno::conv2d
