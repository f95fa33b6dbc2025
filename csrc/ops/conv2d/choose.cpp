// Which tuned kernels take a convolution. Plain host code: it needs no GPU.
#include <algorithm>

#include "ops/conv2d/tuned.h"

namespace tno::conv2d {
namespace {

constexpr int kAmpere = 80;
constexpr int kHopper = 90;
// Pixels, tiles and the portable kernels' pieces of a tensor are counted in 32 bits.
constexpr int64_t kMaxPixels = int64_t{1} << 30;
constexpr int64_t kMaxPieces = INT32_MAX;
constexpr int64_t kMaxChannels = int64_t{1} << 14;
constexpr int kMaxReach = 1 << 16;

Choice none(const char* reason) { return {Family::kNone, reason}; }

int64_t pixels_of(const Problem& problem) {
  const Dims4& input = problem.input;
  return input.n * std::max(input.h, problem.conv_height) * std::max(input.w, problem.conv_width);
}

// What the wide and thin kernels have in common.
bool is_plain(const Problem& problem) {
  const int64_t scale = problem.fusion.upsample ? 2 : 1;
  const int64_t pad_bottom =
      problem.conv_height + problem.kernel - 1 - problem.input.h * scale - problem.pad_top;
  const int64_t pad_right =
      problem.conv_width + problem.kernel - 1 - problem.input.w * scale - problem.pad_left;
  return problem.kernel_width == problem.kernel &&
         std::max({problem.stride.y, problem.stride.x, problem.dilation.y, problem.dilation.x,
                   problem.groups}) == 1 &&
         std::max<int64_t>({problem.pad_top, problem.pad_left, pad_bottom, pad_right}) <
             problem.kernel;
}

Choice choose_thin(const Problem& problem) {
  if (problem.input.c <= kMaxThinChannels) {
    if (problem.fusion.upsample) return none("an upsample does not fuse with few input channels");
    return {Family::kThinInput, "thin_input"};
  }
  if (problem.fusion.pool) return none("a pool does not fuse with few output channels");
  return {Family::kThinOutput, "thin_output"};
}

Choice choose_wide(const Problem& problem) {
  if (problem.fusion.upsample && problem.fusion.pool) {
    return none("an upsample and a pool do not fuse into one kernel");
  }
  if (problem.fusion.upsample && problem.strict)
    return none("an upsample does not fuse in strict float32");
  return {Family::kWide, "wide"};
}

Choice choose_portable(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  if (fusion.upsample || fusion.pool) return none("the portable kernels fuse no upsample or pool");
  if (std::max(problem.kernel, problem.kernel_width) > kMaxKernel) {
    return none("a kernel may be 64 long");
  }
  if (std::max(problem.stride.y, problem.stride.x) > kMaxStride) return none("a stride may be 32");
  if (std::max({problem.dilation.y, problem.dilation.x, problem.pad_top, problem.pad_left}) >
      kMaxReach) {
    return none("the dilation and the padding may be 65536");
  }
  const int64_t inputs = problem.input.c / problem.groups;
  const int64_t outputs = problem.out_channels / problem.groups;
  const bool depthwise = problem.groups > 1 && inputs == 1 && outputs == 1 &&
                         fusion.activation.kind == ActivationKind::kIdentity;
  // A piece holds at least four channels, or all that is left of a group's.
  const auto pieces = [](int64_t channels) { return round_up(channels, kWideMultiple) / 4; };
  const int64_t more = std::max(inputs, outputs);
  const int64_t per_pixel = depthwise ? pieces(problem.groups) : problem.groups * pieces(more);
  const int64_t taps = int64_t{problem.kernel} * problem.kernel_width;
  if (std::max(pixels_of(problem), taps * more) * per_pixel > kMaxPieces) {
    return none("a tensor may have 2^33 elements, with each group's channels rounded up to 8");
  }
  if (depthwise) return {Family::kDepthwise, "depthwise"};
  return {Family::kPortable, "portable"};
}

}  // namespace

Choice choose(const Problem& problem, const GpuInfo& gpu) {
  if (problem.dtype == DType::kFloat64) return none("float64 has no tensor-core kernel");
  if (gpu.capability < kAmpere) return none("tuned convolutions need an Ampere or later GPU");
  const auto [fewer, more] = std::minmax(problem.input.c, problem.out_channels);
  if (pixels_of(problem) > kMaxPixels || more > kMaxChannels) {
    return none("a batch may have 2^30 pixels and a layer 16384 channels");
  }
  if (is_plain(problem) && more % kWideMultiple == 0) {
    if (fewer <= kMaxThinChannels && !problem.strict &&
        (problem.kernel == 3 || problem.kernel == 5)) {
      return choose_thin(problem);
    }
    if (fewer % kWideMultiple == 0 && problem.kernel == 3 && gpu.capability == kHopper) {
      return choose_wide(problem);
    }
  }
  return choose_portable(problem);
}

}  // namespace tno::conv2d
