// A convolution and its gradients, one element at a time. Sums are long, so they are in float64.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/index.h"
#include "core/view.h"

namespace tno::conv2d {

// How the kernel slides along the rows, or along the columns.
struct Axis {
  int64_t stride = 1, dilation = 1, pad_before = 0, pad_after = 0;

  // The input position that an output reads through a tap. It may lie in the padding.
  TNO_HOST_DEVICE int64_t source(int64_t output, int64_t tap) const {
    return output * stride + tap * dilation - pad_before;
  }

  // The output that reads an input position through a tap, or -1 if none does.
  TNO_HOST_DEVICE int64_t reader(int64_t input, int64_t tap, int64_t outputs) const {
    const int64_t distance = input + pad_before - tap * dilation;
    if (distance < 0 || distance % stride != 0 || distance / stride >= outputs) return -1;
    return distance / stride;
  }
};

struct Geometry {
  Axis y, x;
  int64_t groups = 1;
};

// All views have one dtype. The bias, and any gradient that is not wanted, may be absent.
struct ForwardArgs {
  Geometry geometry;
  View4 input, weight, bias, output;
};

struct BackwardArgs {
  Geometry geometry;
  View4 grad_output, input, weight, grad_input, grad_weight, grad_bias;
};

// Zero outside the image.
template <class T>
TNO_HOST_DEVICE double read(const View4& view, int64_t n, int64_t c, int64_t h, int64_t w) {
  if (h < 0 || h >= view.size.h || w < 0 || w >= view.size.w) return 0;
  return widen(view.at<T>(n, c, h, w));
}

template <class T>
struct OutputElement : ForwardArgs {
  TNO_HOST_DEVICE void operator()(int64_t index) const {
    const auto [n, out, h, w] = coordinates_of(output, index);
    const int64_t first_in = out / (weight.size.n / geometry.groups) * weight.size.c;
    double sum = bias.present() ? read<T>(bias, 0, out, 0, 0) : 0;
    for (int64_t ky = 0; ky < weight.size.h; ++ky) {
      for (int64_t kx = 0; kx < weight.size.w; ++kx) {
        const int64_t y = geometry.y.source(h, ky), x = geometry.x.source(w, kx);
        for (int64_t in = 0; in < weight.size.c; ++in) {
          sum += read<T>(input, n, first_in + in, y, x) * read<T>(weight, out, in, ky, kx);
        }
      }
    }
    output.at<T>(n, out, h, w) = narrow<T>(sum);
  }
};

// Each input gathers from the outputs that read it, so no two threads write to one place.
template <class T>
struct InputGradientElement : BackwardArgs {
  TNO_HOST_DEVICE void operator()(int64_t index) const {
    const auto [n, channel, y, x] = coordinates_of(grad_input, index);
    const int64_t outs = weight.size.n / geometry.groups;
    const int64_t first_out = channel / weight.size.c * outs, in = channel % weight.size.c;
    double sum = 0;
    for (int64_t ky = 0; ky < weight.size.h; ++ky) {
      for (int64_t kx = 0; kx < weight.size.w; ++kx) {
        const int64_t h = geometry.y.reader(y, ky, grad_output.size.h);
        const int64_t w = geometry.x.reader(x, kx, grad_output.size.w);
        if (h < 0 || w < 0) continue;
        for (int64_t out = first_out; out < first_out + outs; ++out) {
          sum += read<T>(grad_output, n, out, h, w) * read<T>(weight, out, in, ky, kx);
        }
      }
    }
    grad_input.at<T>(n, channel, y, x) = narrow<T>(sum);
  }
};

template <class T>
struct WeightGradientElement : BackwardArgs {
  TNO_HOST_DEVICE void operator()(int64_t index) const {
    const auto [out, in, ky, kx] = coordinates_of(grad_weight, index);
    const int64_t channel = out / (weight.size.n / geometry.groups) * weight.size.c + in;
    double sum = 0;
    for (int64_t n = 0; n < grad_output.size.n; ++n) {
      for (int64_t h = 0; h < grad_output.size.h; ++h) {
        for (int64_t w = 0; w < grad_output.size.w; ++w) {
          const int64_t y = geometry.y.source(h, ky), x = geometry.x.source(w, kx);
          sum += read<T>(grad_output, n, out, h, w) * read<T>(input, n, channel, y, x);
        }
      }
    }
    grad_weight.at<T>(out, in, ky, kx) = narrow<T>(sum);
  }
};

template <class T>
struct BiasGradientElement : BackwardArgs {
  TNO_HOST_DEVICE void operator()(int64_t out) const {
    double sum = 0;
    for (int64_t n = 0; n < grad_output.size.n; ++n) {
      for (int64_t h = 0; h < grad_output.size.h; ++h) {
        for (int64_t w = 0; w < grad_output.size.w; ++w) sum += read<T>(grad_output, n, out, h, w);
      }
    }
    grad_bias.at<T>(0, out, 0, 0) = narrow<T>(sum);
  }
};

void naive_forward(const ForwardArgs& args, const Context& context);
void naive_backward(const BackwardArgs& args, const Context& context);

}  // namespace tno::conv2d
