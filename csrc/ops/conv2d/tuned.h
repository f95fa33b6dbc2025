// The tuned convolutions. conv2d and conv_block both come here; a plain convolution is a block with
// nothing fused.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/context.h"
#include "core/view.h"

namespace tno::conv2d {

constexpr int kMaxThinChannels = 4;
constexpr int kWideMultiple = 8;
constexpr int kMaxKernel = 64;
constexpr int kMaxStride = 32;

// In order: 2x nearest upsample, the convolution, the activation, 2x2 max pool. Behind an upsample
// the padding keeps the image's size.
struct Fusion {
  bool upsample = false;
  Activation activation;  // Its slope is not negative, so that it commutes with the pool.
  bool pool = false;
};

struct Steps {
  int y = 1, x = 1;
};

struct Problem {
  DType dtype;  // What operands are rounded to and the output is stored in.
  Dims4 input;
  int64_t out_channels;
  int kernel;  // Its height.
  int pad_top, pad_left;
  int64_t conv_height, conv_width;  // The convolution's own output: before any pool.
  Fusion fusion;
  int kernel_width = kernel;
  Steps stride, dilation;
  int groups = 1;
  bool strict = false;  // With kFloat32: full precision, where otherwise operands round to TF32.
  bool planar = false;  // Whether the input is NCHW: a hint for the choice of kernels.

  Dims4 output() const {
    const int window = fusion.pool ? 2 : 1;
    return {input.n, out_channels, conv_height / window, conv_width / window};
  }
};

// Views may have any strides and alignment. `output` and `grad_output` have the problem's dtype;
// the others may have any but float64, so that autocast needs no casts of its own.
struct Forward {
  View4 input, weight, bias, output;
  // With a pool: each output's winner, 2 * row + column, dense channels-last. Null if not wanted.
  uint8_t* positions;
};

struct Backward {
  View4 grad_output, input, weight;
  View4 output;  // Needed only behind an activation.
  const uint8_t* positions;
  View4 grad_input, grad_weight, grad_bias;  // Overwritten; absent where not wanted.
};

enum class Family : uint8_t {
  kNone,
  kWide,
  kThinInput,
  kThinOutput,
  kNarrow,
  kPortable,
  kDepthwise,
  kPointwise
};

struct Choice {
  Family family;
  const char* text;  // The family's name, or with kNone the reason why none fits.
  // The backward pass needs nothing from the forward's kernels, so other ones may suit it better.
  Family backward_family = family;
  const char* backward_text = text;
};

// Depends on the problem alone. Empty tensors are the caller's to handle.
Choice choose(const Problem& problem, const GpuInfo& gpu);

void tuned_forward(const Problem& problem, const Forward& tensors, const Context& context);
void tuned_backward(const Problem& problem, const Backward& tensors, const Context& context);

}  // namespace tno::conv2d
