// Which tuned kernels take a convolution. Plain host code: it needs no GPU.
#include "ops/conv2d/choose.h"

#include <algorithm>
#include <atomic>

#include "ops/conv2d/estimate.h"
#include "ops/conv2d/narrow/narrow.h"
#include "ops/conv2d/pointwise/pointwise.h"
#include "ops/conv2d/portable/portable.h"
#include "ops/conv2d/wide/tiling.h"

namespace tno::conv2d {
namespace {

// Pixels, tiles and the portable kernels' pieces of a tensor are counted in 32 bits.
constexpr int64_t kMaxPixels = int64_t{1} << 30;
constexpr int64_t kMaxPieces = INT32_MAX;
constexpr int64_t kMaxChannels = int64_t{1} << 14;
constexpr int kMaxReach = 1 << 16;

constexpr Choice kDepthwise{Family::kDepthwise, "depthwise"};
constexpr Choice kPointwise{Family::kPointwise, "pointwise"};
constexpr Choice kNarrow{Family::kNarrow, "narrow"};

std::atomic<bool> uses_estimates = true;

Choice none(const char* reason) { return {Family::kNone, reason}; }

Choice with_forward(const Choice& backward, const Choice& forward) {
  return {forward.family, forward.text, backward.backward_family, backward.backward_text};
}

int64_t pixels_of(const Problem& problem) {
  const Dims4& input = problem.input;
  return input.n * std::max(input.h, problem.conv_height) * std::max(input.w, problem.conv_width);
}

// A piece holds at least four channels, or all that is left of a group's.
int64_t pieces(int64_t channels) { return round_up(channels, kWideMultiple) / 4; }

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

bool has_ragged_channels(const Problem& problem) {
  return std::max(problem.input.c, problem.out_channels) % kWideMultiple != 0;
}

bool fits_thin(const Problem& problem) {
  const auto [fewer, more] = std::minmax(problem.input.c, problem.out_channels);
  const bool fuses = fewer == problem.input.c ? !problem.fusion.upsample : !problem.fusion.pool;
  // Channels that fill no whole vectors go through a padded copy, but a pool's positions cannot.
  const bool can_pad = more > kWideMultiple && !problem.fusion.pool &&
                       pixels_of(problem) * pieces(more) <= kMaxPieces;
  return is_plain(problem) && fuses && fewer <= kMaxThinChannels &&
         (!has_ragged_channels(problem) || can_pad) && (problem.kernel == 3 || problem.kernel == 5);
}

Choice choose_thin(const Problem& problem) {
  if (problem.input.c <= kMaxThinChannels) return {Family::kThinInput, "thin_input"};
  return {Family::kThinOutput, "thin_output"};
}

// Gives the thin kernels those passes of a layer with ragged channels that repay the padded copy
// on an H100, or need none.
Choice with_thin_passes(const Choice& general, const Problem& problem) {
  if (general.family == Family::kNone || !fits_thin(problem)) return general;
  const Choice thin = choose_thin(problem);
  if (!has_ragged_channels(problem)) return thin;
  if (thin.family == Family::kThinInput) {
    const bool writes_in_place =
        problem.planar ? problem.conv_width % 2 == 0
                       : problem.out_channels * size_of(problem.dtype) % kVectorBytes == 0;
    return with_forward(thin, writes_in_place ? thin : general);
  }
  constexpr int64_t kManyChannels = 32;
  const bool upsample = problem.fusion.upsample;
  const Choice forward = problem.input.c > kManyChannels / (upsample ? 2 : 1) ? thin : general;
  const Choice backward = problem.planar || upsample || !problem.strict ? thin : general;
  return with_forward(backward, forward);
}

// Whether the wide kernels can run the convolution itself.
bool fits_wide(const Problem& problem) {
  const int64_t inputs = problem.input.c / problem.groups;
  const int64_t outputs = problem.out_channels / problem.groups;
  const int stride = std::max(problem.stride.y, problem.stride.x);
  const int dilation = std::max(problem.dilation.y, problem.dilation.x);
  const bool is_aligned = inputs % kWideMultiple == 0 && outputs % kWideMultiple == 0;
  if (problem.groups > 1 && !is_aligned) return false;
  if (problem.strict && (stride > 1 || dilation > wide::kMaxStep)) return false;
  if (!is_aligned && pixels_of(problem) * pieces(std::max(inputs, outputs) + 8) > kMaxPieces)
    return false;
  const int64_t taps = int64_t{problem.kernel} * problem.kernel_width;
  return std::min(inputs, outputs) > kMaxThinChannels &&
         std::max(problem.kernel, problem.kernel_width) <= wide::kMaxTaps &&
         stride <= wide::kMaxStep && problem.input.h >= problem.stride.y &&
         problem.input.w >= problem.stride.x &&
         std::max({dilation, problem.pad_top, problem.pad_left}) <= kMaxReach &&
         taps * round_up(inputs, 64) * round_up(outputs, 64) * problem.groups <= kMaxPieces;
}

// The limits are measured on an H100, where full wide tiles run about twice as fast as the others.
bool suits_wide(const Problem& problem) {
  const int64_t inputs = problem.input.c / problem.groups;
  const int64_t outputs = problem.out_channels / problem.groups;
  const int64_t taps = int64_t{problem.kernel} * problem.kernel_width;
  const int64_t pixels = problem.input.n * problem.conv_height * problem.conv_width;

  // So small a layer waits for launches rather than for its tiles.
  constexpr int64_t kFewProducts = int64_t{1} << 21;
  const bool is_aligned = inputs % kWideMultiple == 0 && outputs % kWideMultiple == 0;
  if (is_plain(problem) && problem.kernel == 3 && is_aligned &&
      pixels * inputs * outputs <= kFewProducts)
    return true;

  constexpr int64_t kFewestChannelPairs = 512, kFewestFor1x1 = 256;
  if (inputs * outputs <
      (taps == 1 ? kFewestFor1x1 : kFewestChannelPairs) * (problem.strict ? 2 : 1))
    return false;
  // Splitting takes a pass through memory, and transposing NCHW another, which one tap hardly
  // repays.
  if (taps == 1) return !problem.strict && !reads_planes(problem);

  const int64_t tiled_pixels = problem.input.n * round_up(problem.conv_height, 2) *
                               round_up(problem.conv_width, wide::kStripWidth);
  return tiled_pixels <= 2 * pixels;
}

// The portable kernel folds any other upsample, which saves more than wgmma would.
bool wide_folds(const Problem& problem) {
  return is_plain(problem) && (problem.kernel == 3 || problem.kernel == 5) && !problem.strict;
}

Choice choose_wide(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  if (fusion.upsample && fusion.pool) {
    return none("an upsample and a pool do not fuse into one kernel");
  }
  if (fusion.pool && (!is_plain(problem) || problem.out_channels % kWideMultiple != 0)) {
    return none("a pool fuses only with a square kernel and a multiple of 8 output channels");
  }
  return {Family::kWide, "wide"};
}

bool has_one_input_each(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  return problem.input.c == problem.groups && fusion.activation.kind == ActivationKind::kIdentity &&
         !fusion.upsample && !fusion.pool;
}

bool is_depthwise(const Problem& problem) {
  return has_one_input_each(problem) && problem.out_channels == problem.groups;
}

// With many outputs in a group, or many taps, the depthwise kernel only saves a launch.
bool suits_depthwise_forward(const Problem& problem) {
  constexpr int64_t kFewOutputs = 8, kFewTaps = 9, kFewProducts = int64_t{1} << 25;
  constexpr int64_t kMostElements = int64_t{1} << 27;  // Its offsets have 32 bits.
  if (!has_one_input_each(problem) || problem.groups == 1) return false;
  const int64_t taps = int64_t{problem.kernel} * problem.kernel_width;
  const bool is_light = problem.out_channels <= kFewOutputs * problem.groups && taps <= kFewTaps;
  const int64_t elements =
      problem.input.n * problem.conv_height * problem.conv_width * problem.out_channels;
  const bool is_within_reach = pixels_of(problem) * problem.out_channels <= kMostElements;
  return is_within_reach && (is_light || elements * taps <= kFewProducts);
}

Choice choose_portable(const Problem& problem) {
  const Fusion& fusion = problem.fusion;
  const int extra_tap = fusion.upsample ? 1 : 0;
  if (std::max(problem.kernel, problem.kernel_width) > kMaxKernel - extra_tap) {
    return none("a kernel may be 64 long");
  }
  if (std::max(problem.stride.y, problem.stride.x) > kMaxStride) return none("a stride may be 32");
  if (std::max({problem.dilation.y, problem.dilation.x, problem.pad_top, problem.pad_left}) >
      kMaxReach) {
    return none("the dilation and the padding may be 65536");
  }
  const int64_t inputs = problem.input.c / problem.groups;
  const int64_t outputs = problem.out_channels / problem.groups;
  const bool depthwise = is_depthwise(problem);
  const int64_t more = std::max(inputs, outputs);
  const int64_t per_pixel = depthwise ? pieces(problem.groups) : problem.groups * pieces(more);
  const int64_t taps = int64_t{problem.kernel} * problem.kernel_width;
  if (std::max(pixels_of(problem), taps * more) * per_pixel > kMaxPieces) {
    return none("a tensor may have 2^33 elements, with each group's channels rounded up to 8");
  }
  if (depthwise) return kDepthwise;
  if (fusion.upsample && fusion.pool)
    return none("an upsample and a pool do not fuse into one kernel");
  if (fusion.upsample && 4 * taps * more * per_pixel > kMaxPieces / 4) {
    return none("an upsample does not fuse with so large a weight");
  }
  return {Family::kPortable, "portable"};
}

bool may_be_wide(const Problem& problem, const GpuInfo& gpu) {
  return gpu.capability == kHopper && fits_wide(problem) &&
         (!problem.fusion.upsample || wide_folds(problem));
}

bool may_be_narrow(const Problem& problem) {
  return fits_narrow(problem) && std::max(problem.pad_top, problem.pad_left) <= kMaxReach;
}

Choice choose_general(const Problem& problem, const GpuInfo& gpu) {
  if (may_be_wide(problem, gpu) && suits_wide(problem)) return choose_wide(problem);
  return may_be_narrow(problem) && suits_narrow(problem) ? kNarrow : choose_portable(problem);
}

// Another general family takes a pass only if it promises a clear gain.
Choice fastest(const Choice& usual, const Problem& problem, const GpuInfo& gpu) {
  constexpr double kShare = 0.97, kMicroseconds = 0.3;
  const Estimate own = estimate(usual.backward_family, problem, gpu);
  const bool has_general_forward = usual.family == usual.backward_family;
  Estimate least{has_general_forward ? own.forward * kShare - kMicroseconds : 0,
                 own.backward * kShare - kMicroseconds};
  Choice choice = usual;
  for (const Choice& other :
       {may_be_wide(problem, gpu) ? choose_wide(problem) : none(""),
        may_be_narrow(problem) ? kNarrow : none(""), choose_portable(problem)}) {
    if (other.family == Family::kNone || other.family == usual.backward_family) continue;
    const Estimate time = estimate(other.family, problem, gpu);
    if (time.forward < least.forward) choice = with_forward(choice, other);
    if (time.backward < least.backward) choice = with_forward(other, choice);
    least = {std::min(least.forward, time.forward), std::min(least.backward, time.backward)};
  }
  return choice;
}

Choice choose_usual(const Problem& problem, const GpuInfo& gpu) {
  if (problem.dtype == DType::kFloat64) return none("float64 has no tensor-core kernel");
  if (gpu.capability < kAmpere && !is_depthwise(problem)) {
    return none("tensor-core convolutions need an Ampere or later GPU");
  }
  const auto [fewer, more] = std::minmax(problem.input.c, problem.out_channels);
  if (pixels_of(problem) > kMaxPixels || more > kMaxChannels) {
    return none("a batch may have 2^30 pixels and a layer 16384 channels");
  }
  if (fits_thin(problem) && !has_ragged_channels(problem)) return choose_thin(problem);
  if (is_depthwise(problem)) return choose_portable(problem);
  const Choice general = choose_general(problem, gpu);
  if (general.family == Family::kNone) return general;
  if (suits_pointwise(problem)) return with_forward(general, kPointwise);
  if (suits_depthwise_forward(problem)) return with_forward(general, kDepthwise);
  return general;
}

}  // namespace

Choice choose_by_kind(const Problem& problem, const GpuInfo& gpu) {
  return with_thin_passes(choose_usual(problem, gpu), problem);
}

void use_estimates(bool enabled) { uses_estimates = enabled; }

Choice choose(const Problem& problem, const GpuInfo& gpu) {
  const Choice usual = choose_usual(problem, gpu);
  const Family family = usual.backward_family;
  const bool is_general =
      family == Family::kWide || family == Family::kNarrow || family == Family::kPortable;
  const bool estimates = is_general && uses_estimates && is_worth_estimating(problem, gpu);
  return with_thin_passes(estimates ? fastest(usual, problem, gpu) : usual, problem);
}

}  // namespace tno::conv2d
