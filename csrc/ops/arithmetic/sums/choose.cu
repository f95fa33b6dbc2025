// For the gradients of x * scale, torch writes grad * x out and reads it back to add it up, and
// reads grad again for the gradient of x. Here one pass reads grad and x once, and makes both
// gradients. What is then left to add up is small. The order is fixed, so the bits are too.
#include "core/walk.h"
#include "ops/arithmetic/sums/kernels.h"

namespace tno::arithmetic {
namespace {

constexpr uint32_t kFewestRows = 8;  // For a column.

// From this many elements on, a job is bound by memory and not by latency.
uint32_t large_job(const GpuInfo& gpu) { return (1U << 14) * gpu.multiprocessors; }

std::optional<DenseSums> as_dense(const Sums& job) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  const Map& map = job.map;
  for (const int k : {kGrad, kFactor}) {
    if (!is_contiguous(map, k) || !is_vector_aligned(map.data[k])) return std::nullopt;
  }
  if (map.count >= kLimit || !is_vector_aligned(job.products)) return std::nullopt;
  int dim = 0;
  const auto next_size = [&](int64_t sums_stride) {
    const bool found = dim < map.rank && map.stride[dim][kSums] == sums_stride;
    return found ? static_cast<uint32_t>(map.size[dim++]) : 1;
  };
  const uint32_t inner = next_size(0), channels = next_size(1), outer = next_size(0);
  const uint32_t batches = next_size(channels), repeats = next_size(0);
  if (dim < map.rank) return std::nullopt;
  return DenseSums{.dtype = map.dtype,
                   .grad = map.data[kGrad],
                   .factor = job.has_factor ? map.data[kFactor] : nullptr,
                   .scale = job.scale,
                   .products = job.products,
                   .sums = map.data[kSums],
                   .count = static_cast<uint32_t>(map.count),
                   .repeats = repeats,
                   .batches = batches,
                   .outer = outer,
                   .channels = channels,
                   .inner = inner};
}

bool has_short_rows(const DenseSums& job) { return job.inner < 2U * lanes_of(job.dtype); }

// Where rows are whole packs, boxes are best, unless the rows are very short. Otherwise they load
// single elements, which suits only a small job, and other kernels read aligned packs across the
// rows' ends.
bool suits_rows(const DenseSums& job, const GpuInfo& gpu) {
  constexpr uint32_t kShortRow = 32, kLongPlane = 128, kWarpsRowBytes = 512, kBlocksRowBytes = 8192;
  const uint32_t lanes = lanes_of(job.dtype);
  if (job.batches > 1 || job.inner == 1) return false;
  const bool is_large = job.count >= large_job(gpu);
  if (job.inner % lanes == 0) return job.outer == 1 && job.inner < kShortRow && is_large;
  // Short rows wait twice for memory to make products, which is too long for a tiny job.
  const bool is_tiny = job.count < large_job(gpu) / 32;
  if (has_short_rows(job) && job.products != nullptr && is_tiny) return false;
  const bool are_many = job.channels >= static_cast<uint32_t>(gpu.multiprocessors);
  const uint32_t most_bytes = are_many ? kBlocksRowBytes : kWarpsRowBytes;
  if (job.outer == 1 && job.inner * size_of(job.dtype) <= most_bytes) return true;
  return is_large && (job.inner >= kLongPlane || job.outer < kFewestRows);
}

bool suits_short_columns(const DenseSums& job, const GpuInfo& gpu) {
  constexpr uint32_t kFewRows = 4, kMostRows = 16, kWideRowBytes = 64;
  if (job.inner > 1 || job.repeats > 1 || job.channels % lanes_of(job.dtype) == 0) return false;
  if (job.outer <= kFewRows) return true;
  // The products of a narrow row would be stored in pieces of sectors.
  if (job.products != nullptr && job.channels * size_of(job.dtype) < kWideRowBytes) return false;
  return job.outer <= kMostRows && job.batches * job.channels >= large_job(gpu) / 8;
}

bool suits_columns(const DenseSums& job, const GpuInfo& gpu) {
  constexpr uint32_t kSmallBatch = 1 << 14;
  const uint32_t run = job.inner > 1 ? job.inner : job.channels;
  // With products to store, boxes have more bytes in flight, and keep up for longer.
  const uint32_t fewest = large_job(gpu) * (job.products != nullptr ? 2 : 1);
  if (run % lanes_of(job.dtype) == 0 || job.count < fewest) return false;
  return job.outer >= kFewestRows && job.outer * job.channels * job.inner >= kSmallBatch;
}

std::optional<PartialSums> try_dense_sums(const DenseSums& job, const Context& context) {
  if (suits_rows(job, context.gpu)) {
    return has_short_rows(job) ? short_row_sums(job, context) : row_sums(job, context);
  }
  if (suits_short_columns(job, context.gpu)) return short_column_sums(job, context);
  return suits_columns(job, context.gpu) ? try_column_sums(job, context) : std::nullopt;
}

void add_parts(const DenseSums& job, const PartialSums& partials, const Context& context) {
  const int64_t sums = int64_t{job.batches} * job.channels;
  Map map{partials.dtype, 0, sums * partials.parts};
  map.data[kGrad] = partials.data;
  map.data[kSums] = job.sums;
  if (sums > 1) {
    map.stride[0][kGrad] = map.stride[0][kSums] = 1;
    map.size[map.rank++] = sums;
  }
  map.stride[map.rank][kGrad] = sums;
  map.size[map.rank++] = partials.parts;
  box_sums({map, false}, job.dtype, context);
}

}  // namespace

bool can_make_both_products(const Sums& job) {
  const std::optional<DenseSums> dense = as_dense(job);
  return dense && is_vector_aligned(dense->scale) && is_vector_aligned(dense->sums);
}

void tuned_sums(const Sums& job, const Context& context) {
  const std::optional<DenseSums> dense = as_dense(job);
  std::optional<PartialSums> partials;
  if (dense) {
    if (job.terms_per_sum() == 1) return both_products(*dense, context);
    partials = try_dense_sums(*dense, context);
  }
  if (!dense || !partials) return box_sums(job, job.map.dtype, context);
  if (partials->parts > 1) add_parts(*dense, *partials, context);
}

}  // namespace tno::arithmetic
