// Which pixels a wide convolution multiplies.
//
// A 3x3 convolution of an upsampled image sees only 2x2 distinct pixels. So the large image is
// split into four planes, by the parity of row and column, and each plane is a 2x2 convolution of
// the small image with weights summed ("folded") in advance: 4/9 of the multiplies.
//
// Strict float32 has two planes of another kind, one after the other in memory: the corrections and
// the high parts of every value (see mma/split.cuh). Their products are added.
#pragma once

#include "core/view.h"
#include "ops/conv2d/tuned.h"

namespace tno::conv2d::wide {

constexpr int kKernel = 3;
constexpr int kMaxPlanes = 4;
constexpr int kSplitPlanes = 2;

struct Stencil {
  int window;  // Taps along each side.
  int planes;  // One, kSplitPlanes, or kMaxPlanes numbered 2 * (row parity) + (column parity).
  int pad_top[kMaxPlanes];
  int pad_left[kMaxPlanes];

  TNO_HOST_DEVICE int taps() const { return window * window; }
  TNO_HOST_DEVICE bool is_folded() const { return planes == kMaxPlanes; }
  TNO_HOST_DEVICE bool is_split() const { return planes == kSplitPlanes; }
};

inline Stencil stencil_of(const Problem& problem) {
  if (problem.fusion.upsample) return {2, kMaxPlanes, {1, 1, 0, 0}, {1, 0, 1, 0}};
  return {kKernel,
          problem.strict ? kSplitPlanes : 1,
          {problem.pad_top, problem.pad_top},
          {problem.pad_left, problem.pad_left}};
}

// The input gradient is a convolution too, with the taps in reverse order.
inline Stencil reversed(Stencil stencil) {
  for (int plane = 0; plane < stencil.planes; ++plane) {
    stencil.pad_top[plane] = stencil.window - 1 - stencil.pad_top[plane];
    stencil.pad_left[plane] = stencil.window - 1 - stencil.pad_left[plane];
  }
  return stencil;
}

// Along one axis: the tap of the 2x2 window into which tap `tap` of the 3x3 kernel folds.
TNO_HOST_DEVICE constexpr int folded_tap(int parity, int tap) {
  return (parity + tap + 1) / 2 - parity;
}

inline View4 plane_of(View4 image, int plane, int planes) {
  if (planes != kMaxPlanes) {
    image.data = static_cast<char*>(image.data) +
                 plane * image.size.n * image.stride.n * size_of(image.dtype);
    return image;
  }
  image.data = static_cast<char*>(image.data) +
               image.offset(0, 0, plane / 2, plane % 2) * size_of(image.dtype);
  image.size.h /= 2;
  image.size.w /= 2;
  image.stride.h *= 2;
  image.stride.w *= 2;
  return image;
}

}  // namespace tno::conv2d::wide
