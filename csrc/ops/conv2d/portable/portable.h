// Convolutions of any geometry, as implicit matrix products on mma.sync (sm_80 and later). Tensors
// may have any layout. The forward pass fuses an activation and either an upsample or a pool; the
// backward pass fuses the upsample.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

inline bool is_pointwise(const Problem& problem) {
  const auto unpadded = [](int64_t inputs, int64_t outputs, int stride) {
    return (outputs - 1) * stride < inputs;
  };
  return problem.kernel == 1 && problem.kernel_width == 1 && problem.pad_top == 0 &&
         problem.pad_left == 0 && !problem.fusion.upsample && !problem.fusion.pool &&
         unpadded(problem.input.h, problem.conv_height, problem.stride.y) &&
         unpadded(problem.input.w, problem.conv_width, problem.stride.x);
}

// Such a layer reads NCHW without a copy, unless its 16-bit pixels come singly.
inline bool reads_planes(const Problem& problem) {
  const bool in_pairs =
      problem.stride.y == 1 && problem.stride.x == 1 && problem.input.h * problem.input.w % 2 == 0;
  return problem.planar && is_pointwise(problem) && (in_pairs || problem.dtype == DType::kFloat32);
}

void portable_forward(const Problem& problem, const Forward& tensors, const Context& context);
void portable_backward(const Problem& problem, const Backward& tensors, const Context& context);

}  // namespace tno::conv2d
