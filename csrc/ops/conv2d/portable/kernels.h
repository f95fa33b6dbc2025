// The launchers that make up a portable convolution. As in wide/kernels.h, each kernel awaits the
// one before it and only then releases the next.
#pragma once

#include <numeric>
#include <utility>

#include "core/context.h"
#include "ops/conv2d/portable/sweep.h"
#include "ops/conv2d/stager.h"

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
// A dense channels-last copy, filled up with zeros to `channels`, which make whole chunks.
View4 with_channels_filled(const View4& image, int64_t channels, DType dtype,
                           const Context& context);
// A weight with its input and output channels exchanged within each group. Always copies.
Chunks transposed_chunks(const View4& weight, int groups, DType dtype, const Context& context);

// Whether pixels lie closer together than channels do.
inline bool is_planar(const View4& image) {
  return image.size.c == 1 ||
         image.stride.c > (image.size.w == 1 ? image.stride.h : image.stride.w);
}

// How many neighbouring pixels of a plane can move in one access.
inline int pixels_at_once(const View4& image) {
  const Dims4 &size = image.size, &stride = image.stride;
  if ((size.w > 1 && stride.w != 1) || (size.h > 1 && stride.h != size.w)) return 1;
  const int bytes = size_of(image.dtype);
  const int64_t steps = size.h * size.w | (size.n > 1 ? stride.n : 0) | (size.c > 1 ? stride.c : 0);
  const int64_t offsets = steps * bytes | reinterpret_cast<intptr_t>(image.data);
  return static_cast<int>(std::gcd(offsets, kVectorBytes)) / bytes;
}

inline View4 transposed(View4 weight) {
  std::swap(weight.size.n, weight.size.c);
  std::swap(weight.stride.n, weight.stride.c);
  return weight;
}

// The layer whose input gradient is this one's upsample and convolution; that layer's weights; and
// the way back from their gradient.
Problem strided_twin(const Problem& problem);
Chunks folded_chunks(const View4& weight, DType dtype, const Context& context);
void unfold(const View4& folded_gradient, const View4& grad_weight, const Context& context);

// An image that a 1x1 kernel can read without a copy, `piece` pixels at a time. 0 if it cannot.
struct Planes {
  View4 image;
  int channels;  // Of one group.
  int piece;
};

struct Convolution {
  Sweeps sweeps;
  Planes planes;
  Chunks source, weights;  // The source is needed only without planes.
  View4 target, bias;      // The target may have any strides.
  Activation activation;
  bool pool;  // Only with one phase.
  uint8_t* positions;
  int groups;
  bool strict;
};

void convolve(const Convolution& job, const Context& context);

// Runs the job as a batched matrix product, if it is one and that is faster.
bool try_matmul(const Convolution& job, const Context& context);

// Terms that add up to `total`. Each is (n, h, w, c) in float32, with c filled up to `channels`.
struct Terms {
  float* data;
  int count, channels;
  View4 total;

  TNO_HOST_DEVICE int64_t size() const {
    return total.size.n * total.size.h * total.size.w * channels;
  }
};

struct Partials {
  Terms weight, bias;
};

inline View4 by_group(View4 bias, int groups) {
  bias.size = {groups, bias.size.c / groups, 1, 1};
  bias.stride.n = bias.size.c * bias.stride.c;
  return bias;
}

// Takes room for `count` terms, unless the total is absent.
Terms take_terms(const View4& total, int count, int channels, const Context& context);
void sum_terms(const Partials& partials, Ready ready, const Context& context);

// Either gradient may be absent; the input is needed only for the weight's.
Partials correlate(const Problem& problem, const Chunks& input, const Chunks& gradient,
                   const View4& grad_weight, const View4& grad_bias, Ready ready,
                   const Context& context);

// For a 1x1 kernel whose weight's gradient is wanted.
Partials correlate_planes(const Problem& problem, const Planes& input, const Planes& gradient,
                          const Backward& tensors, Ready ready, const Context& context);

// Pack the weights, correlate, convolve, sum: the second and the last need nothing from the kernel
// before, so the small ones hide behind the large ones. convolve(weights, target) returns where it
// wrote the input's gradient.
template <class Pack, class Correlate, class Convolve>
void overlap_gradients(const Backward& tensors, DType dtype, const Context& context,
                       const Pack& pack, const Correlate& correlate, const Convolve& convolve) {
  const bool for_input = tensors.grad_input.present();
  const bool for_parameters = tensors.grad_weight.present() || tensors.grad_bias.present();
  const Ready ready = for_input ? Ready::kAlready : Ready::kAfterPrevious;
  const Stager stager(dtype, context);
  const Chunks weights = for_input ? pack() : Chunks{};
  const Partials partials = for_parameters ? correlate(ready) : Partials{};
  View4 written = tensors.grad_input;
  if (for_input) {
    written = convolve(weights, written.dtype == dtype ? written : stager.scratch(written.size));
  }
  if (for_parameters) sum_terms(partials, ready, context);
  stager.deliver(written, tensors.grad_input);
}

}  // namespace tno::conv2d::portable
