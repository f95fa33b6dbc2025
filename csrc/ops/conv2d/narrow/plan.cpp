#include "ops/conv2d/narrow/plan.h"

#include <algorithm>
#include <climits>
#include <cmath>

#include "ops/conv2d/narrow/narrow.h"

namespace tno::conv2d::narrow {
namespace {

constexpr int kMostChunks = 8;  // Of a pixel in a slab: one cache line.
constexpr int kFewestPixels = 32, kMostPixels = 2048;

// Cuts a length into equal parts of at most `most`.
int part_of(int length, int most, int unit = 1) {
  return round_up(ceil_div(length, ceil_div(length, std::max(most / unit, 1) * unit)), unit);
}

int most_taps(const Sweep& sweep) { return ceil_div(sweep.kernel, std::abs(sweep.tap_step)); }

int halo_length(const Sweep& sweep, int targets) {
  const int first = first_source(sweep);
  int last = first;
  for (int p = 0; p < sweep.phases; ++p) {
    const portable::Phase& phase = sweep.phase[p];
    if (phase.taps > 0) last = std::max(last, phase.origin + (phase.taps - 1) * sweep.spacing);
  }
  return (targets - 1) * sweep.advance + last - first + 1;
}

// An odd number of chunks puts eight neighbouring pixels in different banks.
BoxLayout image_box(const Extent& extent, int groups, int chunks, int start) {
  const int pixel_bytes = (groups * chunks | 1) * kVectorBytes;
  return {extent, groups, chunks, start, pixel_bytes, extent.rows * extent.columns * pixel_bytes};
}

void cut_slabs(Tiling& plan, const Layer& layer, int most_groups, int chunks, int columns) {
  plan.chunks = part_of(layer.chunks(), chunks);
  plan.columns = layer.columns <= columns ? layer.columns
                                          : part_of(layer.columns, columns, plan.octets * kOctet);
  plan.chunk_slabs = ceil_div(layer.chunks(), plan.chunks);
  plan.column_slabs = ceil_div(layer.columns, plan.columns);
  plan.groups = plan.chunk_slabs * plan.column_slabs == 1 ? part_of(layer.groups, most_groups) : 1;
  plan.group_slabs = ceil_div(layer.groups, plan.groups);
}

// About square, which makes the halo smallest.
void cut_tiles(Tiling& plan, const Layer& layer, int pixels, int window) {
  const auto& [y, x] = layer.sweeps;
  const int rows = y.count / window * window, columns = x.count / window * window;
  const int side = (pixels >= 1024 ? 64 : pixels >= 256 ? 32 : 16) * (layer.planar ? 2 : 1);
  const int widest = std::max(side, pixels / rows);
  Extent& tile = plan.tile;
  tile.columns = part_of(columns, std::min(widest, pixels / 4), window);
  tile.rows = part_of(rows, pixels / tile.columns, window);
  Extent halo{1, halo_length(y, tile.rows), halo_length(x, tile.columns)};
  constexpr int kMostHaloPerPixel = 8;
  halo.images = tile.images = part_of(
      layer.images,
      std::min(pixels / (tile.rows * tile.columns), kMostHaloPerPixel * pixels / halo.pixels()));
  plan.tiles = {ceil_div(layer.images, tile.images), ceil_div(rows, tile.rows),
                ceil_div(columns, tile.columns)};
  plan.halo = image_box(halo, plan.groups, plan.chunks, 0);
}

int octets_for(int columns) { return columns <= kOctet ? 1 : columns <= 2 * kOctet ? 2 : 4; }

int blocks_at_once(const Tiling& plan, int most, const GpuInfo& gpu) {
  constexpr int kReserved = 1024;  // By the driver, for each block.
  return std::min(most, (gpu.shared_bytes_per_block + kReserved) / (plan.shared_bytes + kReserved));
}

// What a block does for one tile, in cycles.
struct Work {
  double transfers, products;
  int waits;
  int busy_warps;
};

constexpr double kCyclesPerChunk = 0.6;

double load_cycles(const BoxLayout& box, bool planar) {
  // Short pieces of a row or of a pixel waste the rest of their sectors and lines.
  const double piece = planar ? box.extent.columns / 4.0 : box.groups * box.chunks;
  return box.extent.pixels() * box.groups * box.chunks * kCyclesPerChunk * (1 + 1 / piece);
}

// Shares the tiles among walkers, and returns the busiest multiprocessor's cycles.
double schedule(Tiling& plan, int slabs, int at_once, const Work& work, const GpuInfo& gpu) {
  constexpr double kWaitCycles = 2000, kWarpsToSaturate = 10;
  const int tiles = plan.tiles.pixels();
  const int rounds = ceil_div(tiles, std::max(gpu.multiprocessors * at_once / slabs, 1));
  plan.walkers = ceil_div(tiles, rounds);
  const auto blocks =
      static_cast<double>(ceil_div(int64_t{plan.walkers} * slabs, gpu.multiprocessors));
  const double alone = work.transfers + work.waits * kWaitCycles +
                       work.products * std::max(1.0, kWarpsToSaturate / work.busy_warps);
  const double together = blocks * (work.transfers + work.products);
  // Blocks hide each other's waits, but never perfectly.
  return rounds * std::hypot(together, alone * std::ceil(blocks / at_once));
}

// Tries each size of slab and of tile. draft(limit, pixels, plan) returns the cycles.
template <class Plan, class Draft>
Plan best_plan(const Draft& draft) {
  Plan best{};
  double least = INFINITY;
  for (int limit = kMostChunks; limit >= 1; limit /= 2) {
    for (int pixels = kFewestPixels; pixels <= kMostPixels; pixels *= 2) {
      Plan plan{};
      const double cycles = draft(limit, pixels, plan);
      if (cycles < least) {
        best = plan;
        least = cycles;
      }
      if (cycles == INFINITY || plan.tiles.pixels() == 1) break;
    }
  }
  return best;
}

double product_scale(const Layer& layer) { return layer.strict ? 3 : 1; }

}  // namespace

int first_source(const Sweep& sweep) {
  int first = INT_MAX;
  for (int p = 0; p < sweep.phases; ++p) {
    if (sweep.phase[p].taps > 0) first = std::min(first, sweep.phase[p].origin);
  }
  return first == INT_MAX ? 0 : first;
}

ConvolvePlan plan_convolve(const Layer& layer, int window, const GpuInfo& gpu) {
  const auto& [y, x] = layer.sweeps;
  const int phases = y.phases * x.phases;
  return best_plan<ConvolvePlan>([&](int limit, int pixels, ConvolvePlan& plan) -> double {
    plan.octets = octets_for(std::min(layer.columns, limit * kOctet));
    cut_slabs(plan, layer, limit / std::max(layer.chunks(), ceil_div(layer.columns, kOctet)), limit,
              limit * kOctet);
    cut_tiles(plan, layer, pixels, window);
    const int columns = plan.groups * plan.columns, runs = ceil_div(plan.tile.pixels(), kRunPixels);
    const int results = plan.tile.pixels() * y.target_step * x.target_step;
    plan.weights = {{columns, y.kernel, x.kernel},
                    1,
                    plan.chunks,
                    plan.halo.end(),
                    plan.chunks * kVectorBytes,
                    (layer.taps() * plan.chunks | 1) * kVectorBytes};
    plan.steps = ceil_div(most_taps(y) * most_taps(x) * plan.chunks, kStepTerms);
    plan.zero_start = plan.weights.end();
    plan.term_table_start = plan.zero_start + kVectorBytes;
    plan.pixel_table_start =
        plan.term_table_start + phases * plan.steps * kStepTerms * kVectorBytes;
    plan.bias_start = plan.pixel_table_start + runs * kRunPixels * 2 * int{sizeof(int)};
    // Four rows of eight columns then fall in different banks.
    plan.result_pitch = columns <= 4 ? 4 : (ceil_div(columns, kOctet) | 1) * kOctet;
    plan.results_start = plan.bias_start + plan.result_pitch * int{sizeof(float)};
    plan.shared_bytes = plan.results_start + results * plan.result_pitch * int{sizeof(float)};
    const int at_once = blocks_at_once(plan, convolve_blocks_at_once(layer.strict), gpu);
    if (at_once == 0) return INFINITY;

    const int items = runs * phases * plan.groups * plan.column_runs();
    const double steps = layer.taps() * plan.chunks / double{kStepTerms} / phases + 1;
    const double step_cycles = (18 + 4 * plan.octets) * product_scale(layer);
    const double loads = load_cycles(plan.halo, layer.planar) +
                         (plan.chunk_slabs > 1 ? load_cycles(plan.weights, false) : 0);
    const double stores = results * (columns + 4.0) / layer.per_chunk() * kCyclesPerChunk;
    const Work work{plan.chunk_slabs * loads + stores,
                    plan.chunk_slabs * items * steps * step_cycles, plan.chunk_slabs,
                    ceil_div(items, ceil_div(items, kWarps))};
    return schedule(plan, plan.group_slabs * plan.column_slabs, at_once, work, gpu) +
           at_once * load_cycles(plan.weights, false);
  });
}

CorrelatePlan plan_correlate(const Layer& layer, const GpuInfo& gpu) {
  auto best = best_plan<CorrelatePlan>([&](int limit, int pixels, CorrelatePlan& plan) -> double {
    plan.octets = octets_for(layer.columns);
    const int rows = layer.taps() * part_of(layer.chunks(), limit) * layer.per_chunk();
    const int row_runs = ceil_div(rows, kBatchRows * batches_for(plan.octets));
    plan.row_runs = part_of(row_runs, kWarps);
    plan.row_slabs = ceil_div(row_runs, plan.row_runs);
    const int run_columns = plan.octets * kOctet, spare_warps = kWarps / plan.row_runs;
    const int columns =
        std::max(run_columns, std::min(spare_warps * run_columns, 2 * limit * kOctet));
    const int most_groups =
        std::min(spare_warps / ceil_div(layer.columns, run_columns),
                 limit / std::max(layer.chunks(), ceil_div(layer.columns, 2 * kOctet)));
    cut_slabs(plan, layer, most_groups, limit, columns);
    cut_tiles(plan, layer, pixels, 1);
    const int items = plan.groups * plan.row_runs * plan.column_runs();
    const int steps = ceil_div(plan.tile.pixels(), kStepPixels);
    plan.shares = std::min(kWarps / items, steps);
    plan.gradient = image_box(plan.tile, plan.groups, ceil_div(plan.columns, layer.per_chunk()),
                              plan.halo.end());
    plan.zero_start = plan.gradient.end();
    plan.pixel_table_start = plan.zero_start + kVectorBytes;
    plan.shared_bytes = plan.pixel_table_start + steps * kStepPixels * int{sizeof(int)};
    const int at_once = blocks_at_once(plan, kCorrelateBlocksAtOnce, gpu);
    if (at_once == 0) return INFINITY;

    const double batches = static_cast<double>(ceil_div(rows, kBatchRows)) / row_runs;
    const double step_cycles = (batches * std::max(20, 7 * plan.octets) + 8) *
                               size_of(layer.dtype) / 2 * product_scale(layer);
    const Work work{load_cycles(plan.halo, layer.planar) + load_cycles(plan.gradient, layer.planar),
                    items * steps * step_cycles, 1, items * plan.shares};
    const int slabs = plan.group_slabs * plan.column_slabs * plan.chunk_slabs * plan.row_slabs;
    return schedule(plan, slabs, at_once, work, gpu);
  });
  // The rounding errors of a warp's sums must stay below those of its products.
  const int most_pixels = (layer.strict ? 4096 : 65536) * best.shares;
  const int rounds = ceil_div(best.tiles.pixels(), best.walkers);
  best.walkers *= ceil_div(rounds, std::max(most_pixels / best.tile.pixels(), 1));
  best.walkers = std::min(best.walkers, best.tiles.pixels());
  return best;
}

}  // namespace tno::conv2d::narrow

