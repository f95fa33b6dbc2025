// Asks for global memory ahead of its use, on any GPU.
#pragma once

#include <cstdint>

#include "ptx/grid.cuh"

namespace tno {

// Starts bringing the 128-byte line at this address into the L2 cache.
__device__ __forceinline__ void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// The one thing that a kernel may do with global memory before await_previous_kernel(), so that the
// trip to DRAM overlaps that kernel's end. It reads no value, and the L2 cache is coherent.
__device__ __forceinline__ void prefetch_before_await(const void* global) { prefetch_line(global); }

// Starts copying 16 aligned bytes.
__device__ __forceinline__ void fetch_vector(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(global)
               : "memory");
#else
  *static_cast<uint4*>(shared) = *static_cast<const uint4*>(global);
#endif
}

// The same for 4 aligned bytes, by way of the L1 cache.
__device__ __forceinline__ void fetch_word(void* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
#else
  *static_cast<uint32_t*>(shared) = *static_cast<const uint32_t*>(global);
#endif
}

// Waits until this thread's copies have landed.
__device__ __forceinline__ void await_fetches() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace tno
