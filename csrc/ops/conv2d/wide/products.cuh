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
  bool is_last[2];  // For each warpgroup: see join.cuh.
};
static_assert(sizeof(Rings) <= kBarrierBytes);

struct Shared {
  unsigned char* pixels;
  unsigned char* weights;
  Rings& rings;
};

// A tile's phase along each axis.
struct Phases {
  const Phase &y, &x;
};

// `hand_over` is called once a tile's last stage has been seen filled. From then on the other
// warpgroup cannot mistake one of our laps for its own, and its start hides behind our products.
template <int Pixels>
class TileProducts {
 public:
  using Sums = float[Pixels / 2];

  __device__ __forceinline__ TileProducts(const ConvolveTiling& tiling, const Stencil& stencil,
                                          const Shared& shared)
      : tiling_(tiling),
        stencil_(stencil),
        shared_(shared),
        pixels_{tiling.pixel_stages},
        weights_{tiling.weight_stages} {}

  // Passes over the other warpgroup's tile.
  __device__ __forceinline__ void skip(const Phases& phases, int planes) {
    pixels_.skip(planes * tiling_.slices * phases.y.runs * phases.x.runs);
    weights_.skip(planes * weight_stages(phases));
  }

  template <class T, Major Weights = Major::kK, class Callback>
  __device__ __forceinline__ void accumulate(Sums& sums, const Phases& phases,
                                             const Callback& hand_over) {
    if (tiling_.weights_stay) weights_.lap = 0;
    for_each_stage(phases, hand_over,
                   [&](auto steps, const Operand& a, const Operand& b, int taps) {
                     multiply_tap<T, steps, Weights>(sums, a, b, 0, true);
                     wgmma_wait<1>();
                     if (taps > 1) multiply_tap<T, steps, Weights>(sums, a, b, 1, true);
                     release_spent();
                     if (taps > 2) multiply_tap<T, steps, Weights>(sums, a, b, 2, true);
                   });
    wgmma_wait<0>();
    pin_registers(sums);
    last_pixels_ = spent_pixels_;
    if (tiling_.stores_boxes) spent_pixels_ = -1;
    release_spent();
  }

  // Where the tiling stores boxes, this stage of pixels is left for the caller to release.
  __device__ __forceinline__ int last_pixels() const { return last_pixels_; }

  // Strict float32: a plane of corrections, then one of high parts (see mma/split.cuh). The tensor
  // cores truncate as they add, so the large terms leave them after every stage.
  template <class Callback>
  __device__ __forceinline__ void accumulate_split(Sums& sums, const Phases& phases,
                                                   const Callback& hand_over) {
    Sums part = {};
    const auto promote = [&] {
#pragma unroll
      for (int i = 0; i < Pixels / 2; ++i) sums[i] += part[i];
    };
    pin_registers(part);
    accumulate<__nv_bfloat16>(part, phases, [] {});
    promote();
    for_each_stage(phases, hand_over,
                   [&](auto steps, const Operand& a, const Operand& b, int taps) {
                     multiply_tap<float, steps>(part, a, b, 0, false);
                     release_spent();
                     if (taps > 1) multiply_tap<float, steps>(part, a, b, 1, true);
                     if (taps > 2) multiply_tap<float, steps>(part, a, b, 2, true);
                     wgmma_wait<0>();
                     pin_registers(part);
                     promote();
                   });
    release_spent();
  }

 private:
  using Operand = Descriptor<kSliceBytes>;
  static constexpr int kSliceSteps = kSliceBytes / kStepBytes;

  template <class T, int Steps, Major Weights = Major::kK>
  __device__ __forceinline__ static void multiply_tap(Sums& sums, const Operand& weights,
                                                      const Operand& pixels, int tap,
                                                      bool accumulate) {
    constexpr int kWeightStep = Weights == Major::kK ? kStepBytes : kTapBytes / kSliceSteps;
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Steps; ++k) {
      wgmma<T, Pixels, Weights, Major::kK>(sums, weights.at(tap * kTapBytes + k * kWeightStep),
                                           pixels.at(tap * kSliceBytes + k * kStepBytes),
                                           accumulate || k > 0);
    }
    wgmma_commit();
  }

  __device__ __forceinline__ int weight_stages(const Phases& phases) const {
    return tiling_.slices * phases.y.taps * phases.x.stages;
  }

  // Calls body(steps, weights, pixels, taps left in the row) for each stage of weights, by run,
  // slice and row. The loops test at their ends: a path around them would make ptxas serialise the
  // wgmmas.
  template <class Callback, class Body>
  __device__ __forceinline__ void for_each_stage(const Phases& phases, const Callback& hand_over,
                                                 const Body& body) {
    const Operand all_weights(shared_.weights, 8 * kSliceBytes);
    const Operand all_pixels(shared_.pixels, tiling_.line_bytes);
    int stages_left = weight_stages(phases);
    int steps_left = tiling_.steps;
    int run_y = phases.y.first_run, run_x = 0;
    int rows = stencil_.y.run[run_y].taps, columns = stencil_.x.run[phases.x.first_run].taps;
    do {
      Operand b = all_pixels + pixels_.slot * tiling_.pixel_stage_bytes;
      shared_.rings.pixels.await_filled(pixels_);
      int row = 0, column = 0;
      do {
        const Operand a = all_weights + weights_.slot * tiling_.weight_stage_bytes;
        shared_.rings.weights.await_filled(weights_);
        if (--stages_left == 0) hand_over();
        const Operand from = b + column * kSliceBytes;
        if (steps_left > kSliceSteps / 2) {
          body(std::integral_constant<int, kSliceSteps>{}, a, from, columns - column);
        } else {
          body(std::integral_constant<int, kSliceSteps / 2>{}, a, from, columns - column);
        }
        if (!tiling_.weights_stay) spent_weights_ = weights_.slot;
        weights_.advance();
        column += kStageTaps;
        if (column >= columns) {
          column = 0;
          ++row;
          b = b + tiling_.images * tiling_.line_bytes;
        }
      } while (row < rows);
      spent_pixels_ = pixels_.slot;
      pixels_.advance();
      steps_left -= kSliceSteps;
      if (steps_left <= 0 && stages_left > 0) {
        steps_left = tiling_.steps;
        if (++run_x == phases.x.runs) {
          run_x = 0;
          rows = stencil_.y.run[++run_y].taps;
        }
        columns = stencil_.x.run[phases.x.first_run + run_x].taps;
      }
    } while (stages_left > 0);
  }

  // Call it once the products of all earlier stages have finished.
  __device__ __forceinline__ void release_spent() {
    shared_.rings.pixels.release(spent_pixels_);
    shared_.rings.weights.release(spent_weights_);
    spent_pixels_ = spent_weights_ = -1;
  }

  const ConvolveTiling& tiling_;
  const Stencil& stencil_;
  const Shared& shared_;
  RingCursor pixels_, weights_;
  int last_pixels_ = -1;
  int spent_pixels_ = -1;
  int spent_weights_ = -1;
};

}  // namespace tno::conv2d::wide
