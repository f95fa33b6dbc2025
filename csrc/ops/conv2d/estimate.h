// How long each general family should take over a layer. Plain host code: it needs no GPU.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

// Microseconds. Good for comparing families, and for nothing else.
struct Estimate {
  double forward, backward;
};

// False on other GPUs than an H100 or its like, and for layers that only wait for launches.
bool is_worth_estimating(const Problem& problem, const GpuInfo& gpu);

// The family is wide, narrow or portable.
Estimate estimate(Family family, const Problem& problem, const GpuInfo& gpu);

}  // namespace tno::conv2d
