// CUDA's element types for the kernels that compute in float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "core/view.h"

namespace tno {

// Calls body(T{}) with float, __half or __nv_bfloat16.
#pragma nv_exec_check_disable
template <class Body>
TNO_HOST_DEVICE void with_element(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(__half{});
  return body(__nv_bfloat16{});
}

// For small tensors, such as weights, whose type is not worth a kernel of its own.
__device__ __forceinline__ float load_any(const View4& view, int64_t offset) {
  float value = 0;
  with_element(view.dtype, [&](auto tag) {
    value = static_cast<float>(static_cast<const decltype(tag)*>(view.data)[offset]);
  });
  return value;
}

__device__ __forceinline__ void store_any(const View4& view, int64_t offset, float value) {
  with_element(view.dtype, [&](auto tag) {
    static_cast<decltype(tag)*>(view.data)[offset] = static_cast<decltype(tag)>(value);
  });
}

// Two values of a 16-bit type, which one instruction can work on.
template <class T>
using PairOf = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

// Two values rounded to a 16-bit type, the first in the low half.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&bits, &pair, sizeof bits);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&bits, &pair, sizeof bits);
  }
  return bits;
}

template <class T>
__device__ __forceinline__ void store_pair(T* to, float first, float second) {
  if constexpr (std::is_same_v<T, float>) {
    *reinterpret_cast<float2*>(to) = make_float2(first, second);
  } else {
    *reinterpret_cast<uint32_t*>(to) = pack_pair<T>(first, second);
  }
}

// What one 16-byte access moves.
template <class T>
struct alignas(kVectorBytes) Vector {
  static constexpr int kSize = kVectorBytes / sizeof(T);
  T values[kSize];
};

}  // namespace tno
