// States each pass of a thin layer as a job for expand, contract or correlate.
#include "ops/conv2d/thin/thin.h"

#include <utility>

#include "ops/conv2d/portable/kernels.h"
#include "ops/conv2d/stager.h"
#include "ops/conv2d/thin/pass.h"

namespace tno::conv2d {
namespace {

bool has_thin_input(const Problem& problem) { return problem.input.c <= kMaxThinChannels; }

thin::Pass forward_pass(const Problem& problem, View4 input, View4 output, View4 weight,
                        View4 bias) {
  // Absent tensors need sizes too.
  if (!input.present()) input.size = problem.input;
  if (!output.present()) output.size = problem.output();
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

bool fills_vectors(const Problem& problem, const View4& image) {
  return image.size.c * size_of(problem.dtype) % kVectorBytes == 0;
}

// A wide image as dense pixels of whole vectors: itself, or else a copy, perhaps with more
// channels.
View4 in_vectors(const Problem& problem, const View4& image, const Context& context) {
  if (fills_vectors(problem, image)) return Stager(problem.dtype, context).dense(image);
  const int64_t channels = round_up(image.size.c, kWideMultiple);
  return portable::with_channels_filled(image, channels, problem.dtype, context);
}

// Expands to the pass's wide image: in place, or else through scratch.
void expand_to(const Problem& problem, thin::Pass pass, uint8_t* positions,
               const Context& context) {
  const View4 image = pass.wide;
  const bool in_planes = image.dtype == problem.dtype && has_pixel_pairs(image) &&
                         !problem.fusion.upsample && !problem.fusion.pool;
  if (in_planes || (is_dense(image, problem.dtype) && fills_vectors(problem, image))) {
    return thin::expand(pass, positions, context);
  }
  const Dims4& size = image.size;
  pass.wide = Stager(problem.dtype, context)
                  .scratch({size.n, round_up(size.c, kWideMultiple), size.h, size.w});
  thin::expand(pass, positions, context);
  pass.wide.size = size;
  copy_image(pass.wide, image, context);
}

// What correlate can read of a wide image: itself, or else a copy.
View4 source_for(const Problem& problem, const View4& image, const Context& context) {
  const Fusion& fusion = problem.fusion;
  const bool in_planes =
      image.dtype == problem.dtype && image.stride.w == 1 && image.stride.c != 1 &&
      image.size.w * size_of(image.dtype) % kVectorBytes == 0 &&
      steps_are_aligned(image, image.size.c, image.stride.c, kVectorBytes) && !fusion.upsample &&
      !fusion.pool && fusion.activation.kind == ActivationKind::kIdentity;
  return in_planes ? image : in_vectors(problem, image, context);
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
  const bool for_input = tensors.grad_input.present();
  const View4 gradient = for_input ? in_vectors(problem, tensors.grad_output, context)
                                   : source_for(problem, tensors.grad_output, context);
  const bool activated = problem.fusion.activation.kind != ActivationKind::kIdentity;
  const thin::SavedOutput saved{
      activated ? in_vectors(problem, tensors.output, context).data : nullptr, tensors.positions};
  if (wants_parameters(tensors)) {
    thin::correlate(
        forward_pass(problem, tensors.input, gradient, tensors.grad_weight, tensors.grad_bias),
        saved, thin::BiasSide::kWide, context);
  }
  if (!for_input) return;
  thin::contract(to_input(problem, tensors, tensors.grad_input, gradient), saved, context);
}

void thin_output_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  if (wants_parameters(tensors)) {
    const View4 input =
        tensors.grad_weight.present() ? source_for(problem, tensors.input, context) : View4{};
    thin::correlate(reversed(forward_pass(problem, input, tensors.grad_output, tensors.grad_weight,
                                          tensors.grad_bias)),
                    {}, thin::BiasSide::kThin, context);
  }
  if (!tensors.grad_input.present()) return;
  expand_to(problem, to_input(problem, tensors, tensors.grad_input, tensors.grad_output), nullptr,
            context);
}

}  // namespace

void thin_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  const View4 input =
      has_thin_input(problem) ? tensors.input : in_vectors(problem, tensors.input, context);
  const thin::Pass pass =
      forward_pass(problem, input, tensors.output, tensors.weight, tensors.bias);
  if (!has_thin_input(problem)) return thin::contract(pass, {}, context);
  expand_to(problem, pass, tensors.positions, context);
}

void thin_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  (has_thin_input(problem) ? thin_input_backward : thin_output_backward)(problem, tensors, context);
}

}  // namespace tno::conv2d
