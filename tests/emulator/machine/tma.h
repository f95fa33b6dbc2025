// The copy engine and its barriers. A load poisons its destination at once, and lands only when no
// thread can run and some thread waits on its barrier. A store happens when it is waited for.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <span>

namespace emulator {

void begin_tma();
void end_tma();
bool land_awaited_load();

void barrier_init(uint64_t* barrier, uint32_t count);
void barrier_arrive(uint64_t* barrier, uint32_t expected_bytes);
void barrier_wait(uint64_t* barrier, uint32_t parity);

void box_load(void* shared, const CUtensorMap* map, std::span<const int32_t> corner,
              uint64_t* barrier);

void box_store(const CUtensorMap* map, std::span<const int32_t> corner, const void* shared);
void bulk_store(void* global, const void* shared, uint32_t bytes);
void commit_stores();
void await_stores(int pending);

}  // namespace emulator
