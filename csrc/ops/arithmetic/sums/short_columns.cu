// Sums down a few rows that are not whole packs. With so little to add up, a thread with one
// sum would have too few bytes in flight, so it takes several, and needs no other thread.
#include "core/divisor.h"
#include "ops/arithmetic/sums/terms.cuh"

namespace tno::arithmetic {
namespace {

constexpr int kThreads = 256, kColumns = 4;

template <class T, bool kHasFactor>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    short_column_sums_kernel(const DenseSums job, const Divisor by_channels, uint32_t first_wave) {
  constexpr int kInFlight = (sizeof(T) == 8 ? 2 : 4) / (kHasFactor && sizeof(T) > 2 ? 2 : 1);
  const bool has_products = kHasFactor && job.products != nullptr;
  // From the end, where the forward pass has left its operands in the L2 cache.
  const uint32_t first = (gridDim.x - 1 - blockIdx.x) * kColumns * kThreads + threadIdx.x;
  // Threads past the end repeat the last sum, which unlike a branch lets all loads fly together.
  uint32_t own[kColumns], top[kColumns];
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    uint32_t batch = own[c] = min(first + c * kThreads, job.batches * job.channels - 1);
    const uint32_t channel = by_channels.split(batch);
    top[c] = batch * job.outer * job.channels + channel;
  }
#pragma unroll 1
  for (uint32_t row = 0; blockIdx.x < first_wave && row < min(job.outer, uint32_t{kInFlight});
       ++row) {
#pragma unroll
    for (const uint32_t at : top) Terms<T, kHasFactor>::prefetch(job, at + row * job.channels);
  }
  await_previous_kernel();
  release_next_kernel();

  const auto is_real = [&](int c) { return own[c] == first + c * kThreads; };
  T scale[kColumns];
  Compute<T> sums[kColumns] = {};
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    if (has_products) scale[c] = static_cast<const T*>(job.scale)[own[c]];
  }
#pragma unroll 1
  for (uint32_t row = 0; row < job.outer; row += kInFlight) {
    const auto index = [&](int i, int c) { return top[c] + (row + i) * job.channels; };
    T grad[kInFlight][kColumns], factor[kInFlight][kColumns];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        if (row + i >= job.outer) continue;
        grad[i][c] = static_cast<const T*>(job.grad)[index(i, c)];
        if (kHasFactor) factor[i][c] = static_cast<const T*>(job.factor)[index(i, c)];
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (row + i >= job.outer) break;
#pragma unroll
      for (int c = 0; c < kColumns; ++c) {
        sums[c] += widen(grad[i][c]) * (kHasFactor ? widen(factor[i][c]) : 1);
        if (!has_products || !is_real(c)) continue;
        static_cast<T*>(job.products)[index(i, c)] = narrow<T>(widen(grad[i][c]) * widen(scale[c]));
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kColumns; ++c) {
    if (is_real(c)) static_cast<T*>(job.sums)[own[c]] = narrow<T>(sums[c]);
  }
}

}  // namespace

PartialSums short_column_sums(const DenseSums& job, const Context& context) {
  const LaunchShape shape{ceil_div(job.batches * job.channels, kColumns * kThreads), kThreads};
  with_terms(job.dtype, job.factor != nullptr,
             [&]<class T, bool kHasFactor>(T, std::bool_constant<kHasFactor>) {
               launch<short_column_sums_kernel<T, kHasFactor>>(
                   context, shape, job, Divisor(job.channels),
                   static_cast<uint32_t>(resident_blocks(context.gpu, kThreads)));
             });
  return take_partial_sums(job, 1, context);
}

}  // namespace tno::arithmetic