bool tno::conv2d::fits_narrow(const Problem& problem) {
  // Within these limits the smallest tile fits the 99 KB that every GPU from Ampere on has.
  constexpr int kMostStride = 4, kMostKernel = 11, kMostWindow = 25;
  const auto fits = [](int64_t kernel, int stride, int dilation) {
    return stride <= kMostStride && kernel <= kMostKernel && (kernel - 1) * dilation < kMostWindow;
  };
  constexpr int kMostOnNarrowSide = 48;
  return std::min(problem.input.c, problem.out_channels) / problem.groups <= kMostOnNarrowSide &&
         fits(problem.kernel, problem.stride.y, problem.dilation.y) &&
         fits(problem.kernel_width, problem.stride.x, problem.dilation.x);
}

bool tno::conv2d::suits_narrow(const Problem& problem) {
  // Measured on an H100. With more channels an implicit product's steps are full enough, and a 1x1
  // kernel has no halo to save.
  const int64_t fewer = std::min(problem.input.c, problem.out_channels) / problem.groups;
  const int64_t more = std::max(problem.input.c, problem.out_channels) / problem.groups;
  const bool has_halo = problem.kernel > 1 || problem.kernel_width > 1;
  const int most = !has_halo ? 32 : fewer <= kMaxThinChannels ? 128 : 64;
  return fewer <= 16 && more <= most;
}
