// The thin pixels under a tile of the wide image, kept in shared memory, from which each lane picks
// its own patch values. Patches are never written out.
#pragma once

#include <algorithm>
#include <cstdint>

#include "ops/conv2d/thin/odometer.h"
#include "ops/conv2d/thin/operand.cuh"
#include "ops/conv2d/thin/pass.h"

namespace tno::conv2d::thin {

constexpr int kTileWarps = 8;
constexpr int kTileThreads = kTileWarps * kLanes;
constexpr int kTileBlocksPerMultiprocessor = 2;
constexpr int kTileColumns = 16;

// Tiles count the convolution's pixels, before any pool. The digits are column and row.
using TileOdometer = Odometer<2>;
using Tile = TileOdometer::Reading;

inline TileOdometer tiles_of(const Pass& pass, int tile_rows) {
  const int window = pass.fusion.pool ? 2 : 1;
  return {{Divisor(ceil_div(pass.wide.size.w * window, kTileColumns)),
           Divisor(ceil_div(pass.wide.size.h * window, tile_rows))},
          {}};
}

inline int blocks_per_wave(const GpuInfo& gpu) {
  return gpu.multiprocessors * kTileBlocksPerMultiprocessor;
}

// A block keeps some of the channels and walks over the tiles. How many can walk at once?
inline int64_t walkers_per_wave(int slices, int64_t tiles, const GpuInfo& gpu) {
  return std::clamp<int64_t>(blocks_per_wave(gpu) / slices, 1, tiles);
}

// One float32 plane for each thin channel, then a stretch of `filler` for the terms past the end of
// the patch: a real pixel times a zero weight would turn an infinity into NaN.
//
// Boxed serves an upsample: the thin image is twice the size of the wide one, and each cell holds
// the sum of the 2 x 2 pixels that start there. Pitch decides which reads share a bank.
template <class T, int TileRows, int Pitch, bool Boxed>
class Halo {
  static constexpr int kScale = Boxed ? 2 : 1;
  static constexpr int kOverlap = 4;  // A 5x5 kernel's; a 3x3 one leaves half of it unread.
  static constexpr int kRows = kScale * TileRows + kOverlap;
  static constexpr int kColumns = kScale * kTileColumns + kOverlap;
  // A thread looks after one column, and in it one row of each sweep.
  static constexpr int kSweeps = ceil_div(kRows, kTileThreads / kColumns);
  static constexpr int kSweepRows = kRows / kSweeps;
  // In its banks, a plane starts where a fourth row of taps would.
  static constexpr int kPlane = round_up(kRows * Pitch, kLanes) + 3 * Pitch % kLanes;
  static constexpr int kFillerCells = kScale * (Pitch + kTileColumns);
  static_assert(kSweeps * kSweepRows == kRows && Pitch > kColumns && kFillerCells <= kTileThreads);

 public:
  static int bytes(const Pass& pass) {
    return round_up((filler_start(pass) + kFillerCells) * int{sizeof(float)}, kVectorBytes);
  }

  __device__ __forceinline__ Halo(const Pass& pass, void* shared, float filler)
      : pass_(pass),
        cells_(static_cast<float*>(shared)),
        row_(static_cast<int>(threadIdx.x / kColumns)),
        column_(static_cast<int>(threadIdx.x % kColumns)) {
    if (threadIdx.x < kFillerCells) cells_[filler_start(pass) + threadIdx.x] = filler;
  }

  // Starts this thread's loads for a tile.
  __device__ __forceinline__ void request(const Tile& tile) {
    const View4& thin = pass_.thin;
    const int x = tile.digit[0] * kScale * kTileColumns - pass_.pad_left + column_;
    const int y = tile.digit[1] * kScale * TileRows - pass_.pad_top + row_;
    const int64_t height = is_below(x, thin.size.w) ? thin.size.h : 0;
    const int64_t first = thin.offset(tile.image, 0, y, x);
    with_raw_data(thin, [&](const auto* data) {
      data += first;
      for_each_channel([&](int channel) {
        fetches_[channel].start(data, kSweepRows * thin.stride.h, [&](int sweep) {
          return is_below(y + sweep * kSweepRows, height);
        });
        data += thin.stride.c;
      });
    });
  }

  // Stores the requested tile. The caller puts a block barrier before and after.
  __device__ __forceinline__ void deposit() {
    deposit([](int, int, float) {});
  }

  // Also adds up each channel. Tiles overlap; a shared pixel counts in the first one that holds it.
  __device__ __forceinline__ void deposit(const Tile& tile, float (&totals)[kMaxThinChannels]) {
    const bool new_column = column_ >= kOverlap || tile.digit[0] == 0;
    const bool new_row = row_ >= kOverlap || tile.digit[1] == 0;
    deposit([&](int channel, int sweep, float value) {
      if (new_column && (new_row || sweep > 0)) totals[channel] += value;
    });
  }

  // The byte at which a term of the tile's first patch lies.
  __device__ __forceinline__ int locate(int index) const {
    const Term term(index, pass_.kernel);
    const int cell = term.channel * kPlane + term.row * Pitch + term.column;
    return (index < pass_.depth() ? cell : filler_start(pass_)) * int{sizeof(float)};
  }

  // The same term for another pixel. Offsets of up to one row and a tile's width may be added.
  __device__ __forceinline__ const float* term_at(int location, int row, int column) const {
    const int moved = location + offset(row, column) * int{sizeof(float)};
    const int filler = filler_start(pass_) * int{sizeof(float)};
    const auto* bytes = reinterpret_cast<const unsigned char*>(cells_);
    return reinterpret_cast<const float*>(bytes + (moved < filler ? moved : filler));
  }

  static TNO_HOST_DEVICE constexpr int offset(int row, int column) {
    return kScale * (row * Pitch + column);
  }

 private:
  static TNO_HOST_DEVICE int filler_start(const Pass& pass) {
    return static_cast<int>(pass.thin.size.c) * kPlane;
  }

  template <class Body>
  __device__ __forceinline__ void for_each_channel(const Body& body) const {
    if (row_ < kSweepRows) for_each_thin_channel(pass_, body);
  }

  template <class Body>
  __device__ __forceinline__ void for_each_cell(const Body& body) const {
    float* first = cells_ + row_ * Pitch + column_;
    for_each_channel([&](int channel) {
#pragma unroll
      for (int sweep = 0; sweep < kSweeps; ++sweep) {
        body(channel, sweep, first + channel * kPlane + sweep * kSweepRows * Pitch);
      }
    });
  }

  template <class Observe>
  __device__ __forceinline__ void deposit(const Observe& observe) {
    float values[kMaxThinChannels][kSweeps] = {};
    for_each_cell([&](int channel, int sweep, float* cell) {
      const float value = fetches_[channel].value(pass_.thin.dtype, sweep);
      observe(channel, sweep, value);
      values[channel][sweep] = value;
      *cell = Boxed ? value : staged<T>(value);
    });
    if constexpr (Boxed) {
      // The boxes of the last row and column reach outside, and no patch reads them.
      __syncthreads();
      for_each_cell([&](int channel, int sweep, const float* cell) {
        values[channel][sweep] += cell[1] + (cell[Pitch] + cell[Pitch + 1]);
      });
      __syncthreads();
      for_each_cell(
          [&](int channel, int sweep, float* cell) { *cell = staged<T>(values[channel][sweep]); });
    }
  }

  const Pass& pass_;
  float* cells_;
  int row_, column_;
  Fetch<kSweeps> fetches_[kMaxThinChannels];
};

}  // namespace tno::conv2d::thin
