#include "ops/conv2d/wide/tiling.h"

#include <algorithm>
#include <limits>
#include <utility>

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

// A stage is released only once the next one is being multiplied.
constexpr int kMinStages = 2;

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

bool fits_box(int count, int step) {
  constexpr int kLongestBox = 256;
  return count * step <= kLongestBox;
}

// Divides shared memory between the two rings.
void place_stages(const ConvolveShape& shape, const Stencil& stencil, ConvolveTiling& t,
                  const GpuInfo& gpu) {
  const int budget = shared_budget(gpu);
  const auto weight_room = [&] {
    return std::min((budget - t.pixel_stages * t.pixel_stage_bytes) / t.weight_stage_bytes,
                    kMaxWeightStages);
  };
  t.pixel_stages = t.pixels > kMaxSmallTile ? 3 : 4;
  while (t.pixel_stages > kMinStages && weight_room() <= kMinStages) --t.pixel_stages;

  const int weight_sets = t.channel_blocks * shape.filter.groups * stencil.phases();
  const int weight_loads =
      t.slices * shape.filter.planes() * stencil.y.phase[0].taps * stencil.x.phase[0].stages;
  t.weights_stay =
      weight_loads <= weight_room() && t.blocks % weight_sets == 0 && stencil.is_even();
  if (stencil.y.window * stencil.x.window == 1) {
    // Pixels are used only once, so they drain as fast as the weights do.
    const int even = budget / (t.pixel_stage_bytes + t.weight_stage_bytes);
    const int beside = (budget - weight_loads * t.weight_stage_bytes) / t.pixel_stage_bytes;
    t.pixel_stages = std::min(t.weights_stay ? beside : even, kMaxPixelStages);
  }
  t.weight_stages = t.weights_stay ? weight_loads : weight_room();
  t.shared_bytes =
      t.pixel_stages * t.pixel_stage_bytes + t.weight_stages * t.weight_stage_bytes + kBarrierBytes;
}

// Completes a tiling whose pixels, images, team, spread and parts are given. False if it cannot
// run.
bool lay_out(const ConvolveShape& shape, const Stencil& stencil, ConvolveTiling& t,
             const GpuInfo& gpu) {
  const auto& [y, x] = stencil;
  t.rows = t.pixels / kStripWidth / t.images;
  t.channel_blocks = blocks_of(shape.output.c, t.team * kTileChannels);
  t.strips = blocks_of(x.phase[0].count, kStripWidth);
  t.bands = blocks_of(y.phase[0].count, t.rows);
  t.image_groups = blocks_of(shape.output.n, t.images);
  t.tiles = t.channel_blocks * shape.filter.groups * stencil.phases() * t.strips * t.bands *
            t.image_groups;
  t.blocks = std::min(t.tiles, gpu.multiprocessors);
  const int64_t bytes = shape.in_channels * size_of(shape.dtype);
  t.slices = blocks_of(bytes, t.parts * kSliceBytes);
  t.steps = blocks_of(std::min<int64_t>(bytes, t.slices * kSliceBytes), kStepBytes);

  t.line_bytes = (kStripWidth + x.window - 1) * kSliceBytes;
  t.pixel_box_bytes = (t.rows + y.window - 1) * t.images * t.line_bytes;
  t.pixel_stage_bytes = round_up(t.pixel_box_bytes, kStageAlignment);
  t.weight_stage_bytes = t.team * std::min(x.window, kStageTaps) * kTapBytes;
  place_stages(shape, stencil, t, gpu);
  // The stage that a box occupies is missed where the pixels drain quickly.
  const bool drains_slowly =
      std::min(y.window, x.window) > 1 && shape.filter.y.stride * shape.filter.x.stride == 1;
  t.stores_boxes = shape.has_aligned_output && size_of(shape.dtype) == 2 && !shape.pool &&
                   t.team == 1 && drains_slowly && t.pixel_stages > kMinStages &&
                   fits_box(t.rows, y.target_step);
  return (t.weights_stay || t.weight_stages >= kMinStages) && (!shape.pool || t.rows % 2 == 0) &&
         fits_box(t.rows + y.window - 1, y.source_step);
}

// What one slice of a tile takes: loads of pixels, taps, and loads of weights.
struct Work {
  double runs, taps, stages;
};

