// Transposes a tensor that is too small to repay the set-up of runs.cuh, an element at a time.
//
// Its dimensions fall into two axes: rows that follow the target's order, and columns that follow
// the source's. An element's offset is its row's plus its column's, so each lane works out one of
// each, and a square of them goes through shared memory with no other index arithmetic. Lanes past
// an axis's end repeat its last place, which saves all bounds.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "core/copy/matrices.cuh"
#include "core/divisor.h"
#include "ptx/fetch.cuh"

namespace tno::copying {

constexpr int kSide = 32;

struct Offsets {
  uint32_t from, to;
};

struct Dimension {
  uint32_t size;
  Offsets stride;
};

class Axis {
 public:
  // From the inside out.
  explicit Axis(std::span<const Dimension> dimensions) {
    for (size_t i = 0; i < dimensions.size(); ++i) {
      if (i + 1 < kMostDimensions) sizes_[i] = Divisor(dimensions[i].size);
      strides_[i] = dimensions[i].stride;
      length_ *= dimensions[i].size;
    }
  }

  uint32_t squares() const { return ceil_div(length_, kSide); }

  __device__ __forceinline__ Offsets locate(uint32_t place) const {
    place = min(place, length_ - 1);
    Offsets offsets{};
#pragma unroll
    for (int i = 0; i < kMostDimensions; ++i) {
      const uint32_t digit = i + 1 < kMostDimensions ? sizes_[i].split(place) : place;
      offsets = {offsets.from + digit * strides_[i].from, offsets.to + digit * strides_[i].to};
    }
    return offsets;
  }

 private:
  static constexpr int kMostDimensions = 3;

  Divisor sizes_[kMostDimensions - 1];
  Offsets strides_[kMostDimensions] = {};
  uint32_t length_ = 1;
};

struct Squares {
  const void* from;
  void* to;
  Axis rows, columns;
  Divisor by_down;
  uint32_t blocks, first_wave;
};

template <class From, class To, int kWarps>
__global__ void __launch_bounds__(kWarps* kSide)
    copy_squares_kernel(const __grid_constant__ Squares job) {
  constexpr int kTurns = kSide / kWarps, kQuad = Vector<uint32_t>::kSize;
  struct alignas(Compute<To>) Slot {
    To value;
  };
  __shared__ Slot square[kSide][kSide + 1];
  __shared__ Vector<uint32_t> row_sources[kSide / kQuad], column_targets[kSide / kQuad];
  const unsigned lane = threadIdx.x % kSide, warp = threadIdx.x / kSide, first = warp * kTurns;
  uint32_t across = blockIdx.x;
  const uint32_t down = job.by_down.split(across);
  const Offsets row = job.rows.locate(down * kSide + lane);
  const Offsets column = job.columns.locate(across * kSide + lane);
  // A warp writes just those entries that it reads.
  if (lane / kTurns == warp) {
    row_sources[lane / kQuad].values[lane % kQuad] = row.from;
    column_targets[lane / kQuad].values[lane % kQuad] = column.to;
  }
  __syncwarp();
  const auto offset_in = [&](const Vector<uint32_t>* table, int turn) {
    return table[warp * (kTurns / kQuad) + turn / kQuad].values[turn % kQuad];
  };
  const auto source = [&](int turn) {
    return static_cast<const From*>(job.from) + (column.from + offset_in(row_sources, turn));
  };
  if (blockIdx.x < job.first_wave) {
#pragma unroll
    for (int i = 0; i < kTurns; ++i) prefetch_before_await(source(i));
  }
  await_previous_kernel();
  release_next_kernel();

  From loaded[kTurns];
#pragma unroll
  for (int i = 0; i < kTurns; ++i) loaded[i] = *source(i);
#pragma unroll
  for (int i = 0; i < kTurns; ++i) square[first + i][lane].value = convert<To>(loaded[i]);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTurns; ++i) {
    static_cast<To*>(job.to)[row.to + offset_in(column_targets, i)] = square[lane][first + i].value;
  }
}

// The limits are measured on an H100. They count elements for each multiprocessor, with the
// squares' empty places.
inline bool suits_squares(const View4& from, const View4& to, int64_t places, int64_t source_run,
                          const GpuInfo& gpu) {
  constexpr int64_t kTiny = 3 << 10, kSmall = 34 << 10;
  if (places <= kTiny * gpu.multiprocessors) return true;
  if (5 * places > 9 * from.numel() || source_run * size_of(from.dtype) < kVectorBytes)
    return false;
  // Runs take no float64, and are slow to write many short lines.
  const bool has_short_lines =
      !as_matrices(to) && to.size.c * size_of(to.dtype) % kSectorBytes != 0;
  return from.dtype == DType::kFloat64 ||
         places <= kSmall * (has_short_lines ? 3 : 1) * gpu.multiprocessors;
}

// Nothing for a copy that transposes nothing, whose offsets need more than 31 bits, or that
// another kernel does faster.
inline std::optional<Squares> plan_squares(const View4& from, const View4& to, const GpuInfo& gpu) {
  std::array<Dimension, 4> storage{};
  size_t rank = 0;
  for (const auto axis : {&Dims4::n, &Dims4::c, &Dims4::h, &Dims4::w}) {
    const int64_t size = from.size.*axis;
    if (size == 1) continue;
    const auto [least, most] = std::minmax(from.stride.*axis, to.stride.*axis);
    if (least <= 0 || size * most > INT32_MAX / 4) return std::nullopt;
    storage[rank++] = {
        static_cast<uint32_t>(size),
        {static_cast<uint32_t>(from.stride.*axis), static_cast<uint32_t>(to.stride.*axis)}};
  }
  const std::span<Dimension> dimensions(storage.data(), rank);
  const auto in_source = [](const Dimension& dimension) { return dimension.stride.from; };
  std::ranges::sort(dimensions, {}, [](const Dimension& dimension) { return dimension.stride.to; });
  const size_t inner = std::ranges::min_element(dimensions, {}, in_source) - dimensions.begin();
  if (inner == 0) return std::nullopt;
  std::ranges::sort(dimensions.subspan(inner), {}, in_source);
  const Axis rows(dimensions.first(inner)), columns(dimensions.subspan(inner));
  const uint32_t blocks = rows.squares() * columns.squares();
  if (!suits_squares(from, to, int64_t{blocks} * kSide * kSide, dimensions[inner].size, gpu))
    return std::nullopt;
  constexpr int kFirstBlocks = 8;
  return Squares{from.data,
                 to.data,
                 rows,
                 columns,
                 Divisor(rows.squares()),
                 blocks,
                 static_cast<uint32_t>(kFirstBlocks * gpu.multiprocessors)};
}

template <class From, class To>
bool try_copy_squares(const View4& from, const View4& to, const Context& context) {
  const std::optional<Squares> job = plan_squares(from, to, context.gpu);
  if (!job) return false;
  // A thread should have 16 bytes in flight.
  constexpr int kWarps = sizeof(From) == 2 ? 4 : 8;
  launch<copy_squares_kernel<From, To, kWarps>>(context, {job->blocks, kWarps * kSide}, *job);
  return true;
}

}  // namespace tno::copying
