// What formulas share, on the CPU and the GPU alike.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/portable.h"
#include "core/view.h"

namespace tno {

// The type that arithmetic on T is done in.
template <class T>
using Compute = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <class T>
TNO_HOST_DEVICE Compute<T> widen(T value) {
  return static_cast<Compute<T>>(value);
}

// Like torch, takes a double to a 16-bit type by way of float.
template <class T, class F>
TNO_HOST_DEVICE T narrow(F value) {
  return static_cast<T>(static_cast<Compute<T>>(value));
}

// The coordinates of a view's index-th element, counted so that neighbours are neighbours in
// memory in both NCHW and channels-last.
TNO_HOST_DEVICE Dims4 coordinates_of(const View4& view, int64_t index) {
  const auto next = [&index](int64_t size) {
    const int64_t digit = index % size;
    index /= size;
    return digit;
  };
  const bool channels_innermost = view.stride.c < view.stride.w;
  Dims4 at{};
  if (channels_innermost) at.c = next(view.size.c);
  at.w = next(view.size.w);
  at.h = next(view.size.h);
  if (!channels_innermost) at.c = next(view.size.c);
  at.n = index;
  return at;
}

}  // namespace tno
