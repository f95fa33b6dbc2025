#include "ops/conv2d/wide/tiling.h"

#include <algorithm>
#include <limits>

namespace tno::conv2d::wide {
namespace {

// One multiprocessor's rates, in bytes per cycle.
constexpr double kSharedRate = 128;
constexpr double kSharedRateBesideStores = 112;
constexpr double kLoadRate = 48;
constexpr double kStoreRate = 32;

// Left free so that a small kernel can run beside ours.
constexpr int kSpareSharedBytes = 2048;

// Larger tiles take all the registers, so the kernels before and after cannot overlap with ours.
constexpr int kMaxSmallTile = 128;
constexpr double kLostOverlapCycles = 1500;

int blocks_of(int64_t count, int block) { return static_cast<int>(ceil_div(count, block)); }

int shared_budget(const GpuInfo& gpu) {
  return gpu.shared_bytes_per_block - kBarrierBytes - kSpareSharedBytes;
}

// The slowest of the tensor cores, shared memory and the loads sets the pace.
double cycles_for(double wgmmas, int n, double loaded_bytes, double other_shared_bytes,
                  double shared_rate) {
  const double operand_bytes = wgmmas * (kTileChannels + n) * kStepBytes;
  return std::max({wgmmas * n / 2, loaded_bytes / kLoadRate,
                   (operand_bytes + loaded_bytes + other_shared_bytes) / shared_rate});
}

template <class Tiling>
class Cheapest {
 public:
  void consider(const Tiling& tiling, double cycles) {
    if (cycles >= best_.cycles) return;
    best_ = tiling;
    best_.cycles = cycles;
  }
  const Tiling& best() const { return best_; }

