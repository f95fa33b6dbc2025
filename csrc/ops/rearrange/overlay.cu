// Bound by memory. torch copies a whole tensor and then overwrites the block. Here each 16-byte
// pack of the output is written once, whatever the length of the rows, and nothing under the block
// is read. A pack lies in two rows at most, which gives a mask of the lanes that the block covers;
// those are gathered through L1, so the block needs no alignment.
#include "core/divisor.h"
#include "core/full_pack.cuh"
#include "core/launch.cuh"
#include "ops/rearrange/overlay.h"
#include "ptx/fetch.cuh"

namespace tno::rearrange {
namespace {

constexpr int kThreads = 256;

struct Job {
  void* output;
  const void *under, *block;
  uint32_t count, whole, loose_blocks;  // Elements from `whole` on get a thread each.
  bool has_short_rows;
  int rank;
  struct Side {
    Divisor size{1};
    int begin = 0, length = 1;
    uint32_t stride = 0;
  } sides[Overlay::kMaxRank];
};

struct Jobs {
  Job of[2];
  uint32_t first_blocks;
};

// An element's column and the offset of its row, both from the block's corner.
struct Place {
  int column;
  uint32_t row_offset;
  bool row_is_covered;
};

__device__ __forceinline__ Place find(const Job& job, uint32_t index) {
  Place place{static_cast<int>(job.sides[0].size.split(index)) - job.sides[0].begin, 0, true};
  const auto go_along = [&](const Job::Side& side) {
    const uint32_t digit = side.size.split(index) - side.begin;
    place.row_is_covered &= digit < static_cast<uint32_t>(side.length);
    place.row_offset += digit * side.stride;
  };
  // Most jobs have no more than three sides. Those that they lack have one element.
  go_along(job.sides[1]);
  go_along(job.sides[2]);
#pragma unroll 1
  for (int dim = 3; dim < job.rank; ++dim) go_along(job.sides[dim]);
  return place;
}

// The covered lanes of a pack whose lane 0 has this column.
template <int kLanes>
__device__ __forceinline__ uint32_t covered_lanes(const Job& job, int column) {
  const auto below = [](int lane) { return (1U << min(max(lane, 0), kLanes)) - 1; };
  return below(job.sides[0].length - column) & ~below(-column);
}

// Null for a zero.
template <class T>
__device__ __forceinline__ const T* source_of(const Job& job, uint32_t index, const Place& at) {
  const bool covered = at.row_is_covered & (static_cast<uint32_t>(at.column) < job.sides[0].length);
  const auto* source = static_cast<const T*>(covered ? job.block : job.under);
  const uint32_t offset = covered ? at.row_offset + at.column * job.sides[0].stride : index;
  return source != nullptr ? source + offset : nullptr;
}

template <class T>
__device__ __forceinline__ T value_at(const T* source) {
  return source != nullptr ? *source : 0;
}

// A pack of rows that are no shorter than it.
template <class T>
__device__ __forceinline__ FullPack<T> pack_of_two_rows(const Job& job, uint32_t index,
                                                        const Place& first, const Place& last) {
  constexpr int kLanes = Vector<T>::kSize;
  constexpr uint32_t kAll = (1U << kLanes) - 1;
  const int second_column = last.column - (kLanes - 1);
  const uint32_t in_first =
      covered_lanes<kLanes>(job, first.column) & -uint32_t{first.row_is_covered};
  const uint32_t in_last =
      covered_lanes<kLanes>(job, second_column) & -uint32_t{last.row_is_covered};
  const uint32_t covered = in_first | in_last;
  FullPack<T> under{}, result;
  if (job.under != nullptr && covered != kAll) under.load(static_cast<const T*>(job.under) + index);
  std::conditional_t<sizeof(T) == 2, uint32_t, T> lanes[kLanes] = {};
  if (job.block != nullptr) {
    const T* block = static_cast<const T*>(job.block);
    const uint32_t step = job.sides[0].stride;
    const uint32_t start = first.row_offset + first.column * step;
    const uint32_t second_start = last.row_offset + second_column * step;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const uint32_t at = (in_first >> i & 1 ? start : second_start) + i * step;
      if (covered >> i & 1) lanes[i] = block[at];
    }
  }
  result.fill([&](int i) { return covered >> i & 1 ? static_cast<T>(lanes[i]) : under[i]; });
  return result;
}

// T is the unsigned integer of the elements' size.
template <class T>
__global__ void __launch_bounds__(kThreads) overlay_kernel(const __grid_constant__ Jobs jobs) {
  constexpr int kLanes = Vector<T>::kSize;
  const bool is_second = blockIdx.x >= jobs.first_blocks;
  const Job& job = jobs.of[is_second];
  const uint32_t block = blockIdx.x - (is_second ? jobs.first_blocks : 0);
  T* output = static_cast<T*>(job.output);
  if (block < job.loose_blocks) {
    const uint32_t index = job.whole + block * kThreads + threadIdx.x;
    const bool exists = index < job.count;
    const T* const source = exists ? source_of<T>(job, index, find(job, index)) : nullptr;
    if (source != nullptr) prefetch_before_await(source);
    await_previous_kernel();
    release_next_kernel();
    if (exists) output[index] = value_at(source);
    return;
  }
  const uint32_t index = ((block - job.loose_blocks) * kThreads + threadIdx.x) * kLanes;
  const Place first = find(job, index), last = find(job, index + kLanes - 1);
  await_previous_kernel();
  release_next_kernel();
  if (index >= job.whole) return;
  if (!job.has_short_rows)
    return pack_of_two_rows<T>(job, index, first, last).store_global(output + index);
  FullPack<T> pack;
  pack.fill([&](int i) { return value_at(source_of<T>(job, index + i, find(job, index + i))); });
  pack.store_global(output + index);
}

Job job_of(const Overlay& overlay, const GpuInfo& gpu) {
  // A small job is bound by the latency of one thread.
  constexpr uint32_t kLooseForEachMultiprocessor = 1024;
  const int lanes = kVectorBytes / size_of(overlay.dtype);
  Job job{overlay.output, overlay.under, overlay.block, static_cast<uint32_t>(overlay.count())};
  if (job.count > kLooseForEachMultiprocessor * gpu.multiprocessors) {
    job.whole = job.count / lanes * lanes;
  }
  job.loose_blocks = ceil_div(job.count - job.whole, kThreads);
  job.has_short_rows = overlay.sides[0].size < lanes;
  job.rank = overlay.rank;
  for (int dim = 0; dim < overlay.rank; ++dim) {
    const Overlay::Side& side = overlay.sides[dim];
    job.sides[dim] = {Divisor(side.size), static_cast<int>(side.begin),
                      static_cast<int>(side.end - side.begin),
                      static_cast<uint32_t>(side.block_stride)};
  }
  return job;
}

}  // namespace

void tuned_overlays(std::span<const Overlay> overlays, const Context& context) {
  const int bytes = size_of(overlays.front().dtype);
  Jobs jobs{};
  unsigned blocks = 0;
  for (size_t k = 0; k < overlays.size(); ++k) {
    jobs.of[k] = job_of(overlays[k], context.gpu);
    blocks +=
        jobs.of[k].loose_blocks + ceil_div(jobs.of[k].whole / (kVectorBytes / bytes), kThreads);
    if (k == 0) jobs.first_blocks = blocks;
  }
  const LaunchShape shape{blocks, kThreads};
  if (bytes == 2) return launch<overlay_kernel<uint16_t>>(context, shape, jobs);
  if (bytes == 4) return launch<overlay_kernel<uint32_t>>(context, shape, jobs);
  launch<overlay_kernel<uint64_t>>(context, shape, jobs);
}

}  // namespace tno::rearrange
