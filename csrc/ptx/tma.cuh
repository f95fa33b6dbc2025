// Hopper's copy engine (TMA), and the shared-memory barriers on which its loads complete.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

namespace tno {

// Completes a phase when `count` threads have arrived and all expected bytes have landed.
class Barrier {
 public:
  __device__ __forceinline__ void init(uint32_t count) { cuda::ptx::mbarrier_init(&state_, count); }
  __device__ __forceinline__ void arrive() { cuda::ptx::mbarrier_arrive(&state_); }

  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state_, bytes);
  }

  // Waits for the phase of this parity to complete. A new barrier lets parity 1 through.
  __device__ __forceinline__ void wait(uint32_t parity) {
    while (!cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }

  __device__ __forceinline__ uint64_t* handle() { return &state_; }

 private:
  uint64_t state_;
};

// Makes this thread's shared-memory writes visible to the copy engine and to wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// Loads the map's box at `corner`, innermost coordinate first. What lies outside reads as zero.
template <int Rank>
__device__ __forceinline__ void box_load(void* shared, const CUtensorMap* map,
                                         const int32_t (&corner)[Rank], Barrier& barrier) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_cluster, cuda::ptx::space_global, shared, map,
                                  corner, barrier.handle());
}

// What lies outside the tensor is dropped. No coordinate may be negative.
template <int Rank>
__device__ __forceinline__ void box_store(const CUtensorMap* map, const int32_t (&corner)[Rank],
                                          const void* shared) {
  cuda::ptx::cp_async_bulk_tensor(cuda::ptx::space_global, cuda::ptx::space_shared, map, corner,
                                  shared);
}

// Both addresses and the size are multiples of 16.
__device__ __forceinline__ void bulk_store(void* global, const void* shared, uint32_t bytes) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_global, cuda::ptx::space_shared, global, shared, bytes);
}

__device__ __forceinline__ void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }

// Waits until all but this thread's last `Pending` committed groups have read their source.
template <int Pending>
__device__ __forceinline__ void await_store_reads() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<Pending>());
}

}  // namespace tno
