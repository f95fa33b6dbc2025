// Stands in for csrc/ptx/grid.cuh.
#pragma once

#include <cstdint>

#include "machine/block.h"
#include "machine/memory.h"

#define TNO_HOPPER_PASS 1

namespace tno {

using emulator::await_previous_kernel;
using emulator::shared_address;
using emulator::work_beside_previous_kernel;

inline void release_next_kernel() {}
inline unsigned char* dynamic_shared_memory() { return emulator::dynamic_shared(); }
inline void named_barrier_sync(int id, int threads) { emulator::named_barrier(id, threads, true); }

inline void named_barrier_arrive(int id, int threads) {
  emulator::named_barrier(id, threads, false);
}

}  // namespace tno
