// A ring of shared-memory stages that the copy engine fills and warps drain.
#pragma once

#include <cstdint>

#include "ptx/tma.cuh"

namespace tno {

constexpr int kWarpThreads = 32;
constexpr int kWarpsPerGroup = 4;
constexpr int kGroupThreads = kWarpsPerGroup * kWarpThreads;

__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x) % kWarpThreads; }

// The shuffle tells the compiler that the value is the same across the warp.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(~0U, static_cast<int>(threadIdx.x) / kWarpThreads, 0);
}

// One role's place in a ring.
struct RingCursor {
  int stages;
  int slot = 0;
  uint32_t lap = 0;  // Only its parity matters.

  __device__ __forceinline__ void advance() {
    if (++slot == stages) {
      slot = 0;
      lap ^= 1;
    }
  }

  __device__ __forceinline__ void skip(int count) {
    for (slot += count; slot >= stages; slot -= stages) lap ^= 1;
  }
};

template <int MaxStages>
class Ring {
 public:
  // Called by one whole warp, and followed by a block-wide barrier. One lane does it all: shared
  // out among the lanes, it compiles to a loop with a fence for every barrier.
  __device__ __forceinline__ void init(int reading_warps, int fillers = 1) {
    if (lane_index() != 0) return;
#pragma unroll
    for (int slot = 0; slot < MaxStages; ++slot) {
      full_[slot].init(fillers);
      empty_[slot].init(reading_warps);
    }
    fence_async_proxy();
  }

  // Waits until the stage is free, and returns the barrier for loads of `bytes` in all.
  __device__ __forceinline__ Barrier& begin_fill(const RingCursor& at, uint32_t bytes) {
    empty_[at.slot].wait(at.lap ^ 1);
    full_[at.slot].arrive_expecting(bytes);
    return full_[at.slot];
  }

  __device__ __forceinline__ void await_filled(const RingCursor& at) {
    full_[at.slot].wait(at.lap);
  }

  // Called by each reading warp. A negative slot stands for none.
  __device__ __forceinline__ void release(int slot) {
    if (slot >= 0 && lane_index() == 0) empty_[slot].arrive();
  }

  __device__ __forceinline__ Barrier& filled(int slot) { return full_[slot]; }
  __device__ __forceinline__ Barrier& emptied(int slot) { return empty_[slot]; }

 private:
  Barrier full_[MaxStages];
  Barrier empty_[MaxStages];
};

}  // namespace tno
