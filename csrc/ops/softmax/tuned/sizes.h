// How much of a job a thread and a block get, in any of the kernels. Measured on an H100.
#pragma once

#include "ops/softmax/tuned/plan.h"

namespace tno::softmax {

constexpr int kKilobyte = 1 << 10;
// Of a block's shared memory. Several blocks on each multiprocessor hide each other's waits.
constexpr int kUsualBytes = 32 * kKilobyte, kLargeBytes = 72 * kKilobyte;
constexpr int kReservedBytes = 8 * kKilobyte;  // For rounding up, and for summaries.

inline int64_t power_at_most(int64_t value) {
  return static_cast<int64_t>(std::bit_floor<uint64_t>(value));
}
inline int64_t power_at_least(int64_t value) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(value));
}

inline int operands_of(const Job& job) { return job.is_backward ? 2 : 1; }
inline int64_t line_bytes(const Job& job) {
  return job.length * size_of(job.dtype) * operands_of(job);
}

inline int summary_bytes(const Job& job) {
  return job.dtype == DType::kFloat64 ? sizeof(Summary<double>) : sizeof(Summary<float>);
}

inline int most_parts_on_chip(const GpuInfo& gpu) {
  return gpu.capability == kHopper ? kMostClusterBlocks : 1;
}

// A small job gives each thread and each block less, so that it reaches all the GPU and ends
// sooner.
inline int64_t elements_per_thread(const Job& job, const GpuInfo& gpu) {
  return power_at_most(job.count() / (int64_t{kMostThreads} * gpu.multiprocessors) | 1);
}

inline int64_t bytes_per_thread(const Job& job, const GpuInfo& gpu, int least, int most) {
  return std::clamp<int64_t>(elements_per_thread(job, gpu) * size_of(job.dtype), least, most);
}

inline int64_t bytes_per_block(const Job& job, const GpuInfo& gpu, int most) {
  const int64_t share = job.lines() * line_bytes(job) / gpu.multiprocessors;
  return std::clamp<int64_t>(power_at_most(share), 4 * kKilobyte, most);
}

inline Split split_for(int64_t bytes, int64_t block_bytes, bool on_chip, const GpuInfo& gpu) {
  const int64_t parts = ceil_div(bytes, block_bytes);
  return {on_chip ? std::min<int64_t>(power_at_least(parts), most_parts_on_chip(gpu)) : parts,
          on_chip};
}

inline int mail_bytes_for(const Job& job, const Split& split, int lines) {
  return split.on_chip && split.parts > 1
             ? lines * static_cast<int>(split.parts) * summary_bytes(job)
             : 0;
}

}  // namespace tno::softmax
