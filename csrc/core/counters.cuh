// Lets the last block of a launch find out that it is the last, with no launch to zero a counter.
#pragma once

#include <cstdint>

#include "core/context.h"

namespace tno {

// `count` device counters that are zero when the next kernel on the context's stream starts, and
// that no concurrent stream or graph shares. The kernel must leave them zero: see arrives_last.
uint32_t* take_counters(int count, const Context& context);

// True for the last of `total` callers, whose arrival also wraps the counter back to zero. It
// orders no other memory access.
__device__ __forceinline__ bool arrives_last(uint32_t* counter, uint32_t total) {
  return atomicInc(counter, total - 1) == total - 1;
}

}  // namespace tno
