// Brings tensors of any layout and dtype into the form that the tuned kernels read and write.
#include "ops/conv2d/tuned.h"

#include "core/copy.h"
#include "ops/conv2d/expand_gradient.h"
#include "ops/conv2d/layouts.h"
#include "ops/conv2d/thin/thin.h"
#include "ops/conv2d/wide/wide.h"

namespace tno::conv2d {
namespace {

// Thin images are small, and their kernels take them as they are.
bool is_thin(const View4& image) { return image.size.c <= kMaxThinChannels; }

bool is_dense(const View4& image, DType dtype) {
  return image.dtype == dtype && is_vector_aligned(image.data) && is_channels_last(image);
}

class Stager {
 public:
  Stager(DType dtype, const Context& context) : dtype_(dtype), context_(context) {}

  View4 scratch(const Dims4& size) const {
    View4 view = channels_last_view(nullptr, dtype_, size);
    view.data = context_.workspace->take(view.numel() * size_of(dtype_));
    return view;
  }

  View4 readable(const View4& image, bool must_be_dense) const {
    if (!image.present() || is_thin(image)) return image;
    if (is_dense(image, dtype_)) return image;
    if (!must_be_dense && image.dtype == dtype_ && has_aligned_pixels(image)) return image;
    const View4 copy = scratch(image.size);
    copy_image(image, copy, context_);
    return copy;
  }

  View4 writable(const View4& image, bool may_be_planar) const {
    if (!image.present() || is_thin(image) || is_dense(image, dtype_)) return image;
    if (may_be_planar && image.dtype == dtype_ && has_pixel_pairs(image)) return image;
    return scratch(image.size);
  }

  void deliver(const View4& written, const View4& image) const {
    if (written.data != image.data) copy_image(written, image, context_);
  }

 private:
  DType dtype_;
  const Context& context_;
};

}  // namespace

void tuned_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  const bool wide = choose(problem, context.gpu).family == Family::kWide;
  const Stager stager(problem.dtype, context);
  Forward staged = tensors;
  staged.input = stager.readable(tensors.input, !wide);
  staged.output =
      stager.writable(tensors.output, wide && !problem.fusion.pool && !problem.fusion.upsample);
  (wide ? wide_forward : thin_forward)(problem, staged, context);
  stager.deliver(staged.output, tensors.output);
}

void tuned_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  const Family family = choose(problem, context.gpu).family;
  const bool wide = family == Family::kWide;
  const bool activated = problem.fusion.activation.kind != ActivationKind::kIdentity;
  // A network's first layer expands its gradient as it loads it. Elsewhere two kernels read it, or
  // it must be copied anyway.
  const bool expands_itself = family == Family::kThinInput && !tensors.grad_input.present() &&
                              (problem.fusion.pool || is_dense(tensors.grad_output, problem.dtype));

  const Stager stager(problem.dtype, context);
  Problem remaining = problem;
  Backward staged = tensors;
  if ((activated || problem.fusion.pool) && !expands_itself) {
    const View4 expanded = stager.scratch(
        {problem.input.n, problem.out_channels, problem.conv_height, problem.conv_width});
    expand_gradient(problem.fusion, staged, expanded, context);
    staged.grad_output = expanded;
    remaining.fusion = {.upsample = problem.fusion.upsample};
  } else {
    staged.grad_output = stager.readable(tensors.grad_output, !wide);
    if (activated) staged.output = stager.readable(tensors.output, !wide);
  }
  if (tensors.grad_weight.present() || tensors.grad_bias.present()) {
    staged.input = stager.readable(tensors.input, !wide);
  }
  staged.grad_input = stager.writable(tensors.grad_input, wide);
  (wide ? wide_backward : thin_backward)(remaining, staged, context);
  stager.deliver(staged.grad_input, tensors.grad_input);
}

}  // namespace tno::conv2d
