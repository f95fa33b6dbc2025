// How a job is cut into tiles. The sizes were measured on an H100.
#include "ops/softmax/tuned/sizes.h"

namespace tno::softmax {
namespace {

constexpr int kMostTileBytes = 48 * kKilobyte;

int64_t pitch_for(int64_t columns, int64_t stride, int lanes) {
  const int64_t ragged = stride % lanes;
  if (ragged == 0) return columns | lanes;  // An odd number of vectors spreads rows over the banks.
  return columns == stride ? columns : columns + lanes + ragged;
}

Staging staging_for(int rows, int columns, int64_t stride, int lanes) {
  const auto pitch = static_cast<int>(pitch_for(columns, stride, lanes));
  return {stride, pitch, round_up(rows * pitch, lanes) + 2 * lanes,
          columns == stride && pitch == stride};
}

// A number of lines that a block's teams work through with few standing idle.
int64_t whole_rounds(int64_t lines) {
  constexpr int kRound = 128;
  return lines > kRound ? lines / kRound * kRound : power_at_most(lines);
}

// The largest tile that suits the lines.
Tiling cut_tiles(const Job& job, const GpuInfo& gpu) {
  constexpr int kEightBlocksFit = 24 * kKilobyte;
  const int lanes = lanes_of(job), line_columns = kCacheLineBytes / size_of(job.dtype);
  const auto evenly = [&](int64_t most) {
    const int64_t across = ceil_div(job.inner, most);
    return across == 1 ? job.inner : round_up(ceil_div(job.inner, across), lanes);
  };
  const auto least_bytes = [&](int64_t columns) {
    return pitch_for(columns, job.inner, lanes) * line_bytes(job) / most_parts_on_chip(gpu);
  };
  const int most_bytes = gpu.shared_bytes_per_block - kReservedBytes;
  const int64_t fitting =
      whole_rounds(bytes_per_block(job, gpu, kEightBlocksFit) / line_bytes(job));

  // Half a cache line across beats a block that fills a multiprocessor, and reading twice.
  int64_t columns =
      slab_fits_tile(job, gpu) ? job.inner : evenly(std::max<int64_t>(line_columns, fitting));
  const int64_t fewer = evenly(line_columns / 2);
  if (least_bytes(columns) > std::min(kLargeBytes, most_bytes) && least_bytes(fewer) <= most_bytes)
    columns = fewer;

  Split split = split_for(columns * line_bytes(job), bytes_per_block(job, gpu, kMostTileBytes),
                          least_bytes(columns) <= most_bytes, gpu);
  const int64_t rows =
      split.parts == 1 ? job.length : round_up(ceil_div(job.length, split.parts), lanes);
  if (!split.on_chip) split.parts = ceil_div(job.length, rows);
  return {split, static_cast<int>(std::max<int64_t>(fitting / job.inner, 1)),
          static_cast<int>(rows), static_cast<int>(columns)};
}

int team_for(const Job& job, const Tiling& tiling, const GpuInfo& gpu) {
  constexpr int kFewestItems = 8;
  const int64_t items =
      std::clamp<int64_t>(elements_per_thread(job, gpu), kFewestItems,
                          most_held(size_of(job.dtype), job.inner == 1 && job.is_backward));
  int team = team_of_at_least(ceil_div(tiling.rows, items));
  if (tiling.split.on_chip) team = std::max(team, static_cast<int>(tiling.split.parts));
  // Slabs a multiple of 8 apart start in few banks, so few of them may share a warp.
  if (job.inner < kWarp && job.length * job.inner % 8 == 0) {
    const int filling = team_of_at_most(kWarp / tiling.columns);
    team = std::max(team, std::min(filling, team_of_at_least(ceil_div(tiling.rows, kFewestItems))));
  }
  // Teams that meet at a barrier must all run at once.
  const bool at_once = team > kWarp || tiling.split.parts > 1;
  return at_once ? std::min(team, team_of_at_most(kMostThreads / tiling.columns)) : team;
}

}  // namespace

bool slab_fits_tile(const Job& job, const GpuInfo& gpu) {
  return job.inner * line_bytes(job) <= bytes_per_block(job, gpu, kMostTileBytes);
}

Tiling tiling_for(const Job& job, const GpuInfo& gpu) {
  constexpr int kUsualThreads = 256;
  const int lanes = lanes_of(job);
  Tiling tiling = cut_tiles(job, gpu);
  tiling.team = team_for(job, tiling, gpu);
  tiling.advance = tiling.columns;
  // Where tiles are narrow, sharing sectors between blocks costs more than doing a few lines twice.
  const int overlap = 2 * lanes;
  if (job.inner % lanes != 0 && job.inner > 2 * tiling.columns && tiling.columns >= 4 * overlap &&
      tiling.columns <= 8 * overlap) {
    tiling.advance = (tiling.columns - overlap) / overlap * overlap;
  }
  tiling.across = ceil_div(job.inner - tiling.columns, tiling.advance) + 1;

  const bool at_once = tiling.team > kWarp || tiling.split.parts > 1;
  if (at_once)
    tiling.slabs = std::clamp(kUsualThreads / tiling.team / tiling.columns, 1, tiling.slabs);
  const int lines = tiling.slabs * tiling.columns;
  const int64_t enough =
      power_at_most(lines * line_bytes(job) / bytes_per_thread(job, gpu, 32, 128));
  tiling.threads = round_up(lines * tiling.team, kWarp);
  if (!at_once)
    tiling.threads = std::min(
        tiling.threads, static_cast<int>(std::clamp<int64_t>(enough, 2 * kWarp, kUsualThreads)));

  tiling.first = staging_for(tiling.slabs * tiling.rows, tiling.columns, job.inner, lanes);
  if (job.is_backward) tiling.second = tiling.first;
  if (job.is_transposed) tiling.second = staging_for(lines, tiling.rows, job.length, lanes);
  tiling.split.held_bytes = (tiling.first.elements + tiling.second.elements) * size_of(job.dtype);
  tiling.split.mail_bytes = mail_bytes_for(job, tiling.split, tiling.threads / tiling.team);
  return tiling;
}

}  // namespace tno::softmax