template <class Measure>
Work work_of(const Stencil& stencil, const Measure& measure) {
  const auto both = [&](auto down, auto across) {
    return measure(stencil.y, down) * measure(stencil.x, across);
  };
  return {both(&Phase::runs, &Phase::runs), both(&Phase::taps, &Phase::taps),
          both(&Phase::taps, &Phase::stages)};
}

double store_cycles(const ConvolveShape& shape, const ConvolveTiling& t) {
  return t.team * t.pixels * kTileChannels * size_of(shape.dtype) / kStoreRate;
}

double tile_cycles(const ConvolveShape& shape, const ConvolveTiling& t, const Work& work) {
  constexpr double kLeastStageCycles = 240;
  const int planes = shape.filter.planes();
  // Each phase of a strided layer's input gradient has few taps, and waits longer for its loads.
  constexpr double kPhasedLoads = 1.35;
  const bool is_phased =
      shape.direction == Direction::kBackward && shape.filter.y.stride * shape.filter.x.stride > 1;
  const double slice_bytes =
      (is_phased ? kPhasedLoads : 1) *
      (work.runs * t.pixel_box_bytes + (t.weights_stay ? 0 : t.team * work.taps * kTapBytes));
  const double products = std::max(cycles_for(t.team * t.steps * work.taps, t.pixels,
                                              t.slices * slice_bytes, 0, kSharedRateBesideStores),
                                   t.slices * work.stages * kLeastStageCycles);
  // A tile's set-up and stores hide behind the other warpgroup's tile, if that has several slices.
  const double chores = 900 + 3 * t.pixels;
  if (t.team > 1) return planes * products + chores + store_cycles(shape, t) / 2;
  if (t.slices * planes * work.runs == 1) return products + (t.stores_boxes ? 900 : chores);
  // Alone on the tensor cores, a warpgroup leaves them idle while it sets split sums aside.
  const double turn = products * (shape.filter.split ? 2.3 : 1);
  return std::max({turn, (turn + chores) / 2, store_cycles(shape, t)});
}

// Nothing hides a block's first load or its last store.
double end_cycles(const ConvolveShape& shape, const ConvolveTiling& t) {
  // A pool is long straight code, so a block's first tile waits for every line of its instructions.
  constexpr double kPoolCyclesPerPixel = 12, kFirstPoolCyclesPerPixel = 30;
  constexpr double kJoinCycles = 2800, kTripCycles = 400;
  const double pool = t.tiles > t.blocks ? kPoolCyclesPerPixel : kFirstPoolCyclesPerPixel;
  const double part_bytes = 4.0 * t.team * t.pixels * kTileChannels;
  const double join =
      kJoinCycles + part_bytes / kStoreRate + t.parts * (kTripCycles + part_bytes / kLoadRate);
  return t.pixel_box_bytes / kLoadRate + store_cycles(shape, t) / t.team +
         (shape.pool ? pool * t.pixels : 0) + (t.pixels > kMaxSmallTile ? kLostOverlapCycles : 0) +
         (t.parts > 1 ? join : 0);
}

// The join counts on a block for each part of each tile.
bool may_share(const ConvolveTiling& whole, int parts, const GpuInfo& gpu) {
  return whole.pixels <= kMaxSharedTile && whole.slices > 1 &&
         whole.tiles * whole.team <= kMaxJoins && whole.tiles * parts <= gpu.multiprocessors;
}

