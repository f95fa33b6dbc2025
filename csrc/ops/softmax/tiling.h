// How the tuned softmax cuts its arrays into tiles that fit in shared memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "ops/softmax/formula.h"

namespace tno::softmax {

constexpr int kMostThreads = 512;
constexpr int kMostClusterBlocks = 8;
// A tile of a strided dimension is at least this many lines wide, so that its rows fill sectors.
constexpr int kFewestColumns = 32;

// A tile is [slabs][rows][columns] of [outer][length][inner]. Only whole slabs share a tile.
struct Tiling {
  int slabs, rows, columns;
  int64_t parts;   // Tiles along a line.
  int64_t across;  // Tiles side by side.
  int64_t tiles;
  bool on_chip;  // A line's parts are one cluster, or it has only one.

  // Elements from one row to the next in shared memory. It keeps each element's place within its
  // 16-byte vector, so that whole vectors can be moved at any size.
  int pitch;
  int operand_elements;  // The room for one operand's tile.
  int shared_bytes;

  int threads;
  int threads_per_line;  // A power of two.
  bool reads_vectors;    // Lines are made of whole vectors.
};

// Whether a tile's rows follow each other with no gap, in both memories.
TNO_HOST_DEVICE bool is_one_run(const Job& job, const Tiling& tiling) {
  return tiling.columns == job.inner && tiling.pitch == job.inner;
}

inline int pitch_for(int columns, int64_t inner, int lanes) {
  const int ragged = static_cast<int>(inner % lanes);
  if (ragged == 0) return columns | lanes;  // An odd number of vectors spreads rows over the banks.
  return columns == inner ? columns : columns + lanes + ragged;
}

// Only the number of tiles depends on `outer`, so a line gets the same bits in any batch.
inline Tiling tiling_for(const Job& job, const GpuInfo& gpu) {
  // Several blocks on each multiprocessor hide each other's waits. Larger tiles leave room for few,
  // which then need more threads.
  constexpr int kUsualBytes = 32 << 10, kLargeBytes = 72 << 10;
  constexpr int kReservedBytes = 2 << 10;
  constexpr int kHopper = 90;
  const int lanes = kVectorBytes / size_of(job.dtype);
  const int element_bytes = size_of(job.dtype) * (job.is_backward ? 2 : 1);
  const auto fitting = [&](int64_t elements) {
    return static_cast<int64_t>(std::bit_floor<uint64_t>(kUsualBytes / element_bytes / elements));
  };

  Tiling tiling{};
  tiling.across = ceil_div(job.inner, std::max<int64_t>(fitting(job.length), kFewestColumns));
  const bool whole_rows = tiling.across == 1;
  tiling.columns = static_cast<int>(
      whole_rows ? job.inner : round_up(ceil_div(job.inner, tiling.across), lanes));
  tiling.across = ceil_div(job.inner, tiling.columns);
  tiling.pitch = pitch_for(tiling.columns, job.inner, lanes);
  tiling.slabs =
      static_cast<int>(whole_rows ? std::max<int64_t>(fitting(job.length * job.inner), 1) : 1);

  const auto rows_for = [&](int64_t parts) {
    return parts == 1 ? job.length : round_up(ceil_div(job.length, parts), lanes);
  };
  const auto room_for = [&](int64_t parts) {
    return round_up(tiling.slabs * rows_for(parts) * tiling.pitch, lanes) + 2 * lanes;
  };
  const int64_t needed = ceil_div(job.length * tiling.columns * element_bytes, kUsualBytes);
  tiling.parts = std::min<int64_t>(std::bit_ceil<uint64_t>(needed),
                                   gpu.capability == kHopper ? kMostClusterBlocks : 1);
  tiling.on_chip =
      room_for(tiling.parts) * element_bytes <= gpu.shared_bytes_per_block - kReservedBytes;
  if (!tiling.on_chip) tiling.parts = ceil_div(job.length, rows_for(needed));
  tiling.rows = static_cast<int>(rows_for(tiling.parts));
  tiling.operand_elements = static_cast<int>(room_for(tiling.parts));
  tiling.shared_bytes = tiling.operand_elements * element_bytes;
  tiling.tiles = ceil_div(job.outer, tiling.slabs) * tiling.across * tiling.parts;

  tiling.threads = tiling.shared_bytes > kLargeBytes ? kMostThreads : kMostThreads / 2;
  const auto lines = std::bit_ceil<uint32_t>(tiling.slabs * tiling.columns);
  tiling.threads_per_line = std::max<int>(tiling.threads / lines, 1);
  tiling.reads_vectors = job.inner == 1 && job.length % lanes == 0;
  if (tiling.reads_vectors) {
    // Lines a power of two apart start in the same bank, so fewer of them may share a warp.
    const int64_t vectors = job.length / lanes;
    const int period = static_cast<int>(std::min<int64_t>(vectors & -vectors, 8));
    tiling.threads_per_line = std::max(tiling.threads_per_line, period / 2);
  }
  return tiling;
}

}  // namespace tno::softmax
