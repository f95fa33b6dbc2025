// How the transposing kernel of runs.cuh cuts its matrices into tiles.
#pragma once

#include <algorithm>
#include <bit>
#include <optional>

#include "core/copy/matrices.cuh"
#include "core/divisor.h"
#include "core/full_pack.cuh"

namespace tno::copying {

// Divides numbers below 2^15 in two instructions. By default, every quotient is 0.
struct SmallDivisor {
  uint32_t multiplier = 0, shift = 0;

  SmallDivisor() = default;
  explicit SmallDivisor(uint32_t value) : shift(15 + std::bit_width(value - 1)) {
    multiplier = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift, value));
  }

  __device__ int quotient(int number) const {
    return static_cast<int>(static_cast<uint32_t>(number) * multiplier >> shift);
  }
};

// Rows and columns are the source's. All else counts elements.
struct Runs {
  Matrices from, to;
  const void* source_end;
  int images, rows, columns;
  int tile_images, tile_rows, tile_columns;
  int halo = 0;  // The rows above a tile that its ragged edge may reach.
  bool one_source_run, one_target_run;
  int pitch;
  int source_packs, target_packs = 0;  // For each run, at most.
  SmallDivisor by_source_packs, by_target_packs, by_rows, by_matrix;
  Divisor by_tiles_down, by_tiles_across;
  Divisor by_line;  // The target's rows come in lines, which need not follow one another.
  uint32_t line_stride;
  int swizzle_shift, swizzle_mask;
  unsigned blocks;
  int shared_bytes;

  // Spreads the packs that a warp reads together over the banks.
  __device__ int swizzled(int byte) const { return byte ^ (byte >> swizzle_shift & swizzle_mask); }
};

// The largest piece, a multiple of `unit`, that cuts `size` into equal ones of about `wanted`.
inline int even_piece(int size, int wanted, int unit) {
  const int pieces = ceil_div(size, std::max(wanted / unit, 1) * unit);
  return round_up(ceil_div(size, pieces), unit);
}

// Sets the tile's size, to about `elements`. False if tiles would be too small to be worth a block.
template <class From, class To>
bool choose_tile(Runs& job, int elements) {
  constexpr int kFromLanes = Vector<From>::kSize, kToLanes = Vector<To>::kSize;
  constexpr int kShortestRun = 128 / sizeof(From), kUsualRows = 64, kFewElements = 1024;
  const int sector = kSectorBytes / static_cast<int>(sizeof(To));
  const int64_t matrix = int64_t{job.rows} * job.columns;
  const bool dense_source = job.from.row_stride == job.columns;
  const bool dense_target = job.to.row_stride == job.rows && job.line_stride == 0;
  const bool aligned = misalignment(job.to.data, sizeof(To), kSectorBytes) == 0 &&
                       job.to.row_stride % sector == 0 && job.to.image_stride % sector == 0 &&
                       job.line_stride % sector == 0;
  job.tile_images = 1;
  // Whole rows of the target save a halo, which is worth a larger tile.
  job.one_target_run = dense_target && job.rows * int64_t{std::min(job.columns, kShortestRun)} <=
                                           (aligned ? 1 : 2) * elements;
  if (job.one_target_run) {
    job.tile_rows = job.rows;
    // Half a cache line of each row is better than a tile so large that few fit.
    job.tile_columns =
        even_piece(job.columns, std::max(elements / job.rows, kShortestRun / 2), 2 * kFromLanes);
  } else {
    job.halo = aligned ? 0 : sector - 1;
    const int usual_rows = job.rows + job.halo <= 2 * kUsualRows ? job.rows + job.halo : kUsualRows;
    const int usual_columns = std::max(elements / usual_rows, kShortestRun);
    job.tile_columns = job.columns <= 2 * usual_columns
                           ? job.columns
                           : even_piece(job.columns, usual_columns, 2 * kFromLanes);
    const int padded = dense_source ? job.tile_columns : job.tile_columns + 2 * kFromLanes;
    job.tile_rows =
        even_piece(job.rows + job.halo, std::max(elements / padded, 2 * sector), sector);
    job.target_packs = job.tile_rows / kToLanes;
  }
  job.tile_columns = std::min(job.tile_columns, job.columns);
  job.one_source_run = dense_source && job.tile_columns == job.columns;
  if (job.one_source_run && job.one_target_run && job.from.image_stride == matrix &&
      job.to.image_stride == matrix) {
    job.tile_images = static_cast<int>(std::clamp<int64_t>(elements / matrix, 1, job.images));
    return true;
  }
  return (job.images == 1 || matrix >= kFewElements) &&
         (job.one_source_run || job.columns >= kFromLanes) &&
         (job.one_target_run || job.rows >= 4 * kToLanes);
}

