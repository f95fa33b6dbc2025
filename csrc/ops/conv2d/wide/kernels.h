// The launchers that make up a wide convolution. wide.h gives their images' layouts.
//
// Each kernel awaits the one before it and only then releases the next. So when a kernel starts,
// all but its immediate predecessor have finished, and one that needs nothing from that
// predecessor can work beside it.
#pragma once

#include "core/context.h"
#include "ops/conv2d/tuned.h"
#include "ops/conv2d/wide/stencil.h"
#include "ops/conv2d/wide/tiling.h"

namespace tno::conv2d::wide {

// For each plane and tap, a matrix whose rows are output channels.
struct TapMatrices {
  static constexpr int kRowMultiple = 16;

  void* data;
  int64_t row_stride, tap_stride;
};

enum class Direction : uint8_t { kForward, kBackward };

// Returns the first of a dense float32 tensor's two planes. Tensors that are to be multiplied must
// be split in opposite directions.
View4 split_values(const View4& dense, Direction direction, const Context& context);

// Converts, folds or splits the weights; for kBackward, also transposes them and reverses the taps.
TapMatrices pack_weights(const View4& weight, DType dtype, const Stencil& stencil,
                         Direction direction, const Context& context);

struct Convolution {
  View4 input, output;  // With planes, the output is the large image for kForward, else the input.
  Stencil stencil;
  Direction direction;
  TapMatrices weights;
  View4 bias;
  Activation activation;
  bool pool;
  uint8_t* positions;
  Ready input_ready, weights_ready;
};

ConvolveShape shape_of(const Convolution& job);
void convolve(const Convolution& job, const Context& context);

// What the blocks of the weight gradient leave to be added up.
struct Partials {
  static constexpr int kBiasWarps = 3;

  GradientTiling tiling;
  Stencil stencil;
  bool tf32;
  float* weights;  // [split][tile][tap column][tap row, reversed][width / 8][place][4]
  float* bias;     // [split][plane][warp][out_blocks * width], or null

  // A warp's lanes are stored column by column of their 8 x 4 grid, which puts neighbouring input
  // channels side by side.
  TNO_HOST_DEVICE static int place_of(int thread) {
    return thread / 32 * 32 + thread % 4 * 8 + thread % 32 / 4;
  }
  TNO_HOST_DEVICE static int thread_at(int place) {
    return place / 32 * 32 + place % 8 * 4 + place % 32 / 8;
  }
};

GradientShape shape_of(const View4& input, const View4& gradient, const Stencil& stencil);
Partials correlate(const View4& input, const View4& gradient, const Stencil& stencil,
                   bool with_bias, Ready ready, const Context& context);

// Either gradient may be absent.
void sum_partials(const Partials& partials, const View4& grad_weight, const View4& grad_bias,
                  Ready ready, const Context& context);

}  // namespace tno::conv2d::wide
