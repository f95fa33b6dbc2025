// Brings tensors of any layout and dtype into the form that the tuned kernels read and write.
#include "ops/conv2d/tuned.h"

#include "core/copy.h"
#include "ops/conv2d/expand_gradient.h"
#include "ops/conv2d/thin/thin.h"
#include "ops/conv2d/wide/wide.h"

namespace tno::conv2d {
namespace {

// Thin images are small, and their kernels take them as they are.
bool is_thin(const View4& image) { return image.size.c <= kMaxThinChannels; }

bool is_dense(const View4& image, DType dtype) {
  return image.dtype == dtype && is_vector_aligned(image.data) && is_channels_last(image);
}

// True of a crop or a range of channels too, such as the gradient that comes back from `cat`.
bool has_aligned_pixels(const View4& image, DType dtype) {
  const auto aligned = [&](int64_t size, int64_t stride) {
    return size == 1 || (stride > 0 && stride * size_of(dtype) % kVectorBytes == 0);
  };
  return image.dtype == dtype && is_vector_aligned(image.data) && image.stride.c == 1 &&
         aligned(image.size.n, image.stride.n) && aligned(image.size.h, image.stride.h) &&
         aligned(image.size.w, image.stride.w);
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
    if (must_be_dense ? is_dense(image, dtype_) : has_aligned_pixels(image, dtype_)) return image;
    const View4 copy = scratch(image.size);
    copy_image(image, copy, context_);
    return copy;
  }

  View4 writable(const View4& image) const {
    if (!image.present() || is_thin(image) || is_dense(image, dtype_)) return image;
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
  staged.output = stager.writable(tensors.output);
  (wide ? wide_forward : thin_forward)(problem, staged, context);
  stager.deliver(staged.output, tensors.output);
}

void tuned_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  const Family family = choose(problem, context.gpu).family;
  const bool wide = family == Family::kWide;
  const bool activated = problem.fusion.activation.kind != ActivationKind::kIdentity;
  // A network's first layer expands its gradient as it loads it. Elsewhere two kernels read it.
  const bool expand_first = (activated || problem.fusion.pool) &&
                            (family != Family::kThinInput || tensors.grad_input.present());
  const bool must_be_dense = !wide && !expand_first;

  const Stager stager(problem.dtype, context);
  Problem remaining = problem;
  Backward staged = tensors;
  staged.grad_output = stager.readable(tensors.grad_output, must_be_dense);
  if (activated) staged.output = stager.readable(tensors.output, must_be_dense);
  if (expand_first) {
    const View4 expanded = stager.scratch(
        {problem.input.n, problem.out_channels, problem.conv_height, problem.conv_width});
    expand_gradient(problem.fusion, staged, expanded, context);
    staged.grad_output = expanded;
    remaining.fusion = {.upsample = problem.fusion.upsample};
  }
  if (tensors.grad_weight.present() || tensors.grad_bias.present()) {
    staged.input = stager.readable(tensors.input, !wide);
  }
  staged.grad_input = stager.writable(tensors.grad_input);
  (wide ? wide_backward : thin_backward)(remaining, staged, context);
  stager.deliver(staged.grad_input, tensors.grad_input);
}

}  // namespace tno::conv2d
