// Which layers the pointwise kernels take. Plain host code: it needs no GPU.
#include "ops/conv2d/pointwise/kernels.h"
#include "ops/conv2d/pointwise/pointwise.h"
#include "ops/conv2d/portable/portable.h"

namespace tno::conv2d {
namespace {

using pointwise::kQuad;

// Measured on an H100.
bool keeps_up(const Problem& problem, int64_t sources, int64_t targets) {
  if (!is_pointwise(problem) || (!problem.planar && problem.groups > 1)) return false;
  const int64_t inputs = sources / problem.groups, outputs = targets / problem.groups;
  const int64_t plane = problem.conv_height * problem.conv_width;
  const bool in_quads =
      problem.planar && plane == problem.input.h * problem.input.w && plane % kQuad == 0;
  if (inputs <= (in_quads ? 2 : 1) * kMaxThinChannels) return true;
  // More inputs come in several turns, and it takes many pixels to hide the waits.
  constexpr int64_t kPixelsPerInput = 4096;
  return outputs <= (problem.planar ? kQuad : 1) &&
         inputs <= (in_quads ? pointwise::kMostInputs : 2 * kMaxThinChannels) &&
         problem.input.n * plane * problem.groups >= kPixelsPerInput * inputs;
}

}  // namespace

bool suits_pointwise(const Problem& problem) {
  return problem.fusion.activation.kind == ActivationKind::kIdentity &&
         keeps_up(problem, problem.input.c, problem.out_channels);
}

bool suits_pointwise_gradient(const Problem& problem) {
  return problem.stride.y == 1 && problem.stride.x == 1 &&
         keeps_up(problem, problem.out_channels, problem.input.c);
}

}  // namespace tno::conv2d