void consider_tiles(const ConvolveShape& shape, const Steps& spread, const GpuInfo& gpu,
                    Cheapest<ConvolveTiling>& cheapest) {
  const Stencil stencil = shape.stencil(spread);
  const Work mean = work_of(stencil, [](const Sweep& sweep, auto field) {
    return static_cast<double>(sweep.total(field)) / sweep.phases;
  });
  const Work most = work_of(stencil, [](const Sweep& sweep, auto field) {
    return static_cast<double>(sweep.most(field));
  });
  const auto consider = [&](const ConvolveTiling& t) {
    cheapest.consider(t, end_cycles(shape, t) + tile_cycles(shape, t, most) +
                             (blocks_of(t.tiles, t.blocks) - 1) * tile_cycles(shape, t, mean));
  };
  // 224 pixels suit the images of 7 * 2^k pixels that ImageNet networks have.
  for (const int pixels : {256, 224, 128, 64}) {
    // Split products need a second set of sums.
    if (shape.filter.split && pixels > kMaxSmallTile) continue;
    for (int team = 1; team <= (shape.output.c > kTileChannels ? 2 : 1); ++team) {
      for (int images = 1; images <= kMaxTileImages; images *= 2) {
        ConvolveTiling whole{
            .pixels = pixels, .images = images, .team = team, .spread = spread, .parts = 1};
        if (!lay_out(shape, stencil, whole, gpu)) continue;
        consider(whole);
        for (const int parts : {2, 3, 4, 6, 8, 12}) {
          if (!may_share(whole, parts, gpu)) break;
          ConvolveTiling shared = whole;
          shared.parts = ceil_div(whole.slices, ceil_div(whole.slices, parts));
          if (lay_out(shape, stencil, shared, gpu)) consider(shared);
        }
      }
    }
  }
}

Walk walk_of(const Slide& slide, bool folded, int window) {
  if (folded) {
    const int origin = slide.folded_origin(0);
    return {2, 1, 1, 2, origin, slide.folded_origin(1) - origin};
  }
  if (window == 1) return {slide.taps, 1, slide.stride, 1, -slide.pad, slide.dilation};
  const int step = slide.dilation;
  return {ceil_div(slide.taps, window), step, step, step, -slide.pad, window * step};
}

// Enough to meet every product and, for the bias, every row of the gradient.
int row_positions(const GradientShape& shape, const Walk& y, int window) {
  const int gradient_rows = blocks_of(shape.gradient.h, y.gradient_step);
  int most = 1;
  for (int piece = 0; piece < y.pieces; ++piece) {
    const int end = std::clamp(blocks_of(shape.input.h - y.origin(piece), y.input_step),
                               gradient_rows, gradient_rows + window - 1);
    most = std::max(most, end - y.first_position(piece, window));
  }
  return most;
}

// As many as leave the strips clearly fuller.
int images_in_strip(const GradientShape& shape) {
  constexpr double kClearGain = 0.95;
  const auto covered = [&](int images) {
    return static_cast<double>(round_up(shape.gradient.n, images) *
                               round_up(shape.gradient.w, kStripWidth / images));
  };
  int best = 1;
  for (int images = 2; images <= kStripWidth; images *= 2) {
    if (covered(images) < kClearGain * covered(best)) best = images;
  }
  return best;
}

GradientTiling lay_out_tiles(const GradientShape& shape, int window, int width, int images) {
  const Filter& filter = shape.filter;
  GradientTiling t{.window = window,
                   .team = window,
                   .width = width,
                   .images = images,
                   .columns = kStripWidth / images};
  t.y = walk_of(filter.y, filter.folded, window);
  t.x = walk_of(filter.x, filter.folded, window);
  const int units = blocks_of(shape.input.c, kTileChannels) * t.y.pieces * t.x.pieces;
  t.in_tiles = window == 1 ? ceil_div(units, kMaxGradientTeam) : units;
  if (window == 1) t.team = ceil_div(units, t.in_tiles);
  t.out_tiles = blocks_of(shape.gradient.c, width);
  t.tiles = t.in_tiles * t.out_tiles * filter.groups * filter.planes();
  t.strips = t.x.phases * blocks_of(shape.gradient.w, t.x.gradient_step * t.columns);
  t.input_boxes = (window == 1 ? t.team : 1) * kTileChannels * size_of(shape.dtype) / kSliceBytes;
  return t;
}

void lay_out_patches(const GradientShape& shape, int rows, int positions, GradientTiling& t,
                     const GpuInfo& gpu) {
  t.rows = rows;
  t.bands = t.y.phases * ceil_div(positions, rows);
  t.patches = t.strips * t.bands * blocks_of(shape.input.n, t.images);
  const int halo = t.window - 1;
  t.input_box_bytes = rows * (kStripWidth + halo) * kSliceBytes;
  t.gradient_bytes = (rows + halo) * kStripWidth * t.width * size_of(shape.dtype);
  t.stage_bytes = t.gradient_offset() + round_up(t.gradient_bytes, kStageAlignment);
  t.stages = std::min(shared_budget(gpu) / t.stage_bytes, kMaxPatchStages);
  // A 16-bit operand's rows of taps overlap, but compute-sanitizer holds it to the length that it
  // would have if they did not. The spare bytes have room for the difference.
  const int overlap = size_of(shape.dtype) == 2 ? halo * kStripWidth * t.width * 2 : 0;
  t.shared_bytes = t.stages * t.stage_bytes + std::max(kBarrierBytes, overlap);
}

