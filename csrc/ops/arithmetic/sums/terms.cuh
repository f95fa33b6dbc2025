// What the kernels for sums share.
#pragma once

#include "core/element.cuh"
#include "core/for_each.cuh"
#include "core/full_pack.cuh"
#include "ops/arithmetic/sums/kernels.h"
#include "ptx/fetch.cuh"

namespace tno::arithmetic {

// a * b, lane by lane, or all by one factor. In 16 bits the product of a pair is rounded only once,
// like that of two widened values, and takes a third of the instructions.
template <class T, int kLanes, int kFactors>
__device__ __forceinline__ Pack<T, kLanes> times(const Pack<T, kLanes>& a,
                                                 const Pack<T, kFactors>& b) {
  Pack<T, kLanes> products;
  if constexpr (sizeof(T) == 2 && kLanes > 1) {
    using Pair = PairOf<T>;
    Pair pairs[kLanes / 2];
#pragma unroll
    for (int i = 0; i < kLanes; i += 2) {
      pairs[i / 2] = __hmul2(Pair(a[i], a[i + 1]), Pair(b[i % kFactors], b[(i + 1) % kFactors]));
    }
    memcpy(static_cast<void*>(&products), pairs, sizeof pairs);
  } else {
    products.fill([&](int lane) { return narrow<T>(widen(a[lane]) * widen(b[lane % kFactors])); });
  }
  return products;
}

// One pack of terms.
template <class T, bool kHasFactor>
struct Terms {
  FullPack<T> grad, factor;

  static __device__ __forceinline__ void prefetch(const DenseSums& job, uint32_t index) {
    prefetch_before_await(static_cast<const T*>(job.grad) + index);
  }

  __device__ __forceinline__ void load(const DenseSums& job, uint32_t index) {
    grad.load(static_cast<const T*>(job.grad) + index);
    if (kHasFactor) factor.load(static_cast<const T*>(job.factor) + index);
  }

  // The other lanes are zero.
  template <class IsWanted>
  __device__ __forceinline__ void load_lanes(const DenseSums& job, uint32_t index,
                                             const IsWanted& is_wanted) {
    const auto from = [&](const void* data) {
      return [&, data](int lane) {
        return is_wanted(lane) ? static_cast<const T*>(data)[index + lane] : T{};
      };
    };
    grad.fill(from(job.grad));
    if (kHasFactor) factor.fill(from(job.factor));
  }

  __device__ __forceinline__ T product(int lane, T scale) const {
    return narrow<T>(widen(grad[lane]) * widen(scale));
  }

  __device__ __forceinline__ Compute<T> operator[](int lane) const {
    return kHasFactor ? widen(grad[lane]) * widen(factor[lane]) : widen(grad[lane]);
  }

  template <class ScaleOf>
  __device__ __forceinline__ void store_products(const DenseSums& job, uint32_t index,
                                                 const ScaleOf& scale_of) const {
    FullPack<T> scale;
    scale.fill(scale_of);
    times(grad, scale).store_global(static_cast<T*>(job.products) + index);
  }
};

// Returns the term of an element after the last whole pack, and stores its product.
template <class T, bool kHasFactor>
__device__ __forceinline__ Compute<T> loose_term(const DenseSums& job, uint32_t index, T scale) {
  const Compute<T> grad = widen(static_cast<const T*>(job.grad)[index]);
  if (!kHasFactor) return grad;
  if (job.products != nullptr)
    static_cast<T*>(job.products)[index] = narrow<T>(grad * widen(scale));
  return grad * widen(static_cast<const T*>(job.factor)[index]);
}

// values[first] + values[first + step] + ..., short of `end`.
template <int kTogether = 4, class F>
__device__ __forceinline__ F sum_of_run(const F* values, uint32_t first, uint32_t end,
                                        uint32_t step) {
  F sum = 0;
#pragma unroll 1
  for (; first < end; first += kTogether * step) {
    F terms[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i)
      terms[i] = first + i * step < end ? values[first + i * step] : 0;
#pragma unroll
    for (const F term : terms) sum += term;
  }
  return sum;
}

// The sum over `team` neighbouring threads, a power of two within a warp. Whole warps call it.
template <class F>
__device__ __forceinline__ F sum_over_team(F value, int team) {
  for (int distance = team / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

template <class T>
__device__ __forceinline__ void store_sum(const PartialSums& to, uint32_t index, Compute<T> sum) {
  if (to.parts == 1) {
    static_cast<T*>(to.data)[index] = narrow<T>(sum);
  } else {
    static_cast<Compute<T>*>(to.data)[index] = sum;
  }
}

// Calls body(T{}, std::bool_constant<kHasFactor>{}).
template <class Body>
void with_terms(DType dtype, bool has_factor, const Body& body) {
  with_cuda_dtype(dtype, [&](auto tag) {
    has_factor ? body(tag, std::true_type{}) : body(tag, std::false_type{});
  });
}

}  // namespace tno::arithmetic
