// Weights and biases of any dtype, as the float32 values that a layer in T computes with.
#pragma once

#include "core/element.cuh"
#include "ops/conv2d/pointwise/kernels.h"

namespace tno::conv2d::pointwise {

// Sets values[i] to the weight of input `first + i`, or to zero past the last.
template <class T, int Count>
__device__ __forceinline__ void load_weights(float (&values)[Count], const Job& job, uint32_t group,
                                             uint32_t output, uint32_t first) {
  with_element(job.weight.dtype, [&](auto tag) {
    using Stored = decltype(tag);
    const Stored* from = &job.weight.at<Stored>(group, output, first, 0);
    Stored stored[Count] = {};
#pragma unroll
    for (int i = 0; i < Count; ++i, from += job.weight.stride.h) {
      if (static_cast<int>(first) + i < job.inputs()) stored[i] = *from;
    }
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = static_cast<T>(static_cast<float>(stored[i]));
  });
}

template <class T>
__device__ __forceinline__ float load_bias(const Job& job, uint32_t channel) {
  return static_cast<T>(job.bias.present() ? load_any(job.bias, channel * job.bias.stride.c) : 0);
}

}  // namespace tno::conv2d::pointwise
