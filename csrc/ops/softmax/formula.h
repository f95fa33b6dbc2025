// Softmax and its gradient. Both sum a term along each line, and then make every element of the
// result from its operands and that total.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>

#include "core/context.h"
#include "core/index.h"

namespace tno::softmax {

// Operands and result are dense [outer][length][inner] arrays, and a line runs along the length.
struct Job {
  DType dtype;
  bool is_backward;
  const void* operands[2];  // The input; or in the backward pass, the output and its gradient.
  void* result;
  int64_t outer, length, inner;
  // The last operand, the input or the gradient, is [outer][inner][length] instead, as a
  // channels-last image is for its channels.
  bool is_transposed = false;

  TNO_HOST_DEVICE int64_t lines() const { return outer * inner; }
  TNO_HOST_DEVICE int64_t count() const { return outer * length * inner; }
};

// Of a line, or of a part of one.
template <class F>
struct Summary {
  F peak, total;
};

// Peaks start here and not at -inf, so that a part that holds only -inf has a total of 0.
template <class F>
constexpr F kLowest = std::numeric_limits<F>::lowest();

struct Exp {
  template <class F>
  TNO_HOST_DEVICE F operator()(F x) const {
    return std::exp(x);
  }
};

// Shifted by the line's peak, no exponential overflows. A NaN or +inf makes the total NaN, and a
// line of only -inf gives 0 / 0, so those lines are all NaN, as in torch.
template <class Exponential = Exp>
struct Forward {
  static constexpr int kOperands = 1;
  static constexpr bool kHasPeak = true;

  template <class F>
  static TNO_HOST_DEVICE F term(const F (&x)[1], F peak) {
    return Exponential{}(x[0] - peak);
  }
  template <class F>
  static TNO_HOST_DEVICE F result(const F (&x)[1], const Summary<F>& line) {
    return term(x, line.peak) * (F(1) / line.total);
  }
};

struct Backward {
  static constexpr int kOperands = 2;
  static constexpr bool kHasPeak = false;

  template <class F>
  static TNO_HOST_DEVICE F term(const F (&y_and_grad)[2], F /*peak*/) {
    return y_and_grad[0] * y_and_grad[1];
  }
  template <class F>
  static TNO_HOST_DEVICE F result(const F (&y_and_grad)[2], const Summary<F>& line) {
    return y_and_grad[0] * (y_and_grad[1] - line.total);
  }
};

template <class Body>
void with_pass(const Job& job, const Body& body) {
  job.is_backward ? body(Backward{}) : body(Forward<>{});
}

template <class T, class Pass>
struct TwoPasses {
  using F = Compute<T>;
  Job job;

  TNO_HOST_DEVICE void read(int64_t at, F (&values)[Pass::kOperands]) const {
    for (int k = 0; k < Pass::kOperands; ++k) {
      values[k] = widen(static_cast<const T*>(job.operands[k])[at]);
    }
  }

  TNO_HOST_DEVICE Summary<F> summarise(int64_t line) const {
    const int64_t first = line / job.inner * job.length * job.inner + line % job.inner;
    F values[Pass::kOperands], peak = kLowest<F>;
    for (int64_t i = 0; Pass::kHasPeak && i < job.length; ++i) {
      read(first + i * job.inner, values);
      peak = values[0] > peak ? values[0] : peak;
    }
    double total = 0;
    for (int64_t i = 0; i < job.length; ++i) {
      read(first + i * job.inner, values);
      total += Pass::term(values, peak);
    }
    return {peak, static_cast<F>(total)};
  }

  TNO_HOST_DEVICE void finish(int64_t at, const Summary<F>* lines) const {
    F values[Pass::kOperands];
    read(at, values);
    const int64_t line = at / (job.length * job.inner) * job.inner + at % job.inner;
    static_cast<T*>(job.result)[at] = narrow<T>(Pass::result(values, lines[line]));
  }
};

void naive_softmax(const Job& job, const Context& context);

// Only the tuned kernels take a transposed operand, and only if this says so.
bool tuned_takes_transposed(Job job, const GpuInfo& gpu);
void tuned_softmax(const Job& job, const Context& context);

}  // namespace tno::softmax
