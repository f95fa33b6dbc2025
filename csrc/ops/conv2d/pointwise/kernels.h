// The two kernels behind thin 1x1 layers, one for each layout of the target.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d::pointwise {

constexpr int kThreads = 256;
constexpr int kQuad = 4;  // Values that a thread stores at a time.
constexpr int kMostInputs = 32;

struct Job {
  View4 source, target;  // Of one dtype, and equal in size but for their channels.
  View4 weight;          // Indexed (group, output, input, 0).
  View4 bias;

  TNO_HOST_DEVICE int inputs() const { return static_cast<int>(weight.size.h); }
  TNO_HOST_DEVICE int outputs() const { return static_cast<int>(weight.size.c); }
};

// For a dense channels-last target, from one group of thin inputs.
void write_pixels(const Job& job, const Context& context);

// For any strides, but fast only where the target's pixels are neighbours.
void write_planes(const Job& job, const Context& context);

}  // namespace tno::conv2d::pointwise
