// Sums along rows of a few elements. Bound by memory, if every access is an aligned pack, though a
// pack holds several rows. So a block streams its packs' terms into shared memory, and only there
// does a thread take a row.
#include "core/divisor.h"
#include "ops/arithmetic/sums/terms.cuh"

namespace tno::arithmetic {
namespace {

constexpr int kThreads = 256, kPacks = 2;

struct ShortRows {
  DenseSums job;
  PartialSums results;
  uint32_t block_rows;  // A whole number of packs.
  uint32_t first_wave;  // In blocks.
  Divisor by_inner, by_channels;
};

template <class T, bool kHasFactor>
__global__ void __launch_bounds__(kThreads) short_row_sums_kernel(const ShortRows plan) {
  constexpr int kLanes = Vector<T>::kSize;
  alignas(kVectorBytes) __shared__ Compute<T> shared[kPacks * kThreads * kLanes];
  const DenseSums& job = plan.job;
  // From the end, where the forward pass has left its operands in the L2 cache.
  const uint32_t first_row = (gridDim.x - 1 - blockIdx.x) * plan.block_rows;
  const uint32_t begin = first_row * job.inner;
  const uint32_t length = min(plan.block_rows * job.inner, job.count - begin);
  const auto position_of = [](int v) { return (v * kThreads + threadIdx.x) * kLanes; };
  const auto scale_at = [&](uint32_t index) {
    plan.by_inner.split(index);
    return static_cast<const T*>(job.scale)[plan.by_channels.split(index)];
  };
  const bool has_products = kHasFactor && job.products != nullptr;
#pragma unroll
  for (int v = 0; v < kPacks; ++v) {
    if (blockIdx.x >= plan.first_wave || position_of(v) >= length) continue;
    Terms<T, kHasFactor>::prefetch(job, begin + position_of(v));
  }
  await_previous_kernel();
  release_next_kernel();

  Terms<T, kHasFactor> terms[kPacks];
#pragma unroll
  for (int v = 0; v < kPacks; ++v) {
    if (position_of(v) + kLanes <= length) terms[v].load(job, begin + position_of(v));
  }
#pragma unroll
  for (int v = 0; v < kPacks; ++v) {
    const uint32_t position = position_of(v), index = begin + position;
    if (position + kLanes > length) continue;
    if (has_products)
      terms[v].store_products(job, index, [&](int lane) { return scale_at(index + lane); });
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) shared[position + lane] = terms[v][lane];
  }
  if (const uint32_t loose = length / kLanes * kLanes + threadIdx.x; loose < length) {
    const T scale = has_products ? scale_at(begin + loose) : T{};
    shared[loose] = loose_term<T, kHasFactor>(job, begin + loose, scale);
  }
  __syncthreads();
  for (uint32_t row = threadIdx.x; row * job.inner < length; row += kThreads) {
    store_sum<T>(plan.results, first_row + row,
                 sum_of_run(shared + row * job.inner, 0, job.inner, 1));
  }
}

}  // namespace

PartialSums short_row_sums(const DenseSums& job, const Context& context) {
  const uint32_t lanes = lanes_of(job.dtype);
  const ShortRows plan{job,
                       take_partial_sums(job, job.outer, context),
                       kPacks * kThreads / job.inner * lanes,
                       static_cast<uint32_t>(resident_blocks(context.gpu, kThreads)),
                       Divisor(job.inner),
                       Divisor(job.channels)};
  const LaunchShape shape{ceil_div(job.outer * job.channels, plan.block_rows), kThreads};
  with_terms(job.dtype, job.factor != nullptr,
             [&]<class T, bool kHasFactor>(T, std::bool_constant<kHasFactor>) {
               launch<short_row_sums_kernel<T, kHasFactor>>(context, shape, plan);
             });
  return plan.results;
}

}  // namespace tno::arithmetic
