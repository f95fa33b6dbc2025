// The launchers that make up a wide convolution. Images have the problem's dtype, and those that
// are read have aligned pixels (see layouts.h).
//
// Each kernel awaits the one before it and only then releases the next. So when a kernel starts,
// all but its immediate predecessor have finished, and one that needs nothing from that
// predecessor can work beside it. The final sum releases at once, since whatever follows awaits it.
#pragma once

#include "core/context.h"
#include "ops/conv2d/tuned.h"
#include "ops/conv2d/wide/stencil.h"
#include "ops/conv2d/wide/tiling.h"

namespace tno::conv2d {
class Recount;
}

namespace tno::conv2d::wide {

// For each plane and tap, a matrix whose rows are output channels. Each group starts at a multiple
// of kRowMultiple rows.
struct TapMatrices {
  static constexpr int kRowMultiple = 16;

  void* data;
  int64_t columns, row_stride, tap_stride;
  // The layer's own weights, as they are, for its input gradient: then columns are output channels,
  // and the strides are those of the transposed matrices. Only for a tiling that stores boxes.
  bool transposed = false;
};

// Returns the first of a dense float32 tensor's two planes. Tensors that are to be multiplied must
// be split in opposite directions.
View4 split_values(const View4& dense, Direction direction, const Context& context);

// Converts, folds or splits the weights; for kBackward, also transposes them. With kAlready it
// works beside the kernel before it, so the one after it must await.
TapMatrices pack_weights(View4 weight, DType dtype, const Filter& filter, Direction direction,
                         Ready ready, const Context& context);

struct Convolution {
  // With a pool the output is dense channels-last; with an activation it has pairs (see layouts.h).
  View4 input, output;
  bool pads_channels;  // The output is followed by spare channels, up to a multiple of 8.
  Filter filter;
  Direction direction;
  TapMatrices weights;
  View4 bias;
  Activation activation;
  bool pool;
  uint8_t* positions;
  Ready input_ready, weights_ready;
};

ConvolveShape shape_of(const Convolution& job);
void convolve(const Convolution& job, const ConvolveTiling& tiling, const Context& context);

// Zeroes the pixels that no tap reads. `grad_input` is dense, with its channels padded to a
// multiple of 8.
void clear_gaps(const View4& grad_input, const Filter& filter, const Context& context);

// What the blocks of the weight gradient leave to be added up.
struct Partials {
  static constexpr int kBiasWarps = 3;

  Filter filter;
  bool tf32;
  int width;                  // Of a block of output channels: 32 or 64.
  int in_blocks, out_blocks;  // Of one group.
  int terms, bias_terms;
  float* weights;  // [term][group][out block][in block][tap][width / 8][place][4]
  float* bias;     // [term][group][out block][width], or null

  TNO_HOST_DEVICE int all_out_blocks() const { return filter.groups * out_blocks; }
  TNO_HOST_DEVICE int tap_floats() const { return kTileChannels * width; }

  // `out_block` counts through the groups.
  TNO_HOST_DEVICE int64_t offset_of(int64_t term, int out_block, int in_block, int tap) const {
    return (((term * all_out_blocks() + out_block) * in_blocks + in_block) * filter.taps() + tap) *
           tap_floats();
  }

  // A warp's lanes are stored column by column of their 8 x 4 grid, which puts neighbouring input
  // channels side by side.
  TNO_HOST_DEVICE static int place_of(int thread) {
    return thread / 32 * 32 + thread % 4 * 8 + thread % 32 / 4;
  }
  TNO_HOST_DEVICE static int thread_at(int place) {
    return place / 32 * 32 + place % 8 * 4 + place % 32 / 8;
  }
};

struct Correlation {
  View4 input, gradient;
  Filter filter;
  bool for_weight, for_bias;
  Ready ready;
};

GradientShape shape_of(const Correlation& job);
Partials correlate(const Correlation& job, const Context& context);

// Either gradient may be absent.
void sum_partials(const Partials& partials, const View4& grad_weight, const View4& grad_bias,
                  const Recount& recount, Ready ready, const Context& context);

}  // namespace tno::conv2d::wide