 private:
  Tiling best_{.cycles = std::numeric_limits<double>::infinity()};
};

ConvolveTiling lay_out(const ConvolveShape& shape, int pixels, int images, const GpuInfo& gpu) {
  ConvolveTiling t{};
  t.pixels = pixels;
  t.images = images;
  t.rows = pixels / kStripWidth / images;
  t.channel_blocks = blocks_of(shape.output.c, kTileChannels);
  t.strips = blocks_of(shape.output.w, kStripWidth);
  t.bands = blocks_of(shape.output.h, t.rows);
  t.image_groups = blocks_of(shape.output.n, images);
  const int weight_sets = t.channel_blocks * shape.output_planes;
  t.tiles = weight_sets * t.strips * t.bands * t.image_groups;
  t.blocks = std::min(t.tiles, gpu.multiprocessors);
  t.slices = blocks_of(shape.in_channels * size_of(shape.dtype), kSliceBytes);
  t.steps = blocks_of(shape.in_channels * size_of(shape.dtype), kStepBytes);

  const int halo = shape.window - 1;
  t.pixel_box_bytes = (t.rows + halo) * images * (kStripWidth + halo) * kSliceBytes;
  t.pixel_stage_bytes = round_up(t.pixel_box_bytes, kStageAlignment);
  t.pixel_stages = pixels > kMaxSmallTile ? kMaxPixelStages - 1 : kMaxPixelStages;
  const int pixel_bytes = t.pixel_stages * t.pixel_stage_bytes;
  t.weight_stage_bytes = shape.window * kTapBytes;
  const int room =
      std::min((shared_budget(gpu) - pixel_bytes) / t.weight_stage_bytes, kMaxWeightStages);
  const int weight_loads = t.slices * shape.input_planes * shape.window;
  t.weights_stay = weight_loads <= room && t.blocks % weight_sets == 0;
  t.weight_stages = t.weights_stay ? weight_loads : room;
  t.shared_bytes = pixel_bytes + t.weight_stages * t.weight_stage_bytes + kBarrierBytes;
  return t;
}

double estimate(const ConvolveShape& shape, const ConvolveTiling& t) {
  const int taps = shape.window * shape.window;
  const double slice_bytes = t.pixel_box_bytes + (t.weights_stay ? 0 : taps * kTapBytes);
  // With a single slice, a tile's set-up and stores are too long to hide behind the next tile.
  const double exposed = t.slices * shape.input_planes == 1 ? 900 + 3 * t.pixels : 0;
  const double tile = exposed + cycles_for(t.steps * taps, t.pixels, t.slices * slice_bytes, 0,
                                           kSharedRateBesideStores);
  // Nothing hides a block's first load or its last store.
  const double ends =
      t.pixel_box_bytes / kLoadRate + t.pixels * kTileChannels * size_of(shape.dtype) / kStoreRate;
  return blocks_of(t.tiles, t.blocks) * shape.input_planes * tile + ends +
         (t.pixels > kMaxSmallTile ? kLostOverlapCycles : 0);
}

GradientTiling lay_out(const GradientShape& shape, int width, int rows, const GpuInfo& gpu) {
  GradientTiling t{};
  t.width = width;
  t.in_blocks = blocks_of(shape.input.c, kTileChannels);
  t.out_blocks = blocks_of(shape.gradient.c, t.width);
  t.tiles = t.in_blocks * t.out_blocks * shape.planes;
  t.rows = rows;
  t.strips = blocks_of(shape.gradient.w, kStripWidth);
  t.bands = blocks_of(shape.input.h, rows);
  t.patches = t.strips * t.bands * static_cast<int>(shape.input.n);

  const int halo = shape.window - 1;
  t.input_box_bytes = rows * (kStripWidth + halo) * kSliceBytes;
  t.input_boxes = kTileChannels * size_of(shape.dtype) / kSliceBytes;
  t.gradient_box_bytes = (rows + halo) * kStripWidth * t.width * size_of(shape.dtype);
  t.stage_bytes = t.gradient_offset() + round_up(t.gradient_box_bytes, kStageAlignment);
  t.stages = std::min(shared_budget(gpu) / t.stage_bytes, kMaxPatchStages);
  t.shared_bytes = t.stages * t.stage_bytes + kBarrierBytes;
  return t;
}

double patch_cycles(const GradientShape& shape, const GradientTiling& t) {
  constexpr double kHandOverCycles = 60;
  const int steps = t.rows * kStripWidth * size_of(shape.dtype) / kStepBytes;
  const int transposed_bytes = shape.dtype == DType::kFloat32 ? 2 * t.gradient_box_bytes : 0;
  return kHandOverCycles + cycles_for(steps * shape.window, shape.window * t.width,
                                      t.input_boxes * t.input_box_bytes + t.gradient_box_bytes,
                                      transposed_bytes, kSharedRate);
}

void consider_splits(const GradientShape& shape, GradientTiling t, const GpuInfo& gpu,
                     Cheapest<GradientTiling>& cheapest) {
  constexpr int kMaxWaves = 4;
  // The tensor cores truncate as they accumulate, so a longer run would cost accuracy.
  constexpr int kMaxRunPixels = 16384;
  const double patch = patch_cycles(shape, t);
  const double tile_bytes = 4.0 * kTileChannels * t.width * shape.window * shape.window;
  const auto consider = [&](int splits) {
    t.splits = std::min(splits, t.patches);
    const int blocks = t.splits * t.tiles;
    const double block = t.stage_bytes / kLoadRate + blocks_of(t.patches, t.splits) * patch +
                         tile_bytes / kStoreRate;
    const double final_sum = blocks * tile_bytes / (gpu.multiprocessors * kStoreRate);
    cheapest.consider(t, blocks_of(blocks, gpu.multiprocessors) * block + final_sum);
  };
  const int fewest = blocks_of(t.patches, kMaxRunPixels / (t.rows * kStripWidth));
  const int fewest_waves = blocks_of(int64_t{fewest} * t.tiles, gpu.multiprocessors);
  for (int waves = fewest_waves; waves < fewest_waves + kMaxWaves; ++waves) {
    consider(waves * gpu.multiprocessors / t.tiles);
  }
  // Small jobs do better with idle multiprocessors than with more partial sums.
  for (int splits = fewest; splits * t.tiles < gpu.multiprocessors; splits *= 2) consider(splits);
}

}  // namespace

ConvolveTiling tile_convolution(const ConvolveShape& shape, const GpuInfo& gpu) {
  Cheapest<ConvolveTiling> cheapest;
  // 224 pixels suit the images of 7 * 2^k pixels that ImageNet networks have.
  for (const int pixels : {256, 224, 128, 64}) {
    // Split products need a second set of sums.
    if (shape.input_planes == kSplitPlanes && pixels > kMaxSmallTile) continue;
    for (int images = 1; images <= kMaxTileImages; images *= 2) {
      const ConvolveTiling tiling = lay_out(shape, pixels, images, gpu);
      if (shape.pool && tiling.rows % 2 != 0) continue;
      cheapest.consider(tiling, estimate(shape, tiling));
    }
  }
  return cheapest.best();
}

GradientTiling tile_weight_gradient(const GradientShape& shape, const GpuInfo& gpu) {
  constexpr int kMaxRows = 16;
  constexpr int kMinStages = 3;
  Cheapest<GradientTiling> cheapest;
  for (const int width : {64, 32}) {
    if (width == 64 && shape.planes == kSplitPlanes) continue;
    if (width == 32 && shape.window != kKernel) continue;
    for (int rows = kMaxRows; rows > 0; rows -= 2) {
      const GradientTiling tiling = lay_out(shape, width, rows, gpu);
      if (tiling.stages >= kMinStages) consider_splits(shape, tiling, gpu, cheapest);
    }
  }
  return cheapest.best();
}

Shares share_gpu(const GradientShape& weights, const ConvolveShape& input, const GpuInfo& gpu) {
  constexpr double kLaunchGapCycles = 3000;
  Shares best{gpu.multiprocessors, gpu.multiprocessors};
  double fewest_cycles = tile_weight_gradient(weights, gpu).cycles + kLaunchGapCycles +
                         tile_convolution(input, gpu).cycles;
  for (const int sixteenths : {7, 8}) {
    GpuInfo part = gpu;
    const int share = part.multiprocessors = gpu.multiprocessors * sixteenths / 16;
    if (share == 0) continue;
    const GradientTiling first = tile_weight_gradient(weights, part);
    if (first.tiles * first.splits > share) continue;
    part.multiprocessors = gpu.multiprocessors - first.tiles * first.splits;
    const double cycles = std::max(first.cycles, tile_convolution(input, part).cycles);
    if (cycles >= fewest_cycles) continue;
    fewest_cycles = cycles;
    best = {share, part.multiprocessors};
  }
  return best;
}

}  // namespace tno::conv2d::wide
