// Which tuned kernels take a convolution. Plain host code: it needs no GPU.
#include <algorithm>

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {
namespace {

constexpr int kAmpere = 80;
constexpr int kHopper = 90;
// Pixels and tiles are counted in 32 bits; elements in 64.
constexpr int64_t kMaxPixels = int64_t{1} << 30;
constexpr int64_t kMaxChannels = int64_t{1} << 14;

Choice none(const char* reason) { return {Family::kNone, reason}; }

Choice choose_thin(const Problem& problem, const GpuInfo& gpu) {
  if (gpu.capability < kAmpere) return none("thin layers need an Ampere or later GPU");
  if (problem.kernel != 3 && problem.kernel != 5) return none("thin layers must be 3x3 or 5x5");
  if (problem.input.c <= kMaxThinChannels) {
    if (problem.fusion.upsample) return none("an upsample does not fuse with few input channels");
    return {Family::kThinInput, "thin_input"};
  }
  if (problem.fusion.pool) return none("a pool does not fuse with few output channels");
  return {Family::kThinOutput, "thin_output"};
}

Choice choose_wide(const Problem& problem, const GpuInfo& gpu) {
  if (gpu.capability != kHopper) return none("wide layers need a Hopper GPU and an sm_90a build");
  if (problem.kernel != 3) return none("wide layers must be 3x3");
  if (problem.fusion.upsample && problem.fusion.pool) {
    return none("an upsample and a pool do not fuse into one kernel");
  }
  return {Family::kWide, "wide"};
}

}  // namespace

Choice choose(const Problem& problem, const GpuInfo& gpu) {
  const Dims4& input = problem.input;
  if (problem.dtype == DType::kFloat64) return none("float64 has no tensor-core kernel");
  const int64_t scale = problem.fusion.upsample ? 2 : 1;
  const int64_t pad_bottom =
      problem.conv_height + problem.kernel - 1 - input.h * scale - problem.pad_top;
  const int64_t pad_right =
      problem.conv_width + problem.kernel - 1 - input.w * scale - problem.pad_left;
  if (std::max<int64_t>({problem.pad_top, problem.pad_left, pad_bottom, pad_right}) >=
      problem.kernel) {
    return none("the padding must be smaller than the kernel");
  }
  const auto [fewer, more] = std::minmax(input.c, problem.out_channels);
  const int64_t pixels =
      input.n * std::max(input.h, problem.conv_height) * std::max(input.w, problem.conv_width);
  if (pixels > kMaxPixels || more > kMaxChannels) {
    return none("a batch may have 2^30 pixels and a layer 16384 channels");
  }
  if (more % kWideMultiple == 0 && fewer <= kMaxThinChannels) return choose_thin(problem, gpu);
  if (more % kWideMultiple == 0 && fewer % kWideMultiple == 0) return choose_wide(problem, gpu);
  return none("one channel count must be a multiple of 8, and the other too or at most 4");
}

}  // namespace tno::conv2d
