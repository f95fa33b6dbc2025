// `choose` starts from the family that is usually best for a kind of layer, and lets estimates of
// time overrule that.
#pragma once

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

Choice choose_by_kind(const Problem& problem, const GpuInfo& gpu);

// Tests switch the estimates off, so that small layers reach the kernels that they are meant for.
void use_estimates(bool enabled);

}  // namespace tno::conv2d
