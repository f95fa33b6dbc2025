// States each pass of a thin layer as a job for expand, contract or correlate.
#include "ops/conv2d/thin/thin.h"

#include <utility>

#include "ops/conv2d/stager.h"
#include "ops/conv2d/thin/pass.h"

namespace tno::conv2d {
namespace {

bool has_thin_input(const Problem& problem) { return problem.input.c <= kMaxThinChannels; }

thin::Pass forward_pass(const Problem& problem, View4 input, View4 output, View4 weight,
                        View4 bias) {
  // Absent tensors need sizes too.
  input.size = problem.input;
  output.size = problem.output();
  weight.size = {problem.out_channels, problem.input.c, problem.kernel, problem.kernel};
  bias.size = {1, problem.out_channels, 1, 1};

  thin::Pass pass{};
  pass.dtype = problem.dtype;
  pass.strict = problem.strict;
  pass.wide = output;
  pass.thin = input;
  pass.filter = weight;
  pass.bias = bias;
  pass.kernel = problem.kernel;
  pass.pad_top = problem.pad_top;
  pass.pad_left = problem.pad_left;
  pass.fusion = problem.fusion;
  if (!has_thin_input(problem)) {
    std::swap(pass.wide, pass.thin);
    std::swap(pass.filter.size.n, pass.filter.size.c);
    std::swap(pass.filter.stride.n, pass.filter.stride.c);
  }
  return pass;
}

// Source and target change places: the taps run backwards, and the padding is what is left.
thin::Pass reversed(thin::Pass pass) {
  const int last = pass.kernel - 1;
  View4& filter = pass.filter;
  if (filter.present()) {
    const int64_t last_tap = filter.offset(0, 0, last, last);
    filter.data = static_cast<char*>(filter.data) + last_tap * size_of(filter.dtype);
  }
  filter.stride.h = -filter.stride.h;
  filter.stride.w = -filter.stride.w;
  pass.pad_top = last - pass.pad_top;
  pass.pad_left = last - pass.pad_left;
  return pass;
}

// Where expand can write a wide image: in place, or else to scratch.
View4 target_for(const Problem& problem, const View4& image, const Stager& stager) {
  const bool in_planes = image.dtype == problem.dtype && has_pixel_pairs(image) &&
                         !problem.fusion.upsample && !problem.fusion.pool;
  return in_planes || is_dense(image, problem.dtype) ? image : stager.scratch(image.size);
}

// What correlate can read of a wide image: itself, or else a copy.
View4 source_for(const Problem& problem, const View4& image, const Stager& stager) {
  const Fusion& fusion = problem.fusion;
  const bool in_planes =
      image.dtype == problem.dtype && image.stride.w == 1 && image.stride.c != 1 &&
      image.size.w * size_of(image.dtype) % kVectorBytes == 0 &&
      steps_are_aligned(image, image.size.c, image.stride.c, kVectorBytes) && !fusion.upsample &&
      !fusion.pool && fusion.activation.kind == ActivationKind::kIdentity;
  return in_planes ? image : stager.dense(image);
}

bool wants_parameters(const Backward& tensors) {
  return tensors.grad_weight.present() || tensors.grad_bias.present();
}

thin::Pass to_input(const Problem& problem, const Backward& tensors, const View4& grad_input,
                    const View4& gradient) {
  thin::Pass pass = reversed(forward_pass(problem, grad_input, gradient, tensors.weight, {}));
  if (wants_parameters(tensors)) pass.ready = Ready::kAlready;
  return pass;
}

void thin_input_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  const Stager stager(problem.dtype, context);
  const bool for_input = tensors.grad_input.present();
  const View4 gradient = for_input ? stager.dense(tensors.grad_output)
                                   : source_for(problem, tensors.grad_output, stager);
  const bool activated = problem.fusion.activation.kind != ActivationKind::kIdentity;
  const thin::SavedOutput saved{activated ? stager.dense(tensors.output).data : nullptr,
                                tensors.positions};
  if (wants_parameters(tensors)) {
    thin::correlate(
        forward_pass(problem, tensors.input, gradient, tensors.grad_weight, tensors.grad_bias),
        saved, thin::BiasSide::kWide, context);
  }
  if (!for_input) return;
  thin::contract(to_input(problem, tensors, tensors.grad_input, gradient), saved, context);
}

void thin_output_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  const Stager stager(problem.dtype, context);
  if (wants_parameters(tensors)) {
    const View4 input =
        tensors.grad_weight.present() ? source_for(problem, tensors.input, stager) : View4{};
    thin::correlate(reversed(forward_pass(problem, input, tensors.grad_output, tensors.grad_weight,
                                          tensors.grad_bias)),
                    {}, thin::BiasSide::kThin, context);
  }
  if (!tensors.grad_input.present()) return;
  const View4 target = target_for(problem, tensors.grad_input, stager);
  thin::expand(to_input(problem, tensors, target, tensors.grad_output), nullptr, context);
  stager.deliver(target, tensors.grad_input);
}

}  // namespace

void thin_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  const Stager stager(problem.dtype, context);
  const auto pass = [&](const View4& input, const View4& output) {
    return forward_pass(problem, input, output, tensors.weight, tensors.bias);
  };
  if (!has_thin_input(problem)) {
    return thin::contract(pass(stager.dense(tensors.input), tensors.output), {}, context);
  }
  const View4 target = target_for(problem, tensors.output, stager);
  thin::expand(pass(tensors.input, target), tensors.positions, context);
  stager.deliver(target, tensors.output);
}

void thin_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  (has_thin_input(problem) ? thin_input_backward : thin_output_backward)(problem, tensors, context);
}

}  // namespace tno::conv2d
