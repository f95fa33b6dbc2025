// How the wide kernels cut up their work: plain host arithmetic on a rough model of the chip.
#pragma once

#include "core/context.h"
#include "core/view.h"
#include "ops/conv2d/wide/stencil.h"

namespace tno::conv2d::wide {

constexpr int kStripWidth = 8;     // Pixels: one of wgmma's groups of eight rows.
constexpr int kSliceBytes = 128;   // The channels of a pixel that are loaded at once.
constexpr int kStepBytes = 32;     // The K of one wgmma.
constexpr int kTileChannels = 64;  // The M of one wgmma.
constexpr int kStageAlignment = 1024;
constexpr int kBarrierBytes = 512;

constexpr int kTapBytes = kTileChannels * kSliceBytes;
constexpr int kMaxTileImages = 4;
constexpr int kMaxPixelStages = 4;
constexpr int kMaxWeightStages = 12;

// A tile is 64 output channels of one plane, at one strip of `rows` rows in each of `images`
// images.
struct ConvolveTiling {
  int pixels;  // In a tile: the N of its wgmmas.
  int images, rows;
  int channel_blocks, strips, bands, image_groups;
  int tiles, blocks;
  int slices;  // Of the input channels, in each input plane.
  int steps;   // The wgmmas that span those channels.
  int pixel_box_bytes, pixel_stage_bytes;
  int weight_stage_bytes;  // One row of taps.
  int pixel_stages, weight_stages;
  bool weights_stay;  // All of a block's tiles use the same weights, and those fit in the ring.
  int shared_bytes;
  double cycles;  // Estimated.
};

struct ConvolveShape {
  DType dtype;
  Dims4 output;  // Of one plane, before any pool.
  int64_t in_channels;
  int window, input_planes, output_planes;
  bool pool;
};

ConvolveTiling tile_convolution(const ConvolveShape& shape, const GpuInfo& gpu);

constexpr int kMaxPatchStages = 6;

// A tile is every tap of 64 input by `width` output channels of one plane. A block sums one tile
// over its share of the patches; a patch is one strip of `rows` rows of one image.
struct GradientTiling {
  int width;
  int in_blocks, out_blocks, tiles;
  int rows, strips, bands, patches;
  int splits;  // Blocks that share a tile.
  int input_box_bytes, input_boxes, gradient_box_bytes;
  int stage_bytes, stages;
  int shared_bytes;
  double cycles;  // Estimated.

  TNO_HOST_DEVICE int input_box_stride() const {
    return round_up(input_box_bytes, kStageAlignment);
  }
  TNO_HOST_DEVICE int gradient_offset() const { return input_boxes * input_box_stride(); }
};

struct GradientShape {
  DType dtype;
  Dims4 input;
  Dims4 gradient;  // Of one plane.
  int window, planes;
};

GradientTiling tile_weight_gradient(const GradientShape& shape, const GpuInfo& gpu);

// How many multiprocessors each gradient gets. Run side by side, the two pay for starting and
// finishing only once, share their reads, and leave fewer partial sums. Otherwise each gets all.
struct Shares {
  int weight_gradient, input_gradient;
};

Shares share_gpu(const GradientShape& weights, const ConvolveShape& input, const GpuInfo& gpu);

}  // namespace tno::conv2d::wide
