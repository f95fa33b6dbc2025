// The activations of core/activation.h as elementwise maps, and their launchers.
#pragma once

#include "core/activation.h"
#include "core/context.h"
#include "core/map.h"

namespace tno::activation {

// output = f(input)
template <class Formula>
struct Value {
  Formula formula;

  template <class F>
  TNO_HOST_DEVICE F operator()(F input) const {
    return formula.value(input);
  }
};

// grad_input = grad_output * f', where f' is worked out from what the forward pass saved.
template <class Formula>
struct Gradient {
  Formula formula;

  template <class F>
  TNO_HOST_DEVICE F operator()(F grad_output, F saved) const {
    return formula.gradient(grad_output, saved);
  }
};

void naive_forward(const Activation& activation, const Map& map, const Context& context);
void naive_backward(const Activation& activation, const Map& map, const Context& context);
void tuned_forward(const Activation& activation, const Map& map, const Context& context);
void tuned_backward(const Activation& activation, const Map& map, const Context& context);

}  // namespace tno::activation
