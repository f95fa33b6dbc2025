// The inner loops of the wide convolution: one warpgroup multiplies one tile.
#pragma once

#include "mma/descriptor.cuh"
#include "mma/ring.cuh"
#include "ops/conv2d/wide/tiling.h"
#include "ptx/wgmma.cuh"

namespace tno::conv2d::wide {

struct Rings {
  Ring<kMaxPixelStages> pixels;
  Ring<kMaxWeightStages> weights;
};
static_assert(sizeof(Rings) <= kBarrierBytes);

struct Shared {
  unsigned char* pixels;
  unsigned char* weights;
  Rings& rings;
};

// `hand_over` is called once a tile's last stage has been seen filled. From then on the other
// warpgroup cannot mistake one of our phases for its own, and its start hides behind our products.
template <int Pixels>
class TileProducts {
 public:
  using Sums = float[Pixels / 2];

  __device__ __forceinline__ TileProducts(const ConvolveTiling& tiling, int window,
                                          const Shared& shared)
      : tiling_(tiling),
        window_(window),
        shared_(shared),
        pixels_{tiling.pixel_stages},
        weights_{tiling.weight_stages} {}

  // Passes over the other warpgroup's tile.
  __device__ __forceinline__ void skip(int planes) {
    pixels_.skip(planes * tiling_.slices);
    weights_.skip(planes * tiling_.slices * window_);
    if (tiling_.weights_stay) weights_.lap = 0;
  }

  template <class T, class Callback>
  __device__ __forceinline__ void accumulate(Sums& sums, int planes, const Callback& hand_over) {
    for_each_row(planes, hand_over, [&](auto steps, const Operand& a, const Operand& b) {
      multiply_tap<T, steps>(sums, a, b, 0, true);
      wgmma_wait<1>();
      multiply_tap<T, steps>(sums, a, b, 1, true);
      release_spent();
      if (window_ == kKernel) multiply_tap<T, steps>(sums, a, b, 2, true);
    });
    wgmma_wait<0>();
    pin_registers(sums);
    release_spent();
  }

  // Strict float32: a plane of corrections, then one of high parts (see mma/split.cuh). The tensor
  // cores truncate as they add, so the large terms leave them after every row of taps.
  template <class Callback>
  __device__ __forceinline__ void accumulate_split(Sums& sums, const Callback& hand_over) {
    Sums part = {};
    const auto promote = [&] {
#pragma unroll
      for (int i = 0; i < Pixels / 2; ++i) sums[i] += part[i];
    };
    pin_registers(part);
    accumulate<__nv_bfloat16>(part, 1, [] {});
    promote();
    for_each_row(1, hand_over, [&](auto steps, const Operand& a, const Operand& b) {
      multiply_tap<float, steps>(part, a, b, 0, false);
      release_spent();
      multiply_tap<float, steps>(part, a, b, 1, true);
      multiply_tap<float, steps>(part, a, b, 2, true);
      wgmma_wait<0>();
      pin_registers(part);
      promote();
    });
    release_spent();
  }

 private:
  using Operand = Descriptor<kSliceBytes>;
  static constexpr int kSliceSteps = kSliceBytes / kStepBytes;

  template <class T, int Steps>
  __device__ __forceinline__ static void multiply_tap(Sums& sums, const Operand& weights,
                                                      const Operand& pixels, int tap,
                                                      bool accumulate) {
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Steps * kStepBytes; k += kStepBytes) {
      wgmma<T, Pixels>(sums, weights.at(tap * kTapBytes + k), pixels.at(tap * kSliceBytes + k),
                       accumulate || k > 0);
    }
    wgmma_commit();
  }

  // Calls body(steps, weights, pixels) for each row of taps of each slice. The loops test at their
  // ends: a path around them would make ptxas serialise the wgmmas.
  template <class Callback, class Body>
  __device__ __forceinline__ void for_each_row(int planes, const Callback& hand_over,
                                               const Body& body) {
    const int line_bytes = (kStripWidth + window_ - 1) * kSliceBytes;
    const Operand all_weights(shared_.weights, 8 * kSliceBytes);
    const Operand all_pixels(shared_.pixels, line_bytes);
    int rows_left = planes * tiling_.slices * window_;
    int steps_left = tiling_.steps;
    do {
      Operand b = all_pixels + pixels_.slot * tiling_.pixel_stage_bytes;
      shared_.rings.pixels.await_filled(pixels_);
      int row = 0;
      do {
        const Operand a = all_weights + weights_.slot * tiling_.weight_stage_bytes;
        shared_.rings.weights.await_filled(weights_);
        if (--rows_left == 0) hand_over();
        if (steps_left > kSliceSteps / 2) {
          body(std::integral_constant<int, kSliceSteps>{}, a, b);
        } else {
          body(std::integral_constant<int, kSliceSteps / 2>{}, a, b);
        }
        if (!tiling_.weights_stay) spent_weights_ = weights_.slot;
        weights_.advance();
        b = b + tiling_.images * line_bytes;
      } while (++row < window_);
      spent_pixels_ = pixels_.slot;
      pixels_.advance();
      steps_left = steps_left > kSliceSteps ? steps_left - kSliceSteps : tiling_.steps;
    } while (rows_left > 0);
  }

  // Call it once the products of all earlier rows have finished.
  __device__ __forceinline__ void release_spent() {
    shared_.rings.pixels.release(spent_pixels_);
    shared_.rings.weights.release(spent_weights_);
    spent_pixels_ = spent_weights_ = -1;
  }

  const ConvolveTiling& tiling_;
  const int window_;
  const Shared& shared_;
  RingCursor pixels_, weights_;
  int spent_pixels_ = -1;
  int spent_weights_ = -1;
};

}  // namespace tno::conv2d::wide
