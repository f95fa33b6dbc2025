// The order of the portable kernels, chosen so that the small ones hide behind the large ones.
#include "ops/conv2d/portable/portable.h"

#include "ops/conv2d/portable/kernels.h"
#include "ops/conv2d/stager.h"

namespace tno::conv2d {

using portable::as_chunks;
using portable::Chunks;
using portable::Direction;

void portable_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  portable::convolve({.sweeps = sweeps_of(problem, Direction::kForward),
                      .source = as_chunks(tensors.input, problem.groups, problem.dtype, context),
                      .weights = as_chunks(tensors.weight, 1, problem.dtype, context),
                      .target = tensors.output,
                      .bias = tensors.bias,
                      .activation = problem.fusion.activation,
                      .groups = problem.groups,
                      .strict = problem.strict},
                     context);
}

// Transpose, correlate, convolve, sum: the second and the last need nothing from the one before.
void portable_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  const DType dtype = problem.dtype;
  const int groups = problem.groups;
  const bool for_input = tensors.grad_input.present();
  const bool for_parameters = tensors.grad_weight.present() || tensors.grad_bias.present();
  const Ready ready = for_input ? Ready::kAlready : Ready::kAfterPrevious;

  const Chunks gradient = as_chunks(tensors.grad_output, groups, dtype, context);
  const Chunks input =
      tensors.grad_weight.present() ? as_chunks(tensors.input, groups, dtype, context) : gradient;
  const Chunks weights =
      for_input ? portable::transposed_chunks(tensors.weight, groups, dtype, context) : Chunks{};
  portable::Partials partials{};
  if (for_parameters) {
    partials =
        correlate(problem, input, gradient, tensors.grad_weight, tensors.grad_bias, ready, context);
  }
  const Stager stager(dtype, context);
  View4 target = tensors.grad_input;
  if (for_input) {
    if (target.dtype != dtype) target = stager.scratch(target.size);
    portable::convolve({.sweeps = sweeps_of(problem, Direction::kBackward),
                        .source = gradient,
                        .weights = weights,
                        .target = target,
                        .groups = groups,
                        .strict = problem.strict},
                       context);
  }
  if (for_parameters) sum_terms(partials, ready, context);
  stager.deliver(target, tensors.grad_input);
}

}  // namespace tno::conv2d
