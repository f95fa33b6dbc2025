// A batch of images on the host, in float64.
#pragma once

#include <cstdint>
#include <vector>

#include "core/view.h"

namespace tno::testing {

struct Image {
  Dims4 size;
  std::vector<double> values;  // Channels-last.

  explicit Image(const Dims4& dims) : size(dims), values(dims.n * dims.c * dims.h * dims.w) {}

  int64_t offset(const Dims4& at) const {
    return ((at.n * size.h + at.h) * size.w + at.w) * size.c + at.c;
  }
  double& operator[](const Dims4& at) { return values[offset(at)]; }
  const double& operator[](const Dims4& at) const { return values[offset(at)]; }
};

// In channels-last order.
template <class Body>
void for_each_index(const Dims4& size, const Body& body) {
  for (int64_t n = 0; n < size.n; ++n) {
    for (int64_t h = 0; h < size.h; ++h) {
      for (int64_t w = 0; w < size.w; ++w) {
        for (int64_t c = 0; c < size.c; ++c) body(Dims4{n, c, h, w});
      }
    }
  }
}

}  // namespace tno::testing
