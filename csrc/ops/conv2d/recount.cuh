// Some kernels let every input pixel meet every tap, and make up for it with zeros around the
// output's gradient. A NaN or infinity on the input's border then reaches taps that never lie over
// it. So their final sums look again at a NaN, which costs nothing while there is none.
#pragma once

#include "core/element.cuh"
#include "ops/conv2d/tuned.h"

namespace tno::conv2d {

class Recount {
 public:
  Recount() = default;
  // The input and the gradient have the problem's dtype.
  Recount(const Problem& problem, const View4& input, const View4& gradient)
      : input_(input),
        gradient_(gradient),
        stride_(problem.stride),
        dilation_(problem.dilation),
        padding_{problem.pad_top, problem.pad_left},
        shift_(problem.fusion.upsample ? 1 : 0),
        groups_(problem.groups) {}

  // One element of the weight's gradient, given what the tensor cores made of it.
  __device__ __forceinline__ float checked(float sum, int out, int in, int row, int column) const {
    if (sum == sum || !input_.present()) return sum;
    const int group = out / (static_cast<int>(gradient_.size.c) / groups_);
    const Tap tap{out, group * (static_cast<int>(input_.size.c) / groups_) + in,
                  row * dilation_.y - padding_.y, column * dilation_.x - padding_.x};
    with_element(input_.dtype, [&](auto tag) {
      using T = decltype(tag);
      if (const int image = image_to_blame<T>(tap); image >= 0) sum = add_up<T>(tap, image);
    });
    return sum;
  }

 private:
  struct Tap {
    int out, in, top, left;
  };

  struct Axis {
    int size;
    int64_t stride;
  };

  __device__ static bool is_finite(float value) { return fabsf(value) < INFINITY; }

  __device__ int y_of(const Tap& tap, int h) const { return (h * stride_.y + tap.top) >> shift_; }
  __device__ int x_of(const Tap& tap, int w) const { return (w * stride_.x + tap.left) >> shift_; }

  // Whether a pixel is not finite in the rows, or columns, outside `first` to `last`. No branch
  // waits for a load, so several are in flight.
  template <class T>
  __device__ static __forceinline__ bool spoils(const T* plane, int first, int last,
                                                const Axis& across, const Axis& along) {
    bool finite = true;
#pragma unroll 1
    for (int line = 0; line < across.size; ++line) {
      if (line >= first && line <= last) {
        line = last;
        continue;
      }
      const T* pixel = plane + line * across.stride;
#pragma unroll 8
      for (int i = 0; i < along.size; ++i, pixel += along.stride) {
        finite &= is_finite(static_cast<float>(*pixel));
      }
    }
    return !finite;
  }

  // An image with a pixel that is not finite, on a border that the tap never lies over; or -1, and
  // then the NaN has another cause and stands. Only borders are read, since an overflowing step of
  // mixed precision comes here too.
  template <class T>
  __device__ __forceinline__ int image_to_blame(const Tap& tap) const {
    const int top = y_of(tap, 0), bottom = y_of(tap, static_cast<int>(gradient_.size.h) - 1);
    const int left = x_of(tap, 0), right = x_of(tap, static_cast<int>(gradient_.size.w) - 1);
    const Axis y{static_cast<int>(input_.size.h), input_.stride.h};
    const Axis x{static_cast<int>(input_.size.w), input_.stride.w};
#pragma unroll 1
    for (int n = 0; n < input_.size.n; ++n) {
      if (!is_finite(static_cast<float>(gradient_.at<T>(n, tap.out, 0, 0)))) return -1;
      const T* const plane = &input_.at<T>(n, tap.in, 0, 0);
      if (spoils(plane, top, bottom, y, x) || spoils(plane, left, right, x, y)) return n;
    }
    return -1;
  }

  // Slow, but it stops at a gradient that is not finite: then no tap is, in torch either. In
  // training a NaN in an image comes back in that image's gradient, so the sum starts there.
  template <class T>
  __device__ __forceinline__ float add_up(const Tap& tap, int n) const {
    const Dims4& size = gradient_.size;
    double sum = 0;
#pragma unroll 1
    for (int image = 0; image < size.n; ++image, n = n + 1 < size.n ? n + 1 : 0) {
#pragma unroll 1
      for (int h = 0; h < size.h; ++h) {
#pragma unroll 1
        for (int w = 0; w < size.w; ++w) {
          const int y = y_of(tap, h), x = x_of(tap, w);
          const bool inside = y >= 0 && y < input_.size.h && x >= 0 && x < input_.size.w;
          const float pixel = inside ? static_cast<float>(input_.at<T>(n, tap.in, y, x)) : 0;
          const auto arriving = static_cast<float>(gradient_.at<T>(n, tap.out, h, w));
          sum += double{arriving} * pixel;
          if (!is_finite(arriving) || sum != sum) return NAN;
        }
      }
    }
    return static_cast<float>(sum);
  }

  View4 input_{}, gradient_{};
  Steps stride_, dilation_, padding_;
  int shift_ = 0, groups_ = 1;
};

}  // namespace tno::conv2d
