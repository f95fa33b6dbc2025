// States each pass of a depthwise layer as a job for gather or correlate. Where a thread takes one
// channel the layer is turned, so that strips run down the image and warps along it.
#include "ops/conv2d/depthwise/depthwise.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "ops/conv2d/depthwise/kernels.h"

namespace tno::conv2d {
namespace {

using depthwise::Take;
using portable::Direction;

bool is_within_reach(const View4& view) {
  const Dims4& size = view.size;
  return std::max(view.numel(), view.offset(size.n, size.c, size.h, size.w)) <= INT32_MAX;
}

// Four channels at a time take fewer instructions, but a launch to pack the weights, and copies
// of any image that is not channels-last in whole chunks.
Take take_for(DType dtype, const View4& weight, std::initializer_list<View4> images,
              const GpuInfo& gpu) {
  // For each multiprocessor. Longer kernels repay the launch sooner.
  const int64_t few_elements = weight.size.h * weight.size.w <= 9 ? 12288 : 4096;
  const auto suits_one = [&](const View4& image) {
    const bool in_chunks = image.size.c * size_of(dtype) % kVectorBytes == 0;
    return !image.present() || (image.dtype == dtype && is_within_reach(image) &&
                                (portable::is_planar(image) || !in_chunks ||
                                 image.numel() <= few_elements * gpu.multiprocessors));
  };
  const bool reads_weight =
      (weight.dtype == dtype || weight.dtype == DType::kFloat32) && is_within_reach(weight);
  return reads_weight && std::ranges::all_of(images, suits_one) ? Take::kOne : Take::kFour;
}

View4 turned(View4 view) {
  std::swap(view.size.h, view.size.w);
  std::swap(view.stride.h, view.stride.w);
  return view;
}

Problem turned(Problem problem) {
  std::swap(problem.input.h, problem.input.w);
  std::swap(problem.kernel, problem.kernel_width);
  std::swap(problem.pad_top, problem.pad_left);
  std::swap(problem.conv_height, problem.conv_width);
  std::swap(problem.stride.y, problem.stride.x);
  std::swap(problem.dilation.y, problem.dilation.x);
  return problem;
}

// Gives each tensor the form that the kernels need for one kind of thread.
class Arranger {
 public:
  Arranger(const Problem& problem, Take take, const Context& context)
      : problem_(takes_one(take) ? turned(problem) : problem), take_(take), context_(context) {}

  const Problem& problem() const { return problem_; }
  View4 oriented(const View4& view) const { return takes_one(take_) ? turned(view) : view; }

  portable::Chunks packed(const View4& weight) const {
    return takes_one(take_) ? portable::Chunks{}
                            : portable::transposed_chunks(weight, 1, DType::kFloat32, context_);
  }

  View4 source(const View4& image) const {
    if (takes_one(take_)) return turned(image);
    const void* data = portable::as_chunks(image, 1, problem_.dtype, context_).data;
    View4 copy = channels_last_view(const_cast<void*>(data), problem_.dtype, filled(image.size));
    copy.size = image.size;
    return copy;
  }

  // Returns where the result went: to `target` if that has the right form, else to scratch.
  View4 gather(Direction direction, const View4& source, const View4& weight,
               const portable::Chunks& pack, const View4& bias, const View4& target) const {
    View4 written = target;
    if (!takes_one(take_) &&
        (!is_dense(target, problem_.dtype) || target.size.c % depthwise::kQuad != 0)) {
      written = Stager(problem_.dtype, context_).scratch(filled(target.size));
      written.size = target.size;
    }
    const int64_t pitch = int64_t{pack.per_pixel} * depthwise::kQuad;
    const View4 by_tap{const_cast<void*>(pack.data),
                       DType::kFloat32,
                       weight.size,
                       {1, 0, weight.size.w * pitch, pitch}};
    depthwise::gather({sweeps_of(problem_, direction), take_, source, oriented(written), bias,
                       takes_one(take_) ? turned(weight) : by_tap},
                      context_);
    return written;
  }

 private:
  static bool takes_one(Take take) { return take == Take::kOne; }

  Dims4 filled(Dims4 size) const {
    size.c = round_up(size.c, kVectorBytes / size_of(problem_.dtype));
    return size;
  }

  Problem problem_;
  Take take_;
  const Context& context_;
};

// Only a thread that takes one channel can share its source with others.
void multiply_channels(const Problem& problem, const Forward& tensors, const Context& context) {
  const Stager stager(problem.dtype, context);
  const auto readable = [&](const View4& view) {
    return view.dtype == problem.dtype && is_within_reach(view) ? view : stager.dense(view);
  };
  const View4 input = readable(tensors.input), weight = readable(tensors.weight);
  const View4& output = tensors.output;
  const View4 written = is_within_reach(output) ? output : stager.scratch(output.size);
  Arranger(problem, Take::kOne, context)
      .gather(Direction::kForward, turned(input), weight, {}, tensors.bias, written);
  stager.deliver(written, output);
}

}  // namespace

void depthwise_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  if (problem.out_channels != problem.groups) return multiply_channels(problem, tensors, context);
  const Arranger arranger(
      problem,
      take_for(problem.dtype, tensors.weight, {tensors.input, tensors.output}, context.gpu),
      context);
  const View4 input = arranger.source(tensors.input);
  const View4 written =
      arranger.gather(Direction::kForward, input, tensors.weight, arranger.packed(tensors.weight),
                      tensors.bias, tensors.output);
  Stager(problem.dtype, context).deliver(written, tensors.output);
}

void depthwise_backward(const Problem& problem, const Backward& tensors, const Context& context) {
  const Take take = take_for(problem.dtype, tensors.weight,
                             {tensors.grad_output, tensors.input, tensors.grad_input}, context.gpu);
  const Arranger arranger(problem, take, context);
  Backward staged = tensors;
  staged.grad_output = arranger.source(tensors.grad_output);
  if (tensors.grad_weight.present()) staged.input = arranger.source(tensors.input);
  staged.grad_weight = arranger.oriented(tensors.grad_weight);
  portable::overlap_gradients(
      tensors, problem.dtype, context, [&] { return arranger.packed(tensors.weight); },
      [&](Ready ready) {
        if (take == Take::kOne) ready = Ready::kAfterPrevious;  // No packing kernel has waited.
        return correlate(arranger.problem(), take, staged, ready, context);
      },
      [&](const portable::Chunks& weights, const View4& target) {
        return arranger.gather(Direction::kBackward, staged.grad_output, tensors.weight, weights,
                               {}, target);
      });
}

}  // namespace tno::conv2d
