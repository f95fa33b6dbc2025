// The three kernels behind the six passes of thin layers.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/view.h"
#include "ops/conv2d/tuned.h"

namespace tno::conv2d::thin {

constexpr int kMostDepth = kMaxThinChannels * 5 * 5;

// A cross-correlation between a wide and a thin tensor: pixel p of the target meets, through tap d,
// pixel p + d - pad of the source. The target is the thin tensor in contract, else the wide one.
//
// The wide tensor is dense, channels-last and of `dtype`, and its pixels are aligned vectors. Any
// channels beyond the filter's are zero where it is read. With no upsample or pool, expand also
// takes NCHW in aligned pairs of pixels, and with nothing fused correlate takes it in aligned
// vectors. Pool positions are 8-byte aligned. The others may have any strides and dtype.
struct Pass {
  DType dtype;
  bool strict;
  View4 wide, thin;
  View4 filter;  // Indexed (wide channel, thin channel, tap row, tap column).
  View4 bias;
  int kernel;
  int pad_top, pad_left;
  Fusion fusion;  // With an upsample or a pool, `wide` has half the height and width.
  Ready ready = Ready::kAfterPrevious;

  bool is_planar() const { return wide.present() && wide.stride.c != 1; }

  // How many thin values meet one wide pixel.
  TNO_HOST_DEVICE int depth() const { return static_cast<int>(thin.size.c) * kernel * kernel; }
};

// Writes `wide`, and with a pool its winners' positions unless they are null.
void expand(const Pass& pass, uint8_t* positions, const Context& context);

// What carries a wide gradient back through a fused activation and pool.
struct SavedOutput {
  const void* values;
  const uint8_t* positions;
};

// Writes `thin`. Only with a pool is `wide` a gradient that needs `saved`.
void contract(const Pass& pass, const SavedOutput& saved, const Context& context);

enum class BiasSide : uint8_t { kWide, kThin };

// Writes the gradients of `filter` and `bias` into them, where present. Without a filter, only the
// tensor on the bias's side is read.
void correlate(const Pass& pass, const SavedOutput& saved, BiasSide side, const Context& context);

}  // namespace tno::conv2d::thin
