// States a thin 1x1 layer, or its input's gradient, as a job for one of the two kernels.
#include "ops/conv2d/pointwise/pointwise.h"

#include <utility>

#include "ops/conv2d/pointwise/kernels.h"
#include "ops/conv2d/stager.h"

namespace tno::conv2d {
namespace {

View4 by_group(const View4& weight, int groups) {
  const int64_t outputs = weight.size.n / groups;
  return {weight.data,
          weight.dtype,
          {groups, outputs, weight.size.c, 1},
          {outputs * weight.stride.n, weight.stride.n, weight.stride.c, 0}};
}

void run(pointwise::Job job, DType dtype, const Context& context) {
  const Stager stager(dtype, context);
  const View4 target = job.target;
  if (job.source.dtype != dtype) job.source = stager.dense(job.source);
  if (target.dtype != dtype) job.target = stager.scratch(target.size);
  const bool by_pixels = job.source.size.c <= kMaxThinChannels && job.weight.size.n == 1 &&
                         is_dense(job.target, dtype);
  (by_pixels ? pointwise::write_pixels : pointwise::write_planes)(job, context);
  stager.deliver(job.target, target);
}

}  // namespace

void pointwise_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  View4 read = tensors.input;
  read.size.h = problem.conv_height;
  read.size.w = problem.conv_width;
  read.stride.h *= problem.stride.y;
  read.stride.w *= problem.stride.x;
  run({read, tensors.output, by_group(tensors.weight, problem.groups), tensors.bias}, problem.dtype,
      context);
}

void pointwise_gradient(const Problem& problem, const Backward& tensors, const Context& context) {
  View4 weight = by_group(tensors.weight, problem.groups);
  std::swap(weight.size.c, weight.size.h);
  std::swap(weight.stride.c, weight.stride.h);
  run({tensors.grad_output, tensors.grad_input, weight, {}}, problem.dtype, context);
}

}  // namespace tno::conv2d
