// Where there are few tiles, several blocks share each tile's sum over the input channels. The last
// of them to finish adds up all parts in a fixed order.
#pragma once

#include "core/counters.cuh"
#include "ops/conv2d/wide/products.cuh"

namespace tno::conv2d::wide {

struct Join {
  float4* sums;  // [tile][member of its team][part][vector][thread]
  uint32_t* arrivals;
};

// Called by a whole warpgroup, with a barrier of its own. True if `sums` now holds the total.
template <int Count>
__device__ __forceinline__ bool join_parts(float (&sums)[Count], const Join& join, int owner,
                                           bool& is_last, int barrier) {
  constexpr int kVectors = Count / 4, kPartVectors = kVectors * kGroupThreads;
  const unsigned thread = threadIdx.x % kGroupThreads, parts = gridDim.y;
  float4* const first = join.sums + owner * parts * kPartVectors + thread;
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    const float* four = sums + 4 * i;
    __stcg(first + blockIdx.y * kPartVectors + i * kGroupThreads,
           make_float4(four[0], four[1], four[2], four[3]));
  }
  __threadfence();
  named_barrier_sync(barrier, kGroupThreads);
  if (thread == 0) is_last = arrives_last(join.arrivals + owner, parts);
  named_barrier_sync(barrier, kGroupThreads);
  if (!is_last) return false;
  __threadfence();
#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (unsigned part = 0; part < parts; ++part) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float4 four = __ldcg(first + part * kPartVectors + i * kGroupThreads);
      sums[4 * i] += four.x;
      sums[4 * i + 1] += four.y;
      sums[4 * i + 2] += four.z;
      sums[4 * i + 3] += four.w;
    }
  }
  return true;
}

}  // namespace tno::conv2d::wide
