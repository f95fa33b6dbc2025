// Each kernel takes a little longer than the slowest of three: its work shared among all
// multiprocessors, its bytes, and the longest chain of steps in one block. Work is counted in
// nanoseconds of one multiprocessor, and a chunk is 16 bytes of channels. The constants are fitted
// to an H100's times on layers from benchmarks/draws.py, and predict a time to about 20%.
#include "ops/conv2d/estimate.h"

#include <algorithm>
#include <cmath>

#include "ops/conv2d/portable/portable.h"

namespace tno::conv2d {
namespace {

double parts(double size, double part) { return std::ceil(size / part); }
double filled(double size, double part) { return parts(size, part) * part; }

struct Side {
  double images, rows, columns, channels;  // The channels are one group's.

  double pixels() const { return images * rows * columns; }
};

// The forward pass or the input's gradient. The weight's gradient has the sizes of the former.
struct Pass {
  const Problem& problem;
  double multiprocessors;
  Side source, target;
  double taps;      // That one target meets.
  bool has_phases;  // Whether neighbouring targets come from different blocks.

  double element() const { return size_of(problem.dtype); }
  double chunks(const Side& side) const { return parts(side.channels * element(), kVectorBytes); }
  double bytes(const Side& side) const {
    return side.pixels() * problem.groups * side.channels * element();
  }
  double weight_bytes() const {
    return problem.groups * source.channels * target.channels * element() * problem.kernel *
           problem.kernel_width;
  }
  bool is_ragged(const Side& side) const {
    return chunks(side) * kVectorBytes != side.channels * element();
  }
  bool is_chunked(const Side& side) const { return !problem.planar && !is_ragged(side); }
  double if_strict(double factor) const { return problem.strict ? factor : 1; }

