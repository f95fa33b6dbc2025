// Stands in for csrc/ptx/tma.cuh.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "machine/memory.h"
#include "machine/tma.h"

namespace tno {

class Barrier {
 public:
  void init(uint32_t count) { emulator::barrier_init(&state_, count); }
  void arrive() { emulator::barrier_arrive(&state_, 0); }
  void arrive_expecting(uint32_t bytes) { emulator::barrier_arrive(&state_, bytes); }
  void wait(uint32_t parity) { emulator::barrier_wait(&state_, parity); }
  uint64_t* handle() { return &state_; }

 private:
  uint64_t state_;
};

using emulator::bulk_store;
using emulator::commit_stores;
using emulator::fence_async_proxy;

inline void prefetch_tensor_map(const CUtensorMap* /*map*/) {}

template <int Rank>
void box_load(void* shared, const CUtensorMap* map, const int32_t (&corner)[Rank],
              Barrier& barrier) {
  emulator::box_load(shared, map, corner, barrier.handle());
}

template <int Rank>
void box_store(const CUtensorMap* map, const int32_t (&corner)[Rank], const void* shared) {
  emulator::box_store(map, corner, shared);
}

template <int Pending>
void await_store_reads() {
  emulator::await_stores(Pending);
}

}  // namespace tno
