// The kernels behind tuned_sums.
#pragma once

#include <optional>

#include "ops/arithmetic/formula.h"

namespace tno::arithmetic {

// A job with dense, aligned operands of [repeats][batches][outer][channels][inner], and a sum
// for each channel of each batch.
struct DenseSums {
  DType dtype;
  const void *grad, *factor, *scale;  // Only grad is never null.
  void *products, *sums;
  uint32_t count, repeats, batches, outer, channels, inner;
};

// Where a kernel leaves [parts][batches][channels] values: in the sums, if there is one part.
struct PartialSums {
  void* data;
  DType dtype;
  int64_t parts;
};

inline DType partials_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

inline PartialSums take_partial_sums(const DenseSums& job, int64_t parts, const Context& context) {
  if (parts == 1) return {job.sums, job.dtype, 1};
  const DType dtype = partials_dtype(job.dtype);
  return {context.workspace->take(parts * job.batches * job.channels * size_of(dtype)), dtype,
          parts};
}

constexpr int kWarp = 32;
constexpr int kResidentThreads = 1024;  // On a multiprocessor, at 64 registers each.

inline int resident_blocks(const GpuInfo& gpu, int threads) {
  return gpu.multiprocessors * kResidentThreads / threads;
}

inline int lanes_of(DType dtype) { return kVectorBytes / size_of(dtype); }

// A float32 sum of more terms than this, one after another, would lose accuracy.
constexpr int kMostTermsInTurn = 256;

// Launches nothing if a channel is too wide for a block.
std::optional<PartialSums> try_column_sums(const DenseSums& job, const Context& context);

// For an `inner` of 1, one repeat, and an `outer` of up to kMostTermsInTurn.
PartialSums short_column_sums(const DenseSums& job, const Context& context);

// For one batch. The first needs an `inner` of a pack or more, the second one of under two.
PartialSums row_sums(const DenseSums& job, const Context& context);
PartialSums short_row_sums(const DenseSums& job, const Context& context);

// For any job. The sums may have another type than the terms.
void box_sums(Sums job, DType sums_dtype, const Context& context);

// With nothing to add up, the two gradients are two products.
void both_products(const DenseSums& job, const Context& context);

}  // namespace tno::arithmetic
