// Formulas that compute one cell of an image from a window of another, such as pooling.
//
// Such a formula has `written`, the view that it fills, and `operator()(const Dims4&)`.
#pragma once

#include <cstdint>

#include "core/index.h"

namespace tno {

struct Window {
  int64_t h, w;

  bool is_2x2() const { return h == 2 && w == 2; }
};

// Stands in for a Window, so that the compiler unrolls the loops and turns divisions into shifts.
struct Window2x2 {
  static constexpr int64_t h = 2, w = 2;
};

// The formula as a function of the cell's number, for for_each.
template <class Formula>
struct NumberedCell {
  Formula formula;

  TNO_HOST_DEVICE void operator()(int64_t index) const {
    formula(coordinates_of(formula.written, index));
  }
};

}  // namespace tno
