// Runs a formula on the GPU, one thread per index. core/for_each.h is the same for the CPU.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/element.cuh"
#include "core/index.h"
#include "core/launch.cuh"

namespace tno {

constexpr int64_t kMaxBlocks = INT32_MAX;

// Calls body(T{}) with double, float, __half or __nv_bfloat16.
template <class Body>
void with_cuda_dtype(DType dtype, const Body& body) {
  if (dtype == DType::kFloat64) return body(double{});
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(__half{});
  return body(__nv_bfloat16{});
}

template <class Formula>
__global__ void for_each_kernel(int64_t count, const __grid_constant__ Formula formula) {
  await_previous_kernel();
  release_next_kernel();
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += threads) {
    formula(i);
  }
}

// Calls formula(i) for every i in [0, count).
template <class Formula>
void cuda_for_each(const Context& context, int64_t count, const Formula& formula) {
  constexpr int kThreads = 256;
  if (count == 0) return;
  const auto blocks = static_cast<unsigned>(std::min(ceil_div(count, kThreads), kMaxBlocks));
  launch<for_each_kernel<Formula>>(context, {blocks, kThreads}, count, formula);
}

}  // namespace tno
