// One Adam step, term for term as torch.optim.Adam takes it.
//
// T is a parameter's type. Its moments, and all arithmetic, are in Compute<T>.
#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "core/context.h"
#include "core/index.h"

namespace tno::adam {

// One parameter and its state: dense arrays in the same order.
struct Parameter {
  void* value;
  void* grad;
  void* exp_avg;
  void* exp_avg_sq;
  void* max_exp_avg_sq;  // Null without amsgrad.
  float* step;           // The number of steps taken so far.
  int64_t count;
};

// A number, or a tensor that is read when the kernel runs and so may change between graph replays.
struct Setting {
  double number;
  const void* tensor = nullptr;
  bool is_float64 = false;

  TNO_HOST_DEVICE double read() const {
    if (tensor == nullptr) return number;
    return is_float64 ? *static_cast<const double*>(tensor) : *static_cast<const float*>(tensor);
  }
};

struct Options {
  Setting lr, beta1, beta2;
  Setting grad_scale;  // Gradients are divided by it, and written back so if `unscale`.
  Setting found_inf;   // Unless it is zero, nothing changes.
  double eps, weight_decay;
  bool decoupled_weight_decay, maximize, unscale;

  TNO_HOST_DEVICE bool skips() const { return found_inf.read() != 0; }
};

// By squaring: a fraction of pow's instructions and registers, for an exponent that is a count.
TNO_HOST_DEVICE double whole_power(double base, uint32_t exponent) {
  double power = 1;
  for (; exponent != 0; exponent /= 2, base *= base) {
    if (exponent % 2 != 0) power *= base;
  }
  return power;
}

// a * b + c. Left to itself, nvcc chooses afresh in each kernel which product of a sum to fuse, and
// a step's last bit would then depend on the dtype, the alignment and the number of parameters.
template <class F>
TNO_HOST_DEVICE F multiply_add(F a, F b, F c) {
#ifdef __CUDA_ARCH__
  return std::fma(a, b, c);
#else
  return a * b + c;  // Without the instruction, std::fma is a slow library call.
#endif
}

// What all the elements of a parameter share at one step. Worked out in float64, as torch does.
template <class F>
struct Rule {
  F unscale, sign, decay_factor, coupled_decay;
  F beta1, one_minus_beta1, beta2, one_minus_beta2;
  F step_size, correction2_root, eps;

  // `step` counts from 1.
  TNO_HOST_DEVICE static Rule at(float step, const Options& options) {
    const double lr = options.lr.read(), b1 = options.beta1.read(), b2 = options.beta2.read();
    const bool decoupled = options.decoupled_weight_decay;
    const auto count = static_cast<uint32_t>(step);
    return {F(options.unscale ? 1 / options.grad_scale.read() : 1),
            F(options.maximize ? -1 : 1),
            F(decoupled ? 1 - lr * options.weight_decay : 1),
            F(decoupled ? 0 : options.weight_decay),
            F(b1),
            F(1 - b1),
            F(b2),
            F(1 - b2),
            F(lr / (1 - whole_power(b1, count))),
            F(std::sqrt(1 - whole_power(b2, count))),
            F(options.eps)};
  }

  // `max_exp_avg_sq` matters only with amsgrad.
  TNO_HOST_DEVICE void update(F& value, F& grad, F& exp_avg, F& exp_avg_sq, F& max_exp_avg_sq,
                              bool amsgrad) const {
    grad *= unscale;
    const F g = coupled_decay != 0 ? multiply_add(coupled_decay, value, sign * grad) : sign * grad;
    const F gap = g - exp_avg;  // torch's lerp starts from the nearer end.
    exp_avg = one_minus_beta1 < F(0.5) ? multiply_add(one_minus_beta1, gap, exp_avg)
                                       : multiply_add(-beta1, gap, g);
    exp_avg_sq = multiply_add(one_minus_beta2 * g, g, beta2 * exp_avg_sq);
    // As torch.maximum: a NaN on either side stays.
    const bool keeps_maximum = max_exp_avg_sq > exp_avg_sq || max_exp_avg_sq != max_exp_avg_sq;
    max_exp_avg_sq = amsgrad && keeps_maximum ? max_exp_avg_sq : exp_avg_sq;
    const F denominator = std::sqrt(max_exp_avg_sq) / correction2_root + eps;
    value = multiply_add(-step_size, exp_avg / denominator, value * decay_factor);
  }
};

template <class T>
TNO_HOST_DEVICE void update_element(const Parameter& parameter, const Rule<Compute<T>>& rule,
                                    bool amsgrad, bool unscale, int64_t index) {
  using F = Compute<T>;
  T* values = static_cast<T*>(parameter.value);
  T* grads = static_cast<T*>(parameter.grad);
  F* maxima = static_cast<F*>(parameter.max_exp_avg_sq);
  F value = widen(values[index]), grad = widen(grads[index]);
  F maximum = amsgrad ? maxima[index] : 0;
  rule.update(value, grad, static_cast<F*>(parameter.exp_avg)[index],
              static_cast<F*>(parameter.exp_avg_sq)[index], maximum, amsgrad);
  values[index] = narrow<T>(value);
  if (amsgrad) maxima[index] = maximum;
  if (unscale) grads[index] = narrow<T>(grad);
}

// Updates parameters of one dtype, and adds one to each one's step.
void naive_step(std::span<const Parameter> parameters, DType dtype, const Options& options,
                const Context& context);
void tuned_step(std::span<const Parameter> parameters, DType dtype, const Options& options,
                const Context& context);

}  // namespace tno::adam
