// The launchers that make up a portable convolution. As in wide/kernels.h, each kernel awaits the
// one before it and only then releases the next.
#pragma once

#include "core/context.h"
#include "ops/conv2d/portable/sweep.h"

namespace tno::conv2d::portable {

// Dense and channels-last, with each group's channels filled up with zeros to whole chunks of 16
// bytes. The kernels count in chunks, so 32 bits reach 32 GB.
struct Chunks {
  const void* data;
  int per_group, per_pixel;
};

inline int chunks_for(int64_t channels, DType dtype) {
  return static_cast<int>(ceil_div(channels * size_of(dtype), kVectorBytes));
}

// Copies only what does not have that form already. A weight is an image with one group.
Chunks as_chunks(const View4& image, int groups, DType dtype, const Context& context);
// A weight with its input and output channels exchanged within each group. Always copies.
Chunks transposed_chunks(const View4& weight, int groups, DType dtype, const Context& context);

struct Convolution {
  Sweeps sweeps;
  Chunks source, weights;
  View4 target, bias;  // The target may have any strides.
  Activation activation;
  int groups;
  bool strict;
};

void convolve(const Convolution& job, const Context& context);

// Terms that add up to `total`. Each is (n, h, w, c) in float32, with c filled up to `channels`.
struct Terms {
  float* data;
  int count, channels;
  View4 total;

  int64_t size() const { return total.size.n * total.size.h * total.size.w * channels; }
};

struct Partials {
  Terms weight, bias;
};

// Takes room for `count` terms, unless the total is absent.
Terms take_terms(const View4& total, int count, int channels, const Context& context);
void sum_terms(const Partials& partials, Ready ready, const Context& context);

// Either gradient may be absent; the input is needed only for the weight's.
Partials correlate(const Problem& problem, const Chunks& input, const Chunks& gradient,
                   const View4& grad_weight, const View4& grad_bias, Ready ready,
                   const Context& context);

}  // namespace tno::conv2d::portable
