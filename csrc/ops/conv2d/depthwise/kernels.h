// The two kernels behind the three passes of depthwise layers. A thread takes a strip of outputs
// along a row, and one window of that row in its registers serves a whole run of taps.
#pragma once

#include "ops/conv2d/portable/kernels.h"

namespace tno::conv2d::depthwise {

constexpr int kQuad = 4;

// How many channels a thread takes.
enum class Take : uint8_t {
  kFour,  // Images are channels-last, and filled up to whole chunks. Weights are packed.
  kOne,   // Any strides will do. Neighbouring threads take neighbouring rows or channels.
};

struct Gather {
  portable::Sweeps sweeps;
  Take take;
  View4 source, target, bias;  // With kOne, the target may have several channels for each source.
  View4 weight;  // Of the target's dtype or float32. Packed, it is float32 with n innermost.
};

// The forward pass and the input gradient.
void gather(const Gather& job, const Context& context);

// The input is read only for the weight's gradient.
portable::Partials correlate(const Problem& problem, Take take, const Backward& tensors,
                             Ready ready, const Context& context);

}  // namespace tno::conv2d::depthwise
