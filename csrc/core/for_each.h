// Runs a formula on the CPU's threads. core/for_each.cuh is the same for the GPU.
#pragma once

// These two are header-only: they give the CPU its 16-bit types, and link nothing.
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <cstdint>
#include <functional>

#include "core/index.h"

namespace tno {

// Calls body(T{}) with double, float, c10::Half or c10::BFloat16.
template <class Body>
void with_cpu_dtype(DType dtype, const Body& body) {
  if (dtype == DType::kFloat64) return body(double{});
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(c10::Half{});
  return body(c10::BFloat16{});
}

// Splits [0, count) into ranges, and calls body(begin, end) for each on the host's thread pool.
// `cost` is roughly the arithmetic for one index; cheap loops stay on the calling thread.
void cpu_for_ranges(int64_t count, int64_t cost, const std::function<void(int64_t, int64_t)>& body);

// Calls formula(i) for every i in [0, count).
template <class Formula>
void cpu_for_each(int64_t count, const Formula& formula, int64_t cost = 1) {
  cpu_for_ranges(count, cost, [&formula](int64_t begin, int64_t end) {
    const Formula local = formula;  // A copy that stores cannot alias, so it stays in registers.
    for (int64_t i = begin; i < end; ++i) local(i);
  });
}

}  // namespace tno
