// Sums for any strides and any set of summed dimensions. Most are small, and bound by latency.
//
// So a block takes a box that reaches into every summed dimension, and one launch is usually
// enough. Its threads find their addresses while the previous kernel still runs, have all their
// loads in flight at once, and meet at one barrier. Each bit of a thread's number belongs to one
// dimension: shuffles add along the summed bits within a warp, shared memory along the others, and
// messages along a cluster.
#pragma once

#include <algorithm>

#include "core/divisor.h"
#include "ops/arithmetic/sums/boxes.h"
#include "ops/arithmetic/sums/terms.cuh"
#include "ptx/cluster.cuh"

namespace tno::arithmetic::boxes {

constexpr int kResults = 0;  // A pass writes operand 0: the sums, or parts of them.
constexpr int kScale = kSums;

// One dimension. Positions count items, and strides bytes.
struct Side {
  Divisor by_boxes{1};
  uint32_t last, slot_stride;
  uint8_t bits;
  uint8_t result_shift;  // Along a summed dimension, a whole box has one result.
  int64_t stride[Map::kMaxOperands];
};

struct Pass {
  char* data[Map::kMaxOperands];
  int64_t to_products;             // In bytes, from grad.
  int64_t grad_turn, factor_turn;  // In bytes.
  uint32_t summed_bits;            // Of a thread's number.
  uint32_t leaders;                // As in Boxes.
  uint32_t warp_slots;             // From a thread's slot to the next that another warp fills.
  uint32_t first_wave;             // In blocks.
  uint32_t in_last_turn;           // In items.
  int turns;
  uint8_t rank, along, cluster_bits;
  bool has_products;
  DType results_dtype;
  Side sides[Map::kMaxRank];

  __device__ __forceinline__ uint32_t rank_in_cluster() const {
    return blockIdx.x & ((1U << cluster_bits) - 1);
  }
};

// One thread's work.
struct Share {
  char* at[Map::kMaxOperands];  // A thread outside the job has no results, and no turns.
  int turns;
  uint32_t slot;  // In shared memory, where the leaders come first.
};

__device__ __forceinline__ Share find_share(const Pass& pass) {
  constexpr int kLeastRank = 2, kUsualRank = 4;
  // From the end, where the forward pass has left its operands in the L2 cache.
  uint32_t thread = threadIdx.x, block = (gridDim.x - 1 - blockIdx.x) >> pass.cluster_bits;
  Share share{.turns = pass.turns};
#pragma unroll
  for (int k = 0; k < Map::kMaxOperands; ++k) share.at[k] = pass.data[k];
  bool is_inside = true;
  const auto descend = [&](int dim) {
    const Side& side = pass.sides[dim];
    const bool is_along = dim == pass.along;
    const uint32_t box = side.by_boxes.split(block) + (is_along ? pass.rank_in_cluster() : 0);
    const uint32_t own = thread & ((1U << side.bits) - 1), position = (box << side.bits) + own;
    thread >>= side.bits;
    is_inside &= position <= side.last;
    share.turns -= is_along && position >= pass.in_last_turn;
    share.slot += own * side.slot_stride;
    share.at[kResults] += (position >> side.result_shift) * side.stride[kResults];
#pragma unroll
    for (int k = kGrad; k <= kScale; ++k) share.at[k] += position * side.stride[k];
  };
  // A parameter is read much sooner at a constant index. Unused sides are zero, and change nothing.
#pragma unroll
  for (int dim = 0; dim < kUsualRank; ++dim) {
    if (dim < kLeastRank || dim < pass.rank) descend(dim);
  }
#pragma unroll 1
  for (int dim = kUsualRank; dim < pass.rank; ++dim) descend(dim);
  if (!is_inside) {
    share.turns = 0;
    share.at[kResults] = nullptr;
  }
  return share;
}

// Adds up a thread's items, last first: lane by lane, or all lanes into one sum.
template <class T, bool kHasFactor, int kLanes, int kCount>
__device__ __forceinline__ void add_turns(const Pass& pass, const Share& share,
                                          Compute<T> (&sums)[kCount]) {
  constexpr int kInFlight = items_in_flight(sizeof(T), kHasFactor, kLanes, kCount);
  int left = share.turns;
  char* grads = share.at[kGrad] + (left - 1) * pass.grad_turn;
  const char* factors = share.at[kFactor] + (left - 1) * pass.factor_turn;
  if (blockIdx.x < pass.first_wave) {
#pragma unroll 1
    for (int i = 0; i < min(left, kInFlight); ++i)
      prefetch_before_await(grads - i * pass.grad_turn);
  }
  await_previous_kernel();
  release_next_kernel();

  const bool has_products = kHasFactor && pass.has_products;
  Pack<T, kCount> scale;
  if (has_products && left > 0) scale.load(reinterpret_cast<const T*>(share.at[kScale]));
#pragma unroll 1
  for (; left > 0; left -= kInFlight) {
    char* products = grads + pass.to_products;
    Pack<T, kLanes> grad[kInFlight], factor[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, grads -= pass.grad_turn, factors -= pass.factor_turn) {
      if (i < left) grad[i].load(reinterpret_cast<const T*>(grads));
      if (kHasFactor && i < left) factor[i].load(reinterpret_cast<const T*>(factors));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i, products -= pass.grad_turn) {
      if (i >= left) break;
      const auto term = [&](int lane) {
        return widen(grad[i][lane]) * (kHasFactor ? widen(factor[i][lane]) : 1);
      };
      Compute<T> of_item = 0;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        (kCount == kLanes ? sums[lane % kCount] : of_item) += term(lane);
      }
      if (kCount != kLanes) sums[0] += of_item;
      if (has_products) times(grad[i], scale).store_global(reinterpret_cast<T*>(products));
    }
  }
}

