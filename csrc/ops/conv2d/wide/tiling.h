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
// Tiles whose sums several blocks share (see join.cuh): their pixels, and their warpgroups in all.
constexpr int kMaxSharedTile = 128, kMaxJoins = 128;
constexpr int kMaxPixelStages = 8;
constexpr int kMaxWeightStages = 12;

// A tile is 64 output channels of one group and one phase, at one strip of `rows` rows in each of
// `images` images. With a team of two, it is 128 channels, and both warpgroups read its pixels.
struct ConvolveTiling {
  int pixels;  // In a tile: the N of its wgmmas.
  int images, rows;
  int team;
  Steps spread;  // See stencil.h.
  int channel_blocks, strips, bands, image_groups;
  int tiles, blocks;
  int parts;   // Blocks that share each tile's input channels: see join.cuh.
  int slices;  // Of one group's input channels, or of a part of them.
  int steps;   // The wgmmas that span those channels.
  int line_bytes, pixel_box_bytes, pixel_stage_bytes;
  int weight_stage_bytes;  // Up to kStageTaps of one row of taps, for each of the team.
  int pixel_stages, weight_stages;
  bool weights_stay;  // All of a block's tiles use the same weights, and those fit in the ring.
  bool stores_boxes;  // See box_store.cuh.
  int shared_bytes;
  double cycles;  // Estimated.
};

// Channels are those of one group.
struct ConvolveShape {
  DType dtype;
  Dims4 output;  // Before any pool.
  int64_t in_channels;
  Filter filter;
  Direction direction;
  bool pool;
  bool has_aligned_output;

  Stencil stencil(const Steps& spread) const {
    return stencil_of(filter, spread, direction, output);
  }
};

ConvolveTiling tile_convolution(const ConvolveShape& shape, const GpuInfo& gpu);

constexpr int kMaxPatchStages = 6;
constexpr int kMaxGradientTeam = 3;

// How the weight gradient walks along one axis. The taps are cut into pieces of one window each.
// Position i of phase p pairs the gradient at p + i * gradient_step with the input at
// p + i * input_step + origin, and with the window's further inputs, input_step apart.
struct Walk {
  int pieces, phases;
  int input_step, gradient_step;
  int first_origin, origin_step;

  TNO_HOST_DEVICE int origin(int piece) const { return first_origin + piece * origin_step; }

  // A window of rows reaches up from the input, so positions that pair with padding can be left
  // out.
  TNO_HOST_DEVICE int first_position(int piece, int window) const {
    int position = 0;
    while (position < window - 1 && origin(piece) + (position + 1) * input_step <= 0) ++position;
    return position;
  }
};

// A block sums one tile over its share of the patches; a patch is one strip of `rows` rows. A tile
// has `width` output channels, and takes one of two forms.
// - With a window of 2 or 3: that many rows and columns of taps, of 64 input channels.
// - With a window of 1, for any geometry: `team` units, each one tap of 64 input channels. Such a
//   strip needs no neighbours, so it may be narrower and make up for that with several images.
struct GradientTiling {
  int window, team, width;
  int images, columns;  // Of a strip: kStripWidth pixels in all.
  Walk y, x;
  int in_tiles, out_tiles, tiles;
  int rows, strips, bands, patches;
  int splits;  // Blocks that share a tile.
  int input_box_bytes, input_boxes, gradient_bytes;
  int stage_bytes, stages;
  int shared_bytes;
  double cycles;  // Estimated.

  TNO_HOST_DEVICE int input_box_stride() const {
    return round_up(input_box_bytes, kStageAlignment);
  }
  TNO_HOST_DEVICE int gradient_offset() const { return input_boxes * input_box_stride(); }
};

// Channels are those of one group.
struct GradientShape {
  DType dtype;
  Dims4 input, gradient;
  Filter filter;
};

GradientTiling tile_weight_gradient(const GradientShape& shape, const GpuInfo& gpu);

// How many multiprocessors each gradient gets. Run side by side, the two pay for starting and
// finishing only once, share their reads, and leave fewer partial sums. Otherwise each gets all.
struct Shares {
  int weight_gradient, input_gradient;
};

Shares share_gpu(const GradientShape& weights, const ConvolveShape& input, const GpuInfo& gpu);

}  // namespace tno::conv2d::wide
