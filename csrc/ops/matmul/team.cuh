// Neighbouring threads that share one job. Their number is a power of two.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/portable.h"

namespace tno::matmul {

struct Team {
  static constexpr int kWarpShift = 5, kWarp = 1 << kWarpShift;
  int shift;

  // The smallest team with a member for each of `items`, or else a whole warp.
  static Team covering(int64_t items) {
    return {std::min<int>(std::bit_width(static_cast<uint64_t>(items - 1)), kWarpShift)};
  }

  TNO_HOST_DEVICE int size() const { return 1 << shift; }
  __device__ int member() const { return static_cast<int>(threadIdx.x) & (size() - 1); }
  __device__ int index_in_block() const { return static_cast<int>(threadIdx.x) >> shift; }
  __device__ int64_t index() const {
    return int64_t{blockIdx.x} * (blockDim.x >> shift) + index_in_block();
  }

  // For a team within a warp. Called by the whole warp.
  __device__ float sum(float value) const {
    for (int distance = size() / 2; distance > 0; distance /= 2) {
      value += __shfl_xor_sync(~0U, value, distance);
    }
    return value;
  }

  // For any team, with a shared float for each warp. Called by the whole block. Only member 0 gets
  // the sum.
  __device__ float sum(float value, float* warp_sums) const {
    if (size() <= kWarp) return sum(value);
    value = Team{kWarpShift}.sum(value);
    float* const own = warp_sums + threadIdx.x / kWarp;
    if (threadIdx.x % kWarp == 0) *own = value;
    __syncthreads();
    for (int warp = 1; member() == 0 && warp < size() / kWarp; ++warp) value += own[warp];
    return value;
  }

  // Over the same member of each of the warp's teams.
  __device__ float sum_across_teams(float value) const {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= size()) value += __shfl_xor_sync(~0U, value, distance);
    }
    return value;
  }
};

}  // namespace tno::matmul
