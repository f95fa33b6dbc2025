// States each pass of a layer as a job for convolve or correlate.
#include "ops/conv2d/portable/portable.h"

#include "ops/conv2d/portable/kernels.h"

namespace tno::conv2d {
namespace portable {
namespace {

Sweeps sweeps_for(const Problem& problem, Direction direction) {
  if (!problem.fusion.upsample) return sweeps_of(problem, direction);
  return sweeps_of(strided_twin(problem),
                   direction == Direction::kForward ? Direction::kBackward : Direction::kForward);
}

Planes as_planes(const Problem& problem, const View4& image) {
  if (!is_pointwise(problem) || !is_planar(image) || image.dtype != problem.dtype) return {};
  const Dims4& size = image.size;
  const bool reads_all = problem.conv_height == size.h && problem.conv_width == size.w;
  const int piece = reads_all ? pixels_at_once(image) : 1, bytes = size_of(image.dtype);
  constexpr int kLeastCopyBytes = 4;
  return {image, static_cast<int>(size.c / problem.groups),
          piece * bytes < kLeastCopyBytes ? 0 : piece};
}

Chunks weights_for(const Problem& problem, const View4& weight, Direction direction,
                   const Context& context) {
  const bool forward = direction == Direction::kForward;
  if (problem.fusion.upsample) {
    return folded_chunks(forward ? weight : transposed(weight), problem.dtype, context);
  }
  return forward ? as_chunks(weight, 1, problem.dtype, context)
                 : transposed_chunks(weight, problem.groups, problem.dtype, context);
}

// The twin's input is this layer's gradient, so the bias's gradient needs a pass of its own.
Partials correlate_twin(const Problem& problem, const Chunks& input, const Chunks& gradient,
                        const View4& folded, const View4& grad_bias, Ready ready,
                        const Context& context) {
  Partials partials{};
  if (grad_bias.present()) {
    partials.bias = correlate(problem, gradient, gradient, {}, grad_bias, ready, context).bias;
  }
  if (folded.present()) {
    partials.weight =
        correlate(strided_twin(problem), gradient, input, folded, {}, ready, context).weight;
  }
  return partials;
}

}  // namespace
}  // namespace portable

using portable::as_chunks;
using portable::Chunks;
using portable::Direction;

void portable_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  const portable::Planes planes = portable::as_planes(problem, tensors.input);
  portable::convolve(
      {.sweeps = portable::sweeps_for(problem, Direction::kForward),
       .planes = planes,
       .source = planes.piece != 0
                     ? Chunks{}
                     : as_chunks(tensors.input, problem.groups, problem.dtype, context),
       .weights = portable::weights_for(problem, tensors.weight, Direction::kForward, context),
       .target = tensors.output,
       .bias = tensors.bias,
       .activation = problem.fusion.activation,
       .pool = problem.fusion.pool,
       .positions = tensors.positions,
       .groups = problem.groups,
       .strict = problem.strict},
      context);
}

void portable_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  const DType dtype = problem.dtype;
  const int groups = problem.groups;
  const View4& grad_weight = tensors.grad_weight;
  const portable::Planes input_planes = portable::as_planes(problem, tensors.input);
  const portable::Planes planes = portable::as_planes(problem, tensors.grad_output);
  const bool correlates_planes =
      grad_weight.present() && input_planes.piece != 0 && planes.piece != 0;
  const bool convolves_planes = planes.piece != 0 && problem.stride.y == 1 && problem.stride.x == 1;
  const bool needs_chunks =
      (tensors.grad_input.present() && !convolves_planes) ||
      (!correlates_planes && (grad_weight.present() || tensors.grad_bias.present()));
  const Chunks gradient =
      needs_chunks ? as_chunks(tensors.grad_output, groups, dtype, context) : Chunks{};
  const Chunks input = grad_weight.present() && !correlates_planes
                           ? as_chunks(tensors.input, groups, dtype, context)
                           : gradient;
  View4 folded{};
  if (problem.fusion.upsample && grad_weight.present()) {
    const Dims4& size = grad_weight.size;
    folded = Stager(DType::kFloat32, context).scratch({size.c, size.n, size.h + 1, size.w + 1});
    // With the taps innermost, each sum's four terms lie together.
    folded.stride = {folded.stride.n, folded.size.h * folded.size.w, folded.size.w, 1};
  }
  portable::overlap_gradients(
      tensors, dtype, context,
      [&] { return portable::weights_for(problem, tensors.weight, Direction::kBackward, context); },
      [&](Ready ready) {
        if (correlates_planes)
          return correlate_planes(problem, input_planes, planes, tensors, ready, context);
        return problem.fusion.upsample ? portable::correlate_twin(problem, input, gradient, folded,
                                                                  tensors.grad_bias, ready, context)
                                       : correlate(problem, input, gradient, grad_weight,
                                                   tensors.grad_bias, ready, context);
      },
      [&](const Chunks& weights, const View4& target) {
        portable::convolve({.sweeps = portable::sweeps_for(problem, Direction::kBackward),
                            .planes = convolves_planes ? planes : portable::Planes{},
                            .source = gradient,
                            .weights = weights,
                            .target = target,
                            .groups = groups,
                            .strict = problem.strict},
                           context);
        return target;
      });
  if (folded.present()) portable::unfold(portable::transposed(folded), grad_weight, context);
}

}  // namespace tno::conv2d
