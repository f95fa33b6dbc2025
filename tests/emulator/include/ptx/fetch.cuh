// Stands in for csrc/ptx/fetch.cuh.
#pragma once

#include "machine/memory.h"
#include "machine/mma_sync.h"

namespace tno {

inline void prefetch_line(const void* global) {
  emulator::require_global("prefetch", global, 1, 1);
}

inline void prefetch_before_await(const void* global) {
  emulator::require_allocated("prefetch", global, 1);
}

inline void fetch_vector(void* shared, const void* global) {
  emulator::copy_async(shared, global, emulator::kChunkBytes, true);
}

inline void fetch_word(void* shared, const void* global) {
  emulator::copy_async(shared, global, sizeof(uint32_t), true);
}

inline void await_fetches() {
  emulator::commit_copies();
  emulator::await_copies(0);
}

}  // namespace tno