template <class T, int kCount>
__device__ __forceinline__ void store_results(const Pass& pass, char* at, uint32_t first_lane,
                                              const Compute<T> (&sums)[kCount]) {
  const auto store_as = [&]<class Result>(Result) {
    constexpr int kTogether = std::min(kCount, Vector<Result>::kSize);
#pragma unroll
    for (int done = 0; done < kCount; done += kTogether) {
      Pack<Result, kTogether> pack;
      pack.fill([&](int lane) { return narrow<Result>(sums[done + lane]); });
      pack.store_global(reinterpret_cast<Result*>(at) + first_lane + done);
    }
  };
  if (at == nullptr) return;
  if constexpr (std::is_same_v<T, double>) {
    store_as(double{});
  } else {
    with_element(pass.results_dtype, store_as);
  }
}

// Takes the sums of a cluster's blocks to its first. Every thread calls open() and then await().
struct Mailbox {
  Barrier delivery;

  __device__ __forceinline__ void open() {
#if TNO_HOPPER_PASS
    if (threadIdx.x == 0) delivery.init(1);
    __syncthreads();
    announce_to_cluster();
#endif
  }

  __device__ __forceinline__ void await(const Pass& pass, uint32_t bytes_from_each) {
#if TNO_HOPPER_PASS
    await_cluster();
    if (threadIdx.x != 0 || pass.rank_in_cluster() != 0) return;
    delivery.arrive_expecting(((1U << pass.cluster_bits) - 1) * bytes_from_each);
#endif
  }

  // `mail` is [blocks][width]. The first block's `sum` becomes the cluster's.
  template <class F>
  __device__ __forceinline__ void collect(const Pass& pass, F* mail, uint32_t width, F& sum) {
#if TNO_HOPPER_PASS
    const uint32_t rank = pass.rank_in_cluster();
    if (rank != 0) return send_value(0, mail + rank * width, sum, delivery);
    delivery.wait(0);
    sum += sum_of_run<8>(mail, width, width << pass.cluster_bits, width);
#endif
  }
};

// What add_warps needs: a place and sums for each slot, and the mail.
inline int shared_bytes(const Pass& pass, int threads, int bytes_of_sums) {
  const int letters = pass.cluster_bits > 0 ? pass.leaders << pass.cluster_bits : 0;
  return threads * static_cast<int>(sizeof(char*)) + (threads + letters) * bytes_of_sums;
}

template <class T, int kCount>
__device__ __forceinline__ void add_warps(const Pass& pass, const Share& share,
                                          const Compute<T> (&sums)[kCount], Mailbox& mailbox) {
  using F = Compute<T>;
  auto* places = reinterpret_cast<char**>(dynamic_shared_memory());
  auto* slots = static_cast<F*>(__builtin_assume_aligned(places + blockDim.x, kVectorBytes));
  if (share.slot < pass.leaders) places[share.slot] = share.at[kResults];
  if ((threadIdx.x & pass.summed_bits) % kWarp == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) slots[share.slot * kCount + i] = sums[i];
  }
  __syncthreads();
  const uint32_t width = pass.leaders * kCount, end = blockDim.x * kCount;
  if (pass.cluster_bits > 0) mailbox.await(pass, width * sizeof(F));
#pragma unroll 1
  for (uint32_t own = threadIdx.x; own < width; own += blockDim.x) {
    F sum[] = {sum_of_run<8>(slots, own, end, pass.warp_slots * kCount)};
    if (pass.cluster_bits > 0) mailbox.collect(pass, slots + end + own, width, sum[0]);
    if (pass.rank_in_cluster() == 0)
      store_results<T>(pass, places[own / kCount], own % kCount, sum);
  }
}

// A thread has kCount sums: one for each lane, or one for all if dimension 0 is summed.
template <class T, bool kHasFactor, int kLanes, int kCount>
__global__ void __launch_bounds__(kMostBoxThreads, 2)
    box_sums_kernel(const __grid_constant__ Pass pass) {
  __shared__ Mailbox mailbox;
  if (pass.cluster_bits > 0) mailbox.open();
  const Share share = find_share(pass);
  Compute<T> sums[kCount] = {};
  add_turns<T, kHasFactor, kLanes>(pass, share, sums);
#pragma unroll
  for (int bit = 1; bit < kWarp; bit *= 2) {
    if ((pass.summed_bits & bit) == 0) continue;
#pragma unroll
    for (Compute<T>& sum : sums) sum += __shfl_xor_sync(~0U, sum, bit);
  }
  if (pass.summed_bits >= kWarp || pass.cluster_bits > 0) {
    add_warps<T>(pass, share, sums, mailbox);
  } else if (share.slot < pass.leaders) {
    store_results<T>(pass, share.at[kResults], 0, sums);
  }
}

}  // namespace tno::arithmetic::boxes
