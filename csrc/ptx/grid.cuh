// A kernel's place in its stream, its shared memory, and barriers among part of a block.
#pragma once

#include <cstdint>

// True in the passes that must see Hopper-only kernel bodies: sm_90a's and the host's.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || !defined(__CUDA_ARCH__)
#define TNO_HOPPER_PASS 1
#else
#define TNO_HOPPER_PASS 0
#pragma nv_diag_suppress 177  // What only those bodies use would be reported as unused.
#endif

namespace tno {

// Returns once all earlier work in the stream has finished and its writes are visible.
__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For work that needs nothing from the kernel just before, when that kernel awaits before it
// releases: all earlier work has then finished. To keep the stream's order, some thread of the grid
// must still await. The GPU needs no instruction for this; the emulator holds kernels to it.
__device__ __forceinline__ void work_beside_previous_kernel() {}

// Once every block has called this, the next kernel may start and run up to its own await.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Aligned for the widest swizzle pattern.
__device__ __forceinline__ unsigned char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) unsigned char shared_memory[];
  return shared_memory;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Barrier 0 belongs to __syncthreads. `threads` counts those that wait and those that only arrive.
__device__ __forceinline__ void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

}  // namespace tno
