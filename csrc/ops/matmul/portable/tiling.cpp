#include "ops/matmul/portable/tiling.h"

#include <algorithm>

namespace tno::matmul::portable {
namespace {

class Estimate {
 public:
  Estimate(const Product& product, bool strict, const GpuInfo& gpu)
      : product_(product),
        strict_(strict),
        gpu_(gpu),
        rows_(describe(product.a)),
        columns_(describe(transposed(product.b))) {}

  // A multiprocessor is held up either by its blocks' instructions, or by each block's latency.
  double operator()(const Shape& shape, const Tiling& tiling) const {
    constexpr double kLaunch = 1.8;
    constexpr double kPerBlock = 1.4e-3;
    constexpr double kPerRaggedBlock = 7.0e-3;
    constexpr double kPerOutput = 4.7e-5;
    constexpr double kPerRaggedOutput = 7.7e-5;
    constexpr double kPerStrictOutput = 7.6e-5;
    constexpr double kBlockLatency = 3.7e-3;
    constexpr double kLoadLatency = 1.2;
    constexpr double kHalvesLatency = 0.97;
    constexpr double kWordsLatency = 1;
    constexpr double kLoneBlockSlowdown = 1.1;
    const bool copies = shape.ragged_blocks == 0;
    const Access access = copies ? Access::kChunks : std::max(rows_.access, columns_.access);
    const int outputs =
        static_cast<int>(std::min<int64_t>(product_.rows(), shape.height)) * shape.width;
    constexpr double kPerGroupOutput = 1.3e-4;
    const int groups = tiling.groups;
    const double work =
        groups * (access == Access::kChunks ? kPerBlock : kPerRaggedBlock) +
        tiling.part_slices * slice_time(shape) + (groups - 1) * outputs * kPerGroupOutput +
        outputs * (has_aligned_rows(product_.output) ? kPerOutput : kPerRaggedOutput) +
        (strict_ ? outputs * kPerStrictOutput : 0);
    const double wait =
        access == Access::kHalves
            ? kHalvesLatency
            : (access == Access::kWords ? kWordsLatency : kLoadLatency) / (shape.stages - 1);
    const double latency =
        kBlockLatency + overlapped(tiling.part_slices * wait, kLoneBlockSlowdown * work) / groups;

    const int at_once = groups_at_once(shape, tiling) / groups;
    if (at_once == 0) return Plan{}.time;
    const int64_t share = ceil_div(tiling.jobs, gpu_.multiprocessors);
    const double busy = overlapped(static_cast<double>(share) * work,
                                   static_cast<double>(ceil_div(share, at_once)) * latency);
    // DRAM is slower to give short or unaligned pieces, and blocks are slower to ask for them.
    constexpr double kChunksMemory = 0.94;
    constexpr double kRaggedMemory = 1.1;
    constexpr double kPerLoneBlockMemory = 0.073;
    const double memory = (access == Access::kChunks ? kChunksMemory : kRaggedMemory) +
                          kPerLoneBlockMemory / static_cast<double>(share);
    // Longer code takes longer to fetch.
    constexpr double kRaggedLaunch = 0.011;
    constexpr double kStrictLaunch = 0.067;
    constexpr double kSeamsPerTile = 0.13;
    return kLaunch + (access == Access::kChunks ? 0 : kRaggedLaunch) +
           (strict_ ? kStrictLaunch : 0) +
           (copies ? aligning_time(copied(rows_) + copied(columns_)) : 0) +
           overlapped(busy, memory * memory_time(product_) +
                                seams_time(product_, kSeamsPerTile * tiling.column_tiles)) +
           summing_time(product_, tiling);
  }

 private:
  // In one block or several.
  int groups_at_once(const Shape& shape, const Tiling& tiling) const {
    const bool is_ragged = std::max(rows_.access, columns_.access) != Access::kChunks;
    return std::min(is_ragged && shape.ragged_blocks > 0 ? shape.ragged_blocks : shape.blocks,
                    gpu_.shared_bytes_per_block / group_bytes(shape, tiling));
  }

  static double copied(const Operand& operand) {
    return operand.access == Access::kChunks ? 0 : padded_bytes_of(operand.view);
  }

