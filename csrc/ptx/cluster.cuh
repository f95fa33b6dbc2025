// Messages between the blocks of a cluster (sm_90a). A cluster barrier that orders memory waits for
// every store of the thread to reach the L2 cache; a message waits only for itself.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "ptx/tma.cuh"

namespace tno {

// Every thread calls this, after its block has set up the barriers that others will send to.
__device__ __forceinline__ void announce_to_cluster() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
}

// Every thread calls this once, before its first message.
__device__ __forceinline__ void await_cluster() { cuda::ptx::barrier_cluster_wait(); }

// Writes the pair to block `rank`'s copy of `to`, and counts its bytes on that block's barrier.
template <class F>
__device__ __forceinline__ void send_pair(int rank, F* to, const F (&pair)[2], Barrier& barrier) {
  cuda::ptx::st_async(static_cast<F*>(__cluster_map_shared_rank(to, rank)), pair,
                      static_cast<uint64_t*>(__cluster_map_shared_rank(barrier.handle(), rank)));
}

template <class F>
__device__ __forceinline__ void send_value(int rank, F* to, F value, Barrier& barrier) {
  cuda::ptx::st_async(static_cast<F*>(__cluster_map_shared_rank(to, rank)), value,
                      static_cast<uint64_t*>(__cluster_map_shared_rank(barrier.handle(), rank)));
}

}  // namespace tno
