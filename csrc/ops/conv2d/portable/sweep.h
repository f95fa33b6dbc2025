// A convolution or its input gradient, along one axis, as one kind of gather.
//
// Behind a stride of s, an input is read through only every s-th tap. So the gradient's targets
// fall into s phases, and each is a plain stride-1 gather over its own taps, with no zeros in it.
#pragma once

#include <algorithm>
#include <numeric>

#include "core/divisor.h"
#include "ops/conv2d/tuned.h"

namespace tno::conv2d::portable {

struct Phase {
  int origin;
  int16_t first_tap, taps;
};

// In phase p, for i below `count`, the target at p + i * target_step adds up the sources at
// origin + i * advance + j * spacing, each times the weight of tap first_tap + j * tap_step.
struct Sweep {
  int sources, targets, kernel;
  int count, target_step, advance, spacing, tap_step;
  int phases;
  Phase phase[kMaxStride];

  TNO_HOST_DEVICE bool has_source(int at) const {
    return static_cast<unsigned>(at) < static_cast<unsigned>(sources);
  }
};

struct Sweeps {
  Sweep y, x;
};

enum class Direction : uint8_t { kForward, kBackward };

inline Sweep sweep_of(Direction direction, int inputs, int outputs, int kernel, int stride,
                      int dilation, int pad) {
  if (direction == Direction::kForward) {
    const Phase only{-pad, 0, static_cast<int16_t>(kernel)};
    return {inputs, outputs, kernel, outputs, 1, stride, dilation, 1, 1, {only}};
  }
  const int shared = std::gcd(stride, dilation), period = stride / shared;
  Sweep sweep{outputs,
              inputs,
              kernel,
              ceil_div(inputs, stride),
              stride,
              1,
              dilation / shared,
              -period,
              std::min(stride, inputs),
              {}};
  for (int p = 0; p < sweep.phases; ++p) {
    for (int tap = std::max(0, kernel - period); tap < kernel; ++tap) {
      const int distance = p + pad - tap * dilation;
      if (distance % stride != 0) continue;
      sweep.phase[p] = {distance / stride, static_cast<int16_t>(tap),
                        static_cast<int16_t>(tap / period + 1)};
    }
  }
  return sweep;
}

inline Sweeps sweeps_of(const Problem& p, Direction direction) {
  return {sweep_of(direction, static_cast<int>(p.input.h), static_cast<int>(p.conv_height),
                   p.kernel, p.stride.y, p.dilation.y, p.pad_top),
          sweep_of(direction, static_cast<int>(p.input.w), static_cast<int>(p.conv_width),
                   p.kernel_width, p.stride.x, p.dilation.x, p.pad_left)};
}

struct Place {
  int image, y, x;
};

// Counts through a batch, row by row.
struct Raster {
  Divisor width, height;
  uint32_t size;

  Raster(int64_t images, int rows, int columns)
      : width(columns), height(rows), size(static_cast<uint32_t>(images * rows * columns)) {}

  TNO_HOST_DEVICE Place place(uint32_t index) const {
    const auto x = static_cast<int>(width.split(index));
    const auto y = static_cast<int>(height.split(index));
    return {static_cast<int>(index), y, x};
  }

  // Its first channel.
  template <class T>
  TNO_HOST_DEVICE T* pixel_in(const View4& image, uint32_t index) const {
    const uint32_t x = width.split(index), y = height.split(index);
    return static_cast<T*>(image.data) + image.offset(index, 0, y, x);
  }
};

}  // namespace tno::conv2d::portable
