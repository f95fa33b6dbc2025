// What lets one header serve both nvcc and a plain C++ compiler.
#pragma once

#ifdef __CUDACC__
#define TNO_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TNO_HOST_DEVICE inline
#endif

namespace tno {

template <class A, class B>
TNO_HOST_DEVICE constexpr auto ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
TNO_HOST_DEVICE constexpr auto round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace tno
