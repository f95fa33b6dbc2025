// The activations by id, for host and device code. Nothing needs to be linked.
//
// 1 is the identity, 2 tanh, 3 sigmoid, 4 relu and 6 leaky relu; a negative id is the derivative at
// the same input. 5 is softmax, which is not a function of one number.
#pragma once

#include <cmath>

#include "core/activation.h"

namespace tno {

constexpr float kDefaultNegativeSlope = 0.01F;

// NaN for an unknown id.
TNO_HOST_DEVICE float activate(int id, float x, float negative_slope = kDefaultNegativeSlope) {
  constexpr int kLastId = static_cast<int>(ActivationKind::kLeakyRelu);
  float result = NAN;
  if (id < -kLastId || id > kLastId) return result;
  const auto kind = static_cast<ActivationKind>(id < 0 ? -id : id);
  with_formula({kind, negative_slope}, [&](auto formula) {
    const float y = formula.value(x);
    result = id > 0 ? y : formula.gradient(1.0F, kind == ActivationKind::kLeakyRelu ? x : y);
  });
  return result;
}

using ActivationFunction = float (*)(float);

namespace detail {

template <int kId>
TNO_HOST_DEVICE float activate_with_id(float x) {
  return activate(kId, x);
}

template <int... kIds>
TNO_HOST_DEVICE ActivationFunction function_among(int id) {
  ActivationFunction found = nullptr;
  ((found = id == kIds ? &activate_with_id<kIds> : found), ...);
  return found;
}

}  // namespace detail

// A host pointer in host code and a device pointer in a kernel. Null for an unknown id.
TNO_HOST_DEVICE ActivationFunction activation_function(int id) {
  return detail::function_among<1, -1, 2, -2, 3, -3, 4, -4, 6, -6>(id);
}

#ifdef __CUDACC__

// Static, because a device function's address holds only in the module that took it.
namespace detail {

static __device__ ActivationFunction found_function;

static __global__ void find_function(int id) { found_function = activation_function(id); }

}  // namespace detail

// For the host to pass to a kernel of the same source file. It waits for the default stream, and
// returns null for an unknown id or a CUDA error. Call it from one thread at a time.
static inline ActivationFunction device_activation_function(int id) {
  ActivationFunction function = nullptr;
  detail::find_function<<<1, 1>>>(id);
  if (cudaPeekAtLastError() != cudaSuccess) return nullptr;
  cudaMemcpyFromSymbol(static_cast<void*>(&function), detail::found_function, sizeof(function));
  return function;
}

#endif

}  // namespace tno
