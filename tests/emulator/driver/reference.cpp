#include "driver/reference.h"

namespace tno::testing {
namespace {

Dims4 conv_size(const conv2d::Problem& problem) {
  return {problem.input.n, problem.out_channels, problem.conv_height, problem.conv_width};
}

// Calls body(input offset, weight offset) for each tap of one sum that lies inside the image. The
// channels follow from both offsets.
template <class Body>
void for_each_tap(const conv2d::Problem& problem, const Parameters& given, const Dims4& at,
                  const Body& body) {
  const int scale = problem.fusion.upsample ? 2 : 1;
  const int64_t first_channel =
      at.c / (problem.out_channels / problem.groups) * given.weight.size.c;
  for (int64_t row = 0; row < problem.kernel; ++row) {
    for (int64_t column = 0; column < problem.kernel_width; ++column) {
      const int64_t h = at.h * problem.stride.y + row * problem.dilation.y - problem.pad_top;
      const int64_t w = at.w * problem.stride.x + column * problem.dilation.x - problem.pad_left;
      if (h < 0 || w < 0 || h >= scale * problem.input.h || w >= scale * problem.input.w) continue;
      body(given.input.offset({at.n, first_channel, h / scale, w / scale}),
           given.weight.offset({at.c, 0, row, column}));
    }
  }
}

Dims4 before_pool(const conv2d::Problem& problem, const Dims4& at, int position) {
  if (!problem.fusion.pool) return at;
  return {at.n, at.c, 2 * at.h + position / 2, 2 * at.w + position % 2};
}

}  // namespace

Outputs reference_forward(const conv2d::Problem& problem, const Parameters& given) {
  Image sums(conv_size(problem));
  for_each_index(sums.size, [&](const Dims4& at) {
    double sum = given.bias.values[at.c];
    for_each_tap(problem, given, at, [&](int64_t pixel, int64_t tap) {
      for (int64_t c = 0; c < given.weight.size.c; ++c) {
        sum += given.input.values[pixel + c] * given.weight.values[tap + c];
      }
    });
    sums[at] = sum;
  });

  Outputs result{Image(problem.output()), Image(problem.output())};
  for_each_index(problem.output(), [&](const Dims4& at) {
    const auto sum = [&](int position) { return sums[before_pool(problem, at, position)]; };
    int winner = 0;
    for (int position = 1; problem.fusion.pool && position < 4; ++position) {
      if (takes_pool_lead(sum(position), sum(winner))) winner = position;
    }
    result.positions[at] = winner;
    with_formula(problem.fusion.activation,
                 [&](auto formula) { result.output[at] = formula.value(sum(winner)); });
  });
  return result;
}

Parameters reference_backward(const conv2d::Problem& problem, const Parameters& given,
                              const Outputs& saved, const Image& grad_output) {
  Image grad_sums(conv_size(problem));
  for_each_index(problem.output(), [&](const Dims4& at) {
    with_formula(problem.fusion.activation, [&](auto formula) {
      grad_sums[before_pool(problem, at, static_cast<int>(saved.positions[at]))] =
          formula.gradient(grad_output[at], saved.output[at]);
    });
  });

  Parameters grad{Image(given.input.size), Image(given.weight.size), Image(given.bias.size)};
  for_each_index(grad_sums.size, [&](const Dims4& at) {
    const double g = grad_sums[at];
    grad.bias.values[at.c] += g;
    for_each_tap(problem, given, at, [&](int64_t pixel, int64_t tap) {
      for (int64_t c = 0; c < given.weight.size.c; ++c) {
        grad.input.values[pixel + c] += g * given.weight.values[tap + c];
        grad.weight.values[tap + c] += g * given.input.values[pixel + c];
      }
    });
  });
  return grad;
}

}  // namespace tno::testing
