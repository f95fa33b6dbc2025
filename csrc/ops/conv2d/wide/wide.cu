// The order of the wide kernels, chosen so that the small ones hide behind the large ones.
#include "ops/conv2d/wide/wide.h"

#include "ops/conv2d/wide/kernels.h"

namespace tno::conv2d {
namespace {

using wide::Direction;

bool needs_packing(const Problem& problem, const View4& weight) {
  return problem.fusion.upsample || problem.strict || weight.dtype != problem.dtype ||
         !is_channels_last(weight) || !is_vector_aligned(weight.data) ||
         weight.size.n % wide::TapMatrices::kRowMultiple != 0;
}

View4 operand(const Problem& problem, const View4& image, Direction direction,
              const Context& context) {
  return problem.strict ? split_values(image, direction, context) : image;
}

Ready ready_if(bool condition) { return condition ? Ready::kAlready : Ready::kAfterPrevious; }

}  // namespace

void wide_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  const wide::Stencil stencil = wide::stencil_of(problem);
  const View4& weight = tensors.weight;
  const View4 input = operand(problem, tensors.input, Direction::kForward, context);
  const bool pack = needs_packing(problem, weight);
  const wide::TapMatrices weights =
      pack ? pack_weights(weight, problem.dtype, stencil, Direction::kForward, context)
           : wide::TapMatrices{weight.data, weight.stride.n, weight.stride.w};
  wide::convolve({.input = input,
                  .output = tensors.output,
                  .stencil = stencil,
                  .direction = Direction::kForward,
                  .weights = weights,
                  .bias = tensors.bias,
                  .activation = problem.fusion.activation,
                  .pool = problem.fusion.pool,
                  .positions = tensors.positions,
                  .input_ready = ready_if(pack),
                  .weights_ready = Ready::kAfterPrevious},
                 context);
}

// Pack, correlate, convolve, sum: none of them needs the kernel just before it, so the two large
// ones can share the GPU.
void wide_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  const wide::Stencil stencil = wide::stencil_of(problem);
  const bool for_input = tensors.grad_input.present();
  const bool for_parameters = tensors.grad_weight.present() || tensors.grad_bias.present();

  const View4 gradient = operand(problem, tensors.grad_output, Direction::kBackward, context);
  // The bias gradient rides along with the first block of input channels, and needs no other.
  View4 input =
      for_parameters ? operand(problem, tensors.input, Direction::kForward, context) : View4{};
  if (!tensors.grad_weight.present()) input.size.c = 1;

  wide::Convolution to_input{.input = gradient,
                             .output = tensors.grad_input,
                             .stencil = reversed(stencil),
                             .direction = Direction::kBackward,
                             .input_ready = Ready::kAlready,
                             .weights_ready = ready_if(for_parameters)};
  Context weight_context = context;
  Context input_context = context;
  if (for_input && for_parameters) {
    const wide::Shares shares =
        share_gpu(shape_of(input, gradient, stencil), shape_of(to_input), context.gpu);
    weight_context.gpu.multiprocessors = shares.weight_gradient;
    input_context.gpu.multiprocessors = shares.input_gradient;
  }

  wide::Partials partials{};
  if (for_input) {
    to_input.weights =
        pack_weights(tensors.weight, problem.dtype, stencil, Direction::kBackward, context);
  }
  if (for_parameters) {
    partials = correlate(input, gradient, stencil, tensors.grad_bias.present(), ready_if(for_input),
                         weight_context);
  }
  if (for_input) wide::convolve(to_input, input_context);
  if (for_parameters) {
    sum_partials(partials, tensors.grad_weight, tensors.grad_bias, ready_if(for_input), context);
  }
}

}  // namespace tno::conv2d
