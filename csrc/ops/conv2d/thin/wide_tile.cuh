// A tile of the wide tensor in shared memory, as correlate reads it. Behind a fused activation or
// pool it holds what the forward pass saved, and the full gradient exists only in registers.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "ops/conv2d/thin/halo.cuh"

namespace tno::conv2d::thin {

enum class WideMode : uint8_t { kPlain, kBoxed, kActivated, kPooled };

constexpr int kWarpChannels = 32;

template <class T, WideMode M>
class WideTile {
  static constexpr bool kPooled = M == WideMode::kPooled;
  static constexpr bool kSaved = kPooled || M == WideMode::kActivated;
  static constexpr int kWindow = kPooled ? 2 : 1;
  static constexpr int kLineBytes = 128;
  static constexpr int kLineVectors = kLineBytes / kVectorBytes;

  // A pixel's record is a line of values, then its saved outputs, then its positions. It is padded
  // so that the four members, which read neighbouring windows, keep to different banks.
  static constexpr int kRecordBytes = kPooled ? 352 : (kSaved ? 272 : 144);

 public:
  static constexpr int kChannels = kLineBytes / sizeof(T);
  static constexpr int kRows = M == WideMode::kActivated ? 8 : 16;

  // Starts this thread's copies. What lies outside the tensor becomes zero.
  __device__ __forceinline__ void request(const Pass& pass, const SavedOutput& saved,
                                          const Tile& tile, int first_channel) {
    constexpr int kSize = Vector<T>::kSize;
    constexpr int kSweepRows = kTileThreads / kLineVectors / kStoredColumns;
    const auto vector = static_cast<int>(threadIdx.x % kLineVectors);
    const auto column = static_cast<int>(threadIdx.x / kLineVectors % kStoredColumns);
    const auto row = static_cast<int>(threadIdx.x / kLineVectors / kStoredColumns);
    const Dims4& size = pass.wide.size;
    const int x = tile.digit[0] * kStoredColumns + column;
    const int y = tile.digit[1] * kStoredRows + row;
    const int channel = first_channel + vector * kSize;
    const int rows_left =
        is_below(x, size.w) && is_below(channel, size.c) ? static_cast<int>(size.h) - y : 0;
    const bool activated = pass.fusion.activation.kind != ActivationKind::kIdentity;
    int64_t at = pixel_offset(size, tile.image, y, x) + channel;
#pragma unroll
    for (int down = 0; down < kStoredRows; down += kSweepRows) {
      unsigned char* record = records_[row + down][column];
      const bool inside = down < rows_left;
      unsigned char* values = record + vector * kVectorBytes;
      copy_async(values, static_cast<const T*>(pass.wide.data) + at, inside);
      if (kSaved && activated) {
        copy_async(values + kLineBytes, static_cast<const T*>(saved.values) + at, inside);
      }
      if constexpr (kPooled) {
        copy_async<kSize>(record + 2 * kLineBytes + vector * kSize, saved.positions + at, inside);
      }
      at += pixel_offset(size, 0, kSweepRows, 0);
    }
  }

  // For each of four channels, the 2 x 2 pixels that start at (row, column), in row order.
  __device__ __forceinline__ void read_window(const Activation& activation, unsigned row,
                                              unsigned column, int channel,
                                              Operand<T> (&operands)[4]) const {
    constexpr int kPixels = kPooled ? 1 : 4;
    const unsigned char* first = records_[row / kWindow][column / kWindow];
    const auto read = [&](int pixel, int line) {
      const int record = (pixel / 2 * kStoredColumns + pixel % 2) * kRecordBytes;
      return *reinterpret_cast<const Run<T, 4>*>(first + record + line + channel * int{sizeof(T)});
    };
    Run<T, 4> stored[kPixels];
#pragma unroll
    for (int pixel = 0; pixel < kPixels; ++pixel) stored[pixel] = read(pixel, 0);

    if constexpr (!kSaved && !kIsTf32<T>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        operands[i] = bits_as<Operand<T>>(Run<T, 4>{
            {stored[0].values[i], stored[1].values[i], stored[2].values[i], stored[3].values[i]}});
      }
    } else {
      float values[4][kPixels];
      with_formula(kSaved ? activation : Activation{}, [&](auto formula) {
#pragma unroll
        for (int pixel = 0; pixel < kPixels; ++pixel) {
          const Run<T, 4> outputs = kSaved ? read(pixel, kLineBytes) : stored[pixel];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            values[i][pixel] =
                staged<T>(formula.gradient(static_cast<float>(stored[pixel].values[i]),
                                           static_cast<float>(outputs.values[i])));
          }
        }
      });
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kPooled) {
          const auto winners = *reinterpret_cast<const uint32_t*>(first + 2 * kLineBytes + channel);
          operands[i] = spread(values[i][0], winners >> (8 * i) & 3);
        } else {
          operands[i] = pack<T>(values[i][0], values[i][1], values[i][2], values[i][3]);
        }
      }
    }
  }

 private:
  static constexpr int kStoredRows = kRows / kWindow;
  static constexpr int kStoredColumns = kTileColumns / kWindow;

  // A window with `value` at its winner, and zeros elsewhere.
  static __device__ __forceinline__ Operand<T> spread(float value, uint32_t winner) {
    if constexpr (kIsTf32<T>) {
      const auto at = [&](uint32_t pixel) { return winner == pixel ? value : 0.0F; };
      return pack<T>(at(0), at(1), at(2), at(3));
    } else {
      return bits_as<Operand<T>>(uint64_t{pack_pair<T>(value, 0)} << (16 * winner));
    }
  }

  alignas(kVectorBytes) unsigned char records_[kStoredRows][kStoredColumns][kRecordBytes];
};

}  // namespace tno::conv2d::thin
