// Messages between the running blocks of a grid, by way of the L2 cache. A block may wait for one
// only if core/launch_together.cuh launched it.
#pragma once

#include <cooperative_groups.h>

namespace tno {

// Every thread of the grid calls this.
__device__ __forceinline__ void sync_grid() { cooperative_groups::this_grid().sync(); }

// Returns once the whole GPU sees what the block wrote before its last barrier.
__device__ __forceinline__ void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// As one 128-bit word, a message is seen whole or not at all. A vector has no such guarantee.
__device__ __forceinline__ void post_message(uint4* to, uint4 message) {
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 word;"
      "mov.b64 low, {%1, %2}; mov.b64 high, {%3, %4}; mov.b128 word, {low, high};"
      "st.relaxed.gpu.global.b128 [%0], word; }" ::"l"(to),
      "r"(message.x), "r"(message.y), "r"(message.z), "r"(message.w)
      : "memory");
}

__device__ __forceinline__ uint4 peek_message(const uint4* from) {
  uint4 message;
  asm volatile(
      "{ .reg .b64 low, high; .reg .b128 word;"
      "ld.relaxed.gpu.global.b128 word, [%4];"
      "mov.b128 {low, high}, word; mov.b64 {%0, %1}, low; mov.b64 {%2, %3}, high; }"
      : "=r"(message.x), "=r"(message.y), "=r"(message.z), "=r"(message.w)
      : "l"(from)
      : "memory");
  return message;
}

}  // namespace tno