  // `work` is for one group, and `chain` in microseconds.
  double time(double work, double chain) const {
    constexpr double kPerByte = 3.3e-7;
    const double shared = work * problem.groups / multiprocessors / 1000;
    return std::hypot(shared, kPerByte * (bytes(source) + bytes(target) + weight_bytes()), chain);
  }
};

double copy_time(double bytes) {
  constexpr double kCopyLaunch = 1.4, kPerCopiedByte = 5.6e-7;
  return kCopyLaunch + kPerCopiedByte * bytes;
}

double chunking_time(const Pass& pass, const Side& side) {
  if (pass.is_chunked(side)) return 0;
  return copy_time(side.pixels() * pass.problem.groups * pass.chunks(side) * kVectorBytes);
}

double packing_time(const Pass& pass) {
  constexpr double kPackLaunch = 1.2, kPerPackedByte = 1.4e-6;
  return kPackLaunch + kPerPackedByte * pass.weight_bytes();
}

// Wide

// Tiles are strips of 8 pixels, within each phase of a dilation. A strided weight gradient's can be
// fuller than this.
double tiled_pixels(const Pass& pass) {
  const Steps& dilation = pass.problem.dilation;
  const Side& target = pass.target;
  if (is_pointwise(pass.problem)) return target.pixels();
  return target.images * filled(target.rows, 2 * dilation.y) *
         filled(target.columns, 8 * dilation.x);
}

double wide_source_time(const Pass& pass, const Side& side) {
  constexpr double kSplitTraffic = 1.6;
  return chunking_time(pass, side) +
         (pass.problem.strict ? copy_time(kSplitTraffic * pass.bytes(side)) : 0);
}

double wide_convolve(const Pass& pass) {
  constexpr double kStart = 2.8, kPerStep = 0.14, kPerTap = 0.77, kPerLine = 1;
  constexpr double kChainPerRead = 0.081, kChainPerTap = 0.082, kStrictSlowdown = 2.4;
  constexpr double kPlanarStores = 12, kRaggedStores = 8.5;
  const double steps = pass.taps * parts(pass.chunks(pass.source), 2);
  const double lines = parts(pass.chunks(pass.source), 8);
  const double reads =
      std::min(std::max(1.0, pass.source.pixels() / pass.target.pixels()), pass.taps);
  const double stores = pass.problem.planar           ? kPlanarStores
                        : pass.is_ragged(pass.target) ? kRaggedStores
                                                      : 1;
  const double scale = pass.if_strict(kStrictSlowdown);
  const double per_pixel =
      scale * (steps * kPerStep + lines * (pass.taps * kPerTap + reads * kPerLine));
  const double work = tiled_pixels(pass) * parts(pass.target.channels, 64) * per_pixel +
                      pass.target.pixels() * pass.chunks(pass.target) / 8 * stores;
  // Idle multiprocessors can share the chain.
  constexpr double kMostParts = 8, kJoin = 1.3, kJoinPerPart = 0.35;
  const double chain = scale * lines * (reads * kChainPerRead + pass.taps * kChainPerTap);
  const double tiles =
      parts(tiled_pixels(pass), 64) * parts(pass.target.channels, 64) * pass.problem.groups;
  const double sharers =
      std::clamp(std::floor(pass.multiprocessors / tiles), 1.0, std::min(lines, kMostParts));
  return kStart + std::min(pass.time(work, chain),
                           pass.time(work, chain / sharers) + kJoin + kJoinPerPart * sharers);
}

double wide_correlate(const Pass& pass) {
  constexpr double kStart = 3.7, kPerTap = 0.69, kPerStridedTap = 2.7, kStrictSlowdown = 3.3;
  constexpr double kPerSum = 4.8e-6, kPerBlock = 1.2;
  const Problem& problem = pass.problem;
  const bool by_windows = std::max(problem.stride.y, problem.stride.x) == 1 && pass.taps > 1;
  const double taps = by_windows && !problem.fusion.upsample
                          ? filled(problem.kernel, 3) * filled(problem.kernel_width, 3)
                          : pass.taps;
  const double blocks = parts(pass.source.channels, 64) * parts(pass.target.channels, 64);
  const double work = tiled_pixels(pass) * blocks *
                      (taps * (by_windows ? kPerTap : kPerStridedTap) + kPerBlock) *
                      pass.element() / 2 * pass.if_strict(kStrictSlowdown);
  return kStart + pass.time(work, 0) + kPerSum * blocks * 4096 * taps * problem.groups;
}

// Narrow

// Of a pixel, on its way into shared memory.
double narrow_load(const Pass& pass, const Side& side) {
  constexpr double kPerChunk = 0.77, kPerGatheredChunk = 0.55, kPerValue = 0.11;
  if (pass.is_chunked(side)) return kPerChunk * pass.chunks(side);
  return kPerGatheredChunk * pass.chunks(side) + kPerValue * side.channels;
}

double narrow_convolve(const Pass& pass) {
  constexpr double kStart = 2.1, kPerStep = 0.22, kPerOctet = 0.28, kStrictSlowdown = 2;
  constexpr double kPerQuad = 0.39, kPlanarStores = 2, kRaggedStores = 2.5, kPerHalo = 0.11;
  constexpr double kChainPerSlab = 1.1, kGatherChain = 1.6;
  constexpr double kChainPerStep = 0.086, kChainPerOctet = 0.019;
  const Problem& problem = pass.problem;
  const double outputs = pass.target.channels, chunks = pass.chunks(pass.source);
  const double steps = parts(pass.taps * chunks, 4) * pass.if_strict(kStrictSlowdown);
  const double stores = problem.planar                  ? kPlanarStores
                        : filled(outputs, 4) != outputs ? kRaggedStores
                                                        : 1;
  const double per_pixel = steps * (parts(outputs, 32) * kPerStep + parts(outputs, 8) * kPerOctet) +
                           parts(outputs, 4) * kPerQuad * stores;
  const double halo = 1 + kPerHalo * (problem.kernel - 1) * problem.dilation.y;
  const double loads =
      pass.source.pixels() * narrow_load(pass, pass.source) * halo * parts(outputs, 64);
  const double chain =
      parts(chunks, 8) * kChainPerSlab * (pass.is_chunked(pass.source) ? 1 : kGatherChain) +
      steps * (kChainPerStep + std::min(parts(outputs, 8), 8.0) * kChainPerOctet);
  return kStart + pass.time(pass.target.pixels() * per_pixel + loads, chain);
}

double narrow_correlate(const Pass& pass) {
  constexpr double kStart = 7.5, kPerRows = 0.016, kPerOctet = 0.12, kStrictSlowdown = 3.5;
  constexpr double kPerSum = 0.00042, kReloading = 0.085;
  const double outputs = pass.target.channels, slabs = parts(pass.chunks(pass.source), 8);
  const double rows = parts(pass.taps * pass.chunks(pass.source) * kVectorBytes, 32);
  const double products = rows * (parts(outputs, 32) * kPerRows + parts(outputs, 8) * kPerOctet) *
                          pass.if_strict(kStrictSlowdown);
  const double reloads = (slabs + kReloading * rows) * narrow_load(pass, pass.target);
  const double work = pass.target.pixels() * (products + reloads) +
                      pass.source.pixels() * narrow_load(pass, pass.source) * parts(outputs, 64);
  return kStart + pass.time(work, 0) + kPerSum * rows * outputs * pass.problem.groups;
}

// Portable

// Tiles have 16, 32, 64 or 128 columns.
double tiled_columns(double columns) {
  return columns <= 32 ? filled(columns, 16) : filled(columns, 64);
}

double portable_convolve(const Pass& pass) {
  constexpr double kStart = 1.3, kPerStep = 1.7, kPerColumn = 0.052, kStrictSlowdown = 3.1;
  constexpr double kPerTile = 0.6, kPerStored = 0.093, kPhasedPlanarStores = 2.3;
  constexpr double kChainPerRoot = 1.2, kStrictChain = 1.4;
  const double steps = parts(pass.taps * pass.chunks(pass.source), 8);
  const double columns = tiled_columns(pass.target.channels), tiles = parts(columns, 128);
  const double stores = pass.problem.planar && pass.has_phases ? kPhasedPlanarStores : 1;
  const double per_pixel =
      steps * (tiles * kPerStep + columns * kPerColumn * pass.if_strict(kStrictSlowdown)) +
      tiles * kPerTile + columns * kPerStored * stores;
  return kStart + pass.time(filled(pass.target.pixels(), 128) * per_pixel,
                            kChainPerRoot * std::sqrt(steps) * pass.if_strict(kStrictChain));
}

double portable_correlate(const Pass& pass) {
  constexpr double kStart = 4.6, kPerTile = 3.6, kPerColumn = 0.093, kStrictSlowdown = 2.6;
  constexpr double kPerSum = 3.6e-6, kPlanarSums = 1.5;
  const double tiles =
      parts(pass.taps * pass.chunks(pass.source) * kVectorBytes / pass.element(), 128);
  const double columns = tiled_columns(pass.target.channels);
  const double per_pixel = tiles * (parts(columns, 128) * kPerTile +
                                    columns * kPerColumn * pass.if_strict(kStrictSlowdown));
  return kStart + pass.time(pass.target.pixels() * per_pixel * pass.element() / 2, 0) +
         kPerSum * pass.weight_bytes() * (pass.problem.planar && pass.taps > 1 ? kPlanarSums : 1);
}

}  // namespace

bool is_worth_estimating(const Problem& problem, const GpuInfo& gpu) {
  constexpr int kFewestMultiprocessors = 64, kFewestElements = 1 << 13;
  const int64_t pixels = problem.input.n * problem.conv_height * problem.conv_width;
  const int64_t weights = problem.input.c / problem.groups * problem.out_channels * problem.kernel *
                          problem.kernel_width;
  return gpu.capability == kHopper && gpu.multiprocessors >= kFewestMultiprocessors &&
         pixels * (problem.input.c + problem.out_channels) + weights >= kFewestElements;
}

Estimate estimate(Family family, const Problem& problem, const GpuInfo& gpu) {
  const auto side = [&](int64_t rows, int64_t columns, int64_t channels) {
    return Side{static_cast<double>(problem.input.n), static_cast<double>(rows),
                static_cast<double>(columns), static_cast<double>(channels) / problem.groups};
  };
  // Behind an upsample the narrow kernels read a large image, and the others fold the taps.
  const bool folds = problem.fusion.upsample && family != Family::kNarrow;
  const int scale = problem.fusion.upsample && !folds ? 2 : 1;
  const Side input = side(problem.input.h * scale, problem.input.w * scale, problem.input.c);
  const Side output = side(problem.conv_height, problem.conv_width, problem.out_channels);
  const double taps = folds ? (problem.kernel + 1) * (problem.kernel_width + 1) / 4.0
                            : problem.kernel * problem.kernel_width;
  const bool is_strided = std::max(problem.stride.y, problem.stride.x) > 1;
  const double taps_back = taps * output.pixels() / input.pixels();
  const double multiprocessors = gpu.multiprocessors;
  const Pass there{problem, multiprocessors, input, output, taps, folds};
  const Pass back{problem, multiprocessors, output, input, taps_back, is_strided};

  const bool packs = !there.is_chunked(input) && (taps > 1 || there.is_ragged(input));
  const double packing =
      packs || folds || (family == Family::kWide && problem.strict) ? packing_time(there) : 0;
  if (family == Family::kNarrow) {
    return {packing + narrow_convolve(there), narrow_convolve(back) + narrow_correlate(there)};
  }
  if (family == Family::kWide) {
    const double staging = wide_source_time(there, input);
    return {
        staging + packing + wide_convolve(there),
        staging + wide_source_time(there, output) + wide_convolve(back) + wide_correlate(there)};
  }
  const auto staging = [&](const Side& image) {
    return reads_planes(problem) ? 0 : chunking_time(there, image);
  };
  return {staging(input) + packing + portable_convolve(there),
          staging(input) + staging(output) + portable_convolve(back) + portable_correlate(there)};
}

}  // namespace tno::conv2d
