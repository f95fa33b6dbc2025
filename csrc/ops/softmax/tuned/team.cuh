// What the threads that share a line hold of it, and how they come to its summary.
#pragma once

#include <type_traits>

#include "core/for_each.cuh"
#include "core/pack.cuh"
#include "ops/softmax/tuned/plan.h"
#include "ptx/exp.cuh"

namespace tno::softmax {

constexpr unsigned kWholeWarp = ~0U;

// With half the bytes per element, 16-bit types leave no time for digits that they would drop.
struct RoughExp {
  __device__ float operator()(float x) const { return rough_exp(x); }
};

// Calls body(T{}, Pass{}).
template <class Body>
void with_tuned_pass(const Job& job, const Body& body) {
  with_cuda_dtype(job.dtype, [&]<class T>(T tag) {
    if (job.is_backward) return body(tag, Backward{});
    body(tag, Forward<std::conditional_t<sizeof(T) == 2, RoughExp, Exp>>{});
  });
}

template <class T>
using VectorOf = Pack<T, Vector<T>::kSize>;

// Widens a bfloat16 in one instruction. The compiler takes two for the high half of a word.
template <class T, int N>
__device__ __forceinline__ Compute<T> widen_lane(const Pack<T, N>& pack, int lane) {
  if constexpr (std::is_same_v<T, __nv_bfloat16> && N > 1) {
    uint32_t words[N / 2];
    memcpy(words, &pack, sizeof pack);
    return __uint_as_float(lane % 2 == 0 ? words[lane / 2] << 16 : words[lane / 2] & 0xffff0000);
  } else {
    return widen(pack[lane]);
  }
}

// Combines the values of every `step`-th of `width` neighbouring lanes, for each of them. Both are
// powers of two.
template <class F, class Combine>
__device__ __forceinline__ F across_lanes(F value, int width, int step, const Combine& combine) {
#pragma unroll
  for (int gap = 1; gap < kWarp; gap *= 2) {
    if (gap >= width) break;
    if (gap >= step) value = combine(value, __shfl_xor_sync(kWholeWarp, value, gap));
  }
  return value;
}

template <class Pass, class F>
__device__ __forceinline__ F peak_of_lanes(F peak, int width, int step = 1) {
  if constexpr (!Pass::kHasPeak) return peak;
  return across_lanes(peak, width, step, [](F a, F b) { return fmax(a, b); });
}

template <class F>
__device__ __forceinline__ F total_of_lanes(F total, int width, int step = 1) {
  return across_lanes(total, width, step, [](F a, F b) { return a + b; });
}

// What a part's total would have been under a higher peak.
template <class Pass, class F>
__device__ __forceinline__ F total_under(F peak, const Summary<F>& part) {
  if constexpr (Pass::kHasPeak) {
    return part.total * Pass::term({part.peak}, peak);
  } else {
    return part.total;
  }
}

template <class Pass, class F>
__device__ __forceinline__ Summary<F> merge_lanes(const Summary<F>& own, int width, int step = 1) {
  const F peak = peak_of_lanes<Pass>(own.peak, width, step);
  return {peak, total_of_lanes(total_under<Pass>(peak, own), width, step)};
}

// The same by one thread, for summaries that lie `step` apart.
template <class Pass, class F>
__device__ __forceinline__ Summary<F> merge_all(const Summary<F>* parts, int count, int step) {
  Summary<F> merged{kLowest<F>, 0};
#pragma unroll 4
  for (int i = 0; Pass::kHasPeak && i < count; ++i)
    merged.peak = fmax(merged.peak, parts[i * step].peak);
#pragma unroll 4
  for (int i = 0; i < count; ++i) merged.total += total_under<Pass>(merged.peak, parts[i * step]);
  return merged;
}

// The threads that share a line, or a cluster's part of one.
struct Team {
  int size;
  int member;  // This thread.

  __device__ __forceinline__ int lanes() const { return min(size, kWarp); }

  // From the summaries of its warps to the team's. A block may do this only once.
  template <class Pass, class F>
  __device__ __forceinline__ Summary<F> merge_warps(const Summary<F>& warp) const {
    __shared__ Summary<F> of_warps[kMostThreads / kWarp];
    if (member % kWarp == 0) of_warps[threadIdx.x / kWarp] = warp;
    __syncthreads();
    constexpr int kMostWarps = kMostThreads / kWarp;
    const unsigned other = threadIdx.x % kMostWarps, first = (threadIdx.x - member) / kWarp;
    const bool exists = other * kWarp < static_cast<unsigned>(size);
    return merge_lanes<Pass>(exists ? of_warps[first + other] : Summary<F>{kLowest<F>, 0},
                             kMostWarps);
  }
};

// Elements of one line in a thread's registers.
template <class Pass, class F, int kCount>
struct Held {
  // What an element past the line's end is taken to be. Its term is 0.
  static constexpr F kAbsent = Pass::kHasPeak ? -std::numeric_limits<F>::infinity() : 0;

  F values[kCount][Pass::kOperands];

  __device__ __forceinline__ F peak(F so_far) const {
    if constexpr (Pass::kHasPeak) {
#pragma unroll
      for (const auto& x : values) so_far = fmax(so_far, x[0]);
    }
    return so_far;
  }

  // The exponentials replace the input, so that they are worked out only once.
  __device__ __forceinline__ F total(F peak) {
    F sums[2] = {};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const F term = Pass::term(values[i], peak);
      if constexpr (Pass::kHasPeak) values[i][0] = term;
      sums[i % 2] = i < 2 ? term : sums[i % 2] + term;
    }
    return sums[0] + sums[1];
  }

  __device__ __forceinline__ Summary<F> added_to(const Summary<F>& so_far) {
    const F highest = peak(so_far.peak);
    return {highest, total_under<Pass>(highest, so_far) + total(highest)};
  }

  // Leaves the results in values[i][0].
  __device__ __forceinline__ void finish(const Summary<F>& line) {
#pragma unroll
    for (auto& x : values) x[0] = Pass::result(x, line);
  }

  // The same, where `lanes` lanes hold the line. If it reaches beyond the warp, merge(summary)
  // takes the warp's summary to the line's.
  template <class Merge>
  __device__ __forceinline__ void finish(int lanes, bool beyond_warp, const Merge& merge) {
    Summary<F> line;
    const F own_peak = line.peak = peak_of_lanes<Pass>(peak(kLowest<F>), lanes);
    line.total = total_of_lanes(total(own_peak), lanes);
    F scale = 1;
    if (beyond_warp) {
      line = merge(line);
      scale = total_under<Pass>(line.peak, Summary<F>{own_peak, 1});
    }
    scale *= 1 / line.total;
#pragma unroll
    for (auto& x : values) x[0] = Pass::kHasPeak ? x[0] * scale : Pass::result(x, line);
  }
};

// A backward pass starts from the end, where the forward pass left its output in the L2 cache.
__device__ __forceinline__ uint32_t block_number(bool from_the_end,
                                                 uint32_t blocks_in_cluster = 1) {
  if (!from_the_end) return blockIdx.x;
  return (gridDim.x - 1 - blockIdx.x) ^ (blocks_in_cluster - 1);
}

}  // namespace tno::softmax
