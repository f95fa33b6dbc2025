// Stands in for csrc/ptx/message.cuh. Blocks run one at a time here, so none can wait for another.
#pragma once

#include "machine/fault.h"

namespace tno {

inline void sync_grid() {
  emulator::require(gridDim.x == 1, "messages between blocks are not emulated");
  __syncthreads();
}

inline void fence_gpu() {}
inline void post_message(uint4* to, uint4 message) { __stcg(to, message); }
inline uint4 peek_message(const uint4* from) { return __ldcg(from); }

}  // namespace tno
