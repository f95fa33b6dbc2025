// Elementwise arithmetic, and the sums that carry a gradient back to a broadcast operand.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/context.h"
#include "core/map.h"
#ifdef __CUDACC__
#include "ptx/reciprocal.cuh"
#endif

namespace tno::arithmetic {

struct Add {
  template <class F>
  TNO_HOST_DEVICE F operator()(F a, F b) const {
    return a + b;
  }
};

struct Multiply {
  template <class F>
  TNO_HOST_DEVICE F operator()(F a, F b) const {
    return a * b;
  }
};

// As in torch, the number is rounded to the type computed in, and not to the tensor's.
template <class Binary>
struct WithNumber {
  double number;

  template <class F>
  TNO_HOST_DEVICE F operator()(F a) const {
    return Binary{}(a, static_cast<F>(number));
  }
};

struct Reciprocal {
  template <class F>
  TNO_HOST_DEVICE F operator()(F a) const {
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<F, float>) return branchless_reciprocal(a);
#endif
    return F(1) / a;
  }
};

// From the input, since squaring a 16-bit output would double its rounding error.
struct ReciprocalGradient {
  template <class F>
  TNO_HOST_DEVICE F operator()(F grad_output, F a) const {
    const F output = Reciprocal{}(a);
    return -grad_output * (output * output);
  }
};

struct Abs {
  template <class F>
  TNO_HOST_DEVICE F operator()(F a) const {
    return std::fabs(a);
  }
};

struct AbsGradient {
  template <class F>
  TNO_HOST_DEVICE F operator()(F grad_output, F a) const {
    return grad_output * ((a > F(0) ? F(1) : F(0)) - (a < F(0) ? F(1) : F(0)));
  }
};

// As a function of two tensors, kReciprocal and kAbs mean those ops' gradients.
enum class Kind : uint8_t { kAdd, kMul, kReciprocal, kAbs };

template <class Body>
void with_unary(Kind kind, double number, const Body& body) {
  if (kind == Kind::kAdd) return body(WithNumber<Add>{number});
  if (kind == Kind::kMul) return body(WithNumber<Multiply>{number});
  if (kind == Kind::kReciprocal) return body(Reciprocal{});
  return body(Abs{});
}

template <class Body>
void with_binary(Kind kind, const Body& body) {
  if (kind == Kind::kAdd) return body(Add{});
  if (kind == Kind::kMul) return body(Multiply{});
  if (kind == Kind::kReciprocal) return body(ReciprocalGradient{});
  return body(AbsGradient{});
}

// The operands of a Sums' map. Operand 0 only sets the order of the dimensions.
constexpr int kGrad = 1, kFactor = 2, kSums = 3;

// sums = grad * factor, added up along the dimensions in which `sums` has a stride of 0.
struct Sums {
  Map map;
  bool has_factor;
  // For the tuned kernel, which has each element of grad in hand and so can also write
  // products = grad * scale. Null, or with the strides of `sums` and of `grad`.
  const void* scale = nullptr;
  void* products = nullptr;

  TNO_HOST_DEVICE bool is_summed(int dim) const {
    return map.stride[dim][kSums] == 0 && map.size[dim] > 1;
  }

  // The rank, if there is none.
  int first_summed() const {
    int dim = 0;
    while (dim < map.rank && !is_summed(dim)) ++dim;
    return dim;
  }

  TNO_HOST_DEVICE int64_t terms_per_sum() const {
    int64_t terms = 1;
    for (int dim = 0; dim < map.rank; ++dim) terms *= is_summed(dim) ? map.size[dim] : 1;
    return terms;
  }
};

// The index-th sum, in float64.
template <class T>
struct OneSum {
  Sums job;

  TNO_HOST_DEVICE void operator()(int64_t index) const {
    const Map& map = job.map;
    double sum = 0;
    int64_t sum_at = 0;
    for (int64_t term = 0, terms = job.terms_per_sum(); term < terms; ++term) {
      int64_t at[Map::kMaxOperands] = {}, kept = index, summed = term;
      for (int dim = 0; dim < map.rank; ++dim) {
        int64_t& rest = job.is_summed(dim) ? summed : kept;
        for (int k = kGrad; k <= kSums; ++k) at[k] += rest % map.size[dim] * map.stride[dim][k];
        rest /= map.size[dim];
      }
      const auto read = [&](int k) -> double { return widen(static_cast<T*>(map.data[k])[at[k]]); };
      sum += job.has_factor ? read(kGrad) * read(kFactor) : read(kGrad);
      sum_at = at[kSums];
    }
    static_cast<T*>(map.data[kSums])[sum_at] = narrow<T>(sum);
  }
};

void naive_unary(Kind kind, double number, const Map& map, const Context& context);
void naive_binary(Kind kind, const Map& map, const Context& context);
void naive_sums(const Sums& job, const Context& context);

void tuned_unary(Kind kind, double number, const Map& map, const Context& context);
void tuned_binary(Kind kind, const Map& map, const Context& context);
// For a job that has products and nothing to sum.
bool can_make_both_products(const Sums& job);
// For fewer than 2^36 terms in all, and fewer than 2^31 sums.
void tuned_sums(const Sums& job, const Context& context);

}  // namespace tno::arithmetic
