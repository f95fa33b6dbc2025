// Hands a layer to its family of kernels, with its gradient carried back through what is fused.
#include "ops/conv2d/tuned.h"

#include "ops/conv2d/depthwise/depthwise.h"
#include "ops/conv2d/expand_gradient.h"
#include "ops/conv2d/narrow/narrow.h"
#include "ops/conv2d/pointwise/pointwise.h"
#include "ops/conv2d/portable/portable.h"
#include "ops/conv2d/stager.h"
#include "ops/conv2d/thin/thin.h"
#include "ops/conv2d/wide/wide.h"

namespace tno::conv2d {

void tuned_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  const Family family = choose(problem, context.gpu).family;
  if (family == Family::kNarrow) return narrow_forward(problem, tensors, context);
  if (family == Family::kPortable) return portable_forward(problem, tensors, context);
  if (family == Family::kDepthwise) return depthwise_forward(problem, tensors, context);
  if (family == Family::kPointwise) return pointwise_forward(problem, tensors, context);
  if (family == Family::kWide) return wide_forward(problem, tensors, context);
  thin_forward(problem, tensors, context);
}

void tuned_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  const Family family = choose(problem, context.gpu).backward_family;
  const bool activated = problem.fusion.activation.kind != ActivationKind::kIdentity;
  // A thin input's kernels expand the gradient as they load it where that saves most: behind a
  // pool, or where only one of them reads it and it needs no copy anyway.
  const bool expands_itself =
      family == Family::kThinInput &&
      (problem.fusion.pool ||
       (!tensors.grad_input.present() && is_dense(tensors.grad_output, problem.dtype)));

  const Stager stager(problem.dtype, context);
  Problem remaining = problem;
  Backward staged = tensors;
  Ready weights = Ready::kAfterPrevious;
  if ((activated || problem.fusion.pool) && !expands_itself) {
    const View4 expanded = stager.scratch(
        {problem.input.n, problem.out_channels, problem.conv_height, problem.conv_width});
    expand_gradient(problem.fusion, staged, expanded, context);
    staged.grad_output = expanded;
    weights = Ready::kAlready;
    remaining.fusion = {.upsample = problem.fusion.upsample};
  }
  if (family == Family::kDepthwise) return depthwise_backward(remaining, staged, context);
  if (staged.grad_input.present() && suits_pointwise_gradient(remaining)) {
    pointwise_gradient(remaining, staged, context);
    staged.grad_input = {};
    if (!staged.grad_weight.present() && !staged.grad_bias.present()) return;
  }
  if (family == Family::kWide) return wide_backward(remaining, staged, weights, context);
  if (family == Family::kNarrow) return narrow_backward(remaining, staged, context);
  if (family == Family::kPortable) return portable_backward(remaining, staged, context);
  thin_backward(remaining, staged, context);
}

}  // namespace tno::conv2d
