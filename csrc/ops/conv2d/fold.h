// Behind a 2x upsample, the taps of a kernel fall on the small image's pixels in pairs. Along each
// axis, sum t of the folded kernel is tap t - 1 plus tap t, so there is one more sum than taps.
#pragma once

#include <array>

#include "core/context.h"
#include "core/view.h"

namespace tno::conv2d {

inline bool can_fold(const View4& weight) {
  return weight.size.h == weight.size.w && (weight.size.h == 3 || weight.size.h == 5);
}

// For each sum, its row or column in the folded kernel.
using FoldedPlaces = std::array<int, 6>;

// Only where can_fold. `folded` has contiguous channels. Any that it has beyond the weight's, on
// either side, become 0.
void fold(const View4& weight, const View4& folded, const FoldedPlaces& places, Ready ready,
          const Context& context);

}  // namespace tno::conv2d
