// The block and its gradients as plain loops in float64.
#pragma once

#include "driver/image.h"
#include "ops/conv2d/tuned.h"

namespace tno::testing {

struct Outputs {
  Image output, positions;
};

struct Parameters {
  Image input, weight, bias;
};

Outputs reference_forward(const conv2d::Problem& problem, const Parameters& given);

Parameters reference_backward(const conv2d::Problem& problem, const Parameters& given,
                              const Outputs& saved, const Image& grad_output);

}  // namespace tno::testing