double patch_cycles(const GradientShape& shape, const GradientTiling& t) {
  // In TF32 the products drain after each patch, and those of one tap are too few to hide that.
  const double hand_over = t.window == 1 && shape.dtype == DType::kFloat32 ? 150 : 60;
  const int steps = t.rows * kStripWidth * size_of(shape.dtype) / kStepBytes;
  const int transposed_bytes = shape.dtype == DType::kFloat32 ? 2 * t.gradient_bytes : 0;
  return hand_over + cycles_for(steps * t.team, t.window * t.width,
                                t.input_boxes * t.input_box_bytes + t.gradient_bytes,
                                transposed_bytes, kSharedRate);
}

// Whether correlate.cu has a kernel of this form for the layer, and it could be the fastest.
bool is_candidate(const Filter& filter, int window, int width) {
  if (filter.folded) return window == filter.y.folded_window();
  if (window == 2 || (filter.split && width > 32)) return false;
  const bool has_windows = std::max(filter.y.stride, filter.x.stride) == 1 &&
                           std::max(filter.y.dilation, filter.x.dilation) <= kMaxStep;
  const bool is_one_window = filter.y.taps == 3 && filter.x.taps == 3 && filter.y.dilation == 1;
  return window == 1 ? !(has_windows && is_one_window) : has_windows;
}

void consider_splits(const GradientShape& shape, GradientTiling t, const GpuInfo& gpu,
                     Cheapest<GradientTiling>& cheapest) {
  constexpr int kMaxWaves = 4;
  // The tensor cores truncate as they accumulate, so a longer run would cost accuracy.
  constexpr int kMaxRunPixels = 16384;
  const double patch = patch_cycles(shape, t);
  const double tile_bytes = 4.0 * kTileChannels * t.width * t.window * t.team;
  // Measured: further partial sums cost single taps more than their bytes suggest.
  const double sum_weight = t.window == 1 ? 2.5 : 1;
  const auto consider = [&](int splits) {
    t.splits = std::min(splits, t.patches);
    const int blocks = t.splits * t.tiles;
    const double block = t.stage_bytes / kLoadRate + blocks_of(t.patches, t.splits) * patch +
                         tile_bytes / kStoreRate;
    const double final_sum = blocks * tile_bytes / (gpu.multiprocessors * kStoreRate);
    cheapest.consider(t, blocks_of(blocks, gpu.multiprocessors) * block + sum_weight * final_sum);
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
  const Steps widest{widest_spread(shape.filter.y), widest_spread(shape.filter.x)};
  consider_tiles(shape, widest, gpu, cheapest);
  // Spreading makes the images smaller, which may leave the tiles too empty.
  if (widest.x > 1) consider_tiles(shape, {widest.y, 1}, gpu, cheapest);
  if (widest.y > 1) consider_tiles(shape, {1, 1}, gpu, cheapest);
  return cheapest.best();
}

GradientTiling tile_weight_gradient(const GradientShape& shape, const GpuInfo& gpu) {
  constexpr int kMaxRows = 16;
  constexpr std::pair<int, int> kForms[] = {{3, 64}, {3, 32}, {2, 64}, {1, 128}, {1, 64}};
  Cheapest<GradientTiling> cheapest;
  for (const auto& [window, width] : kForms) {
    if (!is_candidate(shape.filter, window, width)) continue;
    GradientTiling tiling =
        lay_out_tiles(shape, window, width, window == 1 ? images_in_strip(shape) : 1);
    const int positions = row_positions(shape, tiling.y, window);
    for (int rows = std::min(kMaxRows, round_up(positions, 2)); rows > 0; rows -= 2) {
      lay_out_patches(shape, rows, positions, tiling, gpu);
      if (tiling.stages > kMinStages) consider_splits(shape, tiling, gpu, cheapest);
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