// Lays the tile out in shared memory, and returns its bytes.
template <class From, class To>
int lay_out_tile(Runs& job) {
  constexpr int kLanes = Vector<From>::kSize, kBankBits = 7, kPackBits = 4;
  const int rows = job.tile_images * std::min(job.tile_rows + job.halo, job.rows);
  const bool aligned = has_aligned_rows<From>(job.from);
  if (job.one_source_run) {
    job.pitch = job.columns;
    job.source_packs = ceil_div(rows * job.columns + kLanes - 1, kLanes);
  } else {
    const int reach = job.tile_columns + (aligned ? 0 : kLanes - 1);
    job.source_packs = ceil_div(reach, kLanes);
    job.pitch = reach + static_cast<int>((job.from.row_stride - reach) & (kLanes - 1));
  }
  // Neighbouring threads read this far apart. The low bits that this leaves alike pick the bank.
  const int alike = std::countr_zero(job.pitch * sizeof(From) * Vector<To>::kSize);
  job.swizzle_shift = std::max(alike, kBankBits) - kPackBits;
  job.swizzle_mask = ((1 << std::clamp(alike - kPackBits, 0, 3)) - 1) << kPackBits;
  return round_up((rows * job.pitch + 2 * kLanes) * static_cast<int>(sizeof(From)), 1 << kBankBits);
}

template <class From, class To>
std::optional<Runs> plan_runs(const View4& from, const View4& to, const GpuInfo& gpu) {
  constexpr int64_t kLimit = 1 << 30, kTileBytes = 16 << 10, kTilesEach = 8;
  const bool has_lines = to.stride.c == 1 && !as_matrices(to);
  View4 first_line = to;
  if (has_lines) first_line.size.h = 1;
  const std::optional<Matrices> source = as_matrices(from), target = as_matrices(first_line);
  if (!source || !target || source->rows_are_pixels == target->rows_are_pixels) return std::nullopt;
  const int64_t pixels = from.size.h * from.size.w;
  if (std::max({from.size.n, from.size.c, pixels, source->row_stride, target->row_stride,
                has_lines ? to.stride.h : 0}) >= kLimit) {
    return std::nullopt;
  }
  Runs job;
  job.from = *source;
  job.to = *target;
  job.images = static_cast<int>(from.size.n);
  job.rows = static_cast<int>(source->rows_are_pixels ? pixels : from.size.c);
  job.columns = static_cast<int>(source->rows_are_pixels ? from.size.c : pixels);
  job.source_end = static_cast<const From*>(from.data) + (job.images - 1) * source->image_stride +
                   (job.rows - 1) * source->row_stride + job.columns;
  job.by_line = Divisor(has_lines ? to.size.w : job.columns);
  job.line_stride = has_lines ? static_cast<uint32_t>(to.stride.h) : 0;
  // A small job takes small tiles, so that every multiprocessor has some.
  const int64_t share = from.numel() / (kTilesEach * gpu.multiprocessors);
  const int64_t fewest = kThreads * Vector<To>::kSize, most = kTileBytes / sizeof(From);
  const auto elements = static_cast<int>(std::clamp(share, fewest, most));
  if (!choose_tile<From, To>(job, elements)) return std::nullopt;
  job.shared_bytes = lay_out_tile<From, To>(job);

  const int down = ceil_div(job.rows + job.halo, job.tile_rows);
  const int across = ceil_div(job.columns, job.tile_columns);
  job.by_tiles_down = Divisor(down);
  job.by_tiles_across = Divisor(across);
  job.by_source_packs = SmallDivisor(job.source_packs);
  if (job.one_target_run) {
    job.by_rows = SmallDivisor(job.rows);
    if (job.tile_images > 1) job.by_matrix = SmallDivisor(job.rows * job.columns);
  } else {
    job.by_target_packs = SmallDivisor(job.target_packs);
  }
  job.blocks = ceil_div(job.images, job.tile_images) * down * across;
  return job;
}

}  // namespace tno::copying