  double slice_time(const Shape& shape) const {
    constexpr double kPerHalfSum = 3.1e-5;
    constexpr double kPerTf32Sum = 3.9e-5;
    constexpr double kPerStrictSum = 5.0e-5;
    const double per_sum = strict_                               ? kPerStrictSum
                           : product_.a.dtype == DType::kFloat32 ? kPerTf32Sum
                                                                 : kPerHalfSum;
    constexpr double kPerSlice = 0.1;
    constexpr double kFixedShare = 0.082;
    const double bytes = static_cast<double>(product_.depth()) * size_of(product_.a.dtype);
    const double filled = std::min(kFixedShare + bytes / kSliceBytes, 1.0);
    return kPerSlice + filled * per_sum * shape.height * shape.width +
           shape.height * line_time(rows_, shape) + shape.width * line_time(columns_, shape);
  }

  double line_time(const Operand& operand, const Shape& shape) const {
    constexpr double kInChunks = 9.2e-4;
    constexpr double kInWords = 2.1e-3;
    constexpr double kInHalves = 4.4e-3;
    constexpr double kToSplit = 1.8e-3;
    constexpr double kToTurn = 9.4e-6;
    const bool turns_floats = operand.turned && operand.view.dtype == DType::kFloat32;
    const double handling = (strict_ ? kToSplit : 0) + (turns_floats ? kToTurn : 0);
    if (shape.ragged_blocks == 0 || operand.access == Access::kChunks) return handling + kInChunks;
    constexpr double kShortOfRegisters = 2;
    const bool spills = shape.height != shape.width && operand.view.dtype != DType::kFloat32;
    return handling + (operand.access == Access::kWords ? kInWords : kInHalves) *
                          (spills ? kShortOfRegisters : 1);
  }

  const Product& product_;
  bool strict_;
  const GpuInfo& gpu_;
  Operand rows_, columns_;
};

}  // namespace

Operand describe(const View4& lines_by_depth) {
  const bool turned = !runs_along_rows(lines_by_depth);
  const View4 view = turned ? transposed(lines_by_depth) : lines_by_depth;
  const auto moves_bytes = [&](int bytes) { return moves_by(view, bytes / size_of(view.dtype)); };
  Access access = moves_bytes(sizeof(uint32_t)) ? Access::kWords : Access::kHalves;
  if (moves_bytes(kVectorBytes)) access = Access::kChunks;
  constexpr int64_t kSmallBytes = int64_t{32} * 1024, kNarrowLines = 32;
  const bool is_small = view.size.h * view.size.w * size_of(view.dtype) <= kSmallBytes;
  return {view, turned, access, is_small || lines_by_depth.size.h <= kNarrowLines};
}

Plan plan_product(const Product& product, bool strict, const GpuInfo& gpu) {
  const Extent extent = extent_of(product);
  const Estimate estimate(product, strict, gpu);
  Plan best;
  for (const Shape& shape : shapes(strict)) {
    const int64_t tiles = cut(extent, shape.height, shape.width, extent.slices).jobs;
    // Parts are cut to give each multiprocessor a whole number of blocks.
    constexpr int kMostBlocks = 4;
    int64_t tried = 0;
    for (int64_t blocks = 0; blocks <= kMostBlocks; ++blocks) {
      const int64_t parts =
          std::clamp<int64_t>(blocks * gpu.multiprocessors / tiles, 1, extent.slices);
      if (std::exchange(tried, parts) == parts) continue;
      // Groups make up for blocks that are too few to hide each other's latency.
      const int64_t part_slices = ceil_div(extent.slices, parts);
      const int64_t most_groups = takes_groups(shape.height, shape.width, strict)
                                      ? kMostBlocks / ceil_div(tiles * parts, gpu.multiprocessors)
                                      : 1;
      for (int groups = 1; groups <= std::clamp<int64_t>(most_groups, 1, part_slices); ++groups) {
        Tiling tiling = cut(extent, shape.height, shape.width, round_up(part_slices, groups));
        tiling.groups = groups;
        best.consider({tiling, estimate(shape, tiling)});
      }
    }
  }
  return best;
}

}  // namespace tno::matmul::portable
