// A tile of the wide tensor in shared memory, as correlate reads it. Behind a fused activation or
// pool it also holds what the forward pass saved. A pool's full gradient exists only in registers.
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "ops/conv2d/thin/halo.cuh"

namespace tno::conv2d::thin {

enum class WideMode : uint8_t { kPlain, kBoxed, kActivated, kPooled, kPlanar };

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
    const auto [vector, column, row] = my_spot();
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

  // Carries the values that this thread copied back through the activation, once they have landed.
  __device__ __forceinline__ void undo(const Activation& activation) {
    if (!kSaved || activation.kind == ActivationKind::kIdentity) return;
    const Spot spot = my_spot();
    with_formula(activation, [&](auto formula) {
#pragma unroll
      for (int down = 0; down < kStoredRows; down += kSweepRows) {
        auto* mine = reinterpret_cast<Vector<T>*>(records_[spot.row + down][spot.column]);
        const Vector<T> gradients = mine[spot.vector];
        const Vector<T> outputs = mine[spot.vector + kLineVectors];
        *reinterpret_cast<Run<uint32_t, 4>*>(mine + spot.vector) =
            carry_back(formula, gradients, outputs);
      }
    });
  }

  // For each of four channels, the 2 x 2 pixels that start at (row, column), in row order.
  __device__ __forceinline__ void read_window(unsigned row, unsigned column, int channel,
                                              Operand<T> (&operands)[4]) const {
    constexpr int kPixels = kPooled ? 1 : 4;
    const unsigned char* first = records_[row / kWindow][column / kWindow];
    Run<T, 4> stored[kPixels];
#pragma unroll
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      const unsigned char* record = first + (pixel / 2 * kStoredColumns + pixel % 2) * kRecordBytes;
      stored[pixel] = *reinterpret_cast<const Run<T, 4>*>(record + channel * int{sizeof(T)});
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Run<T, kPixels> window;
#pragma unroll
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        window.values[pixel] = stored[pixel].values[i];
        if constexpr (kIsFloat32<T>) window.values[pixel] = staged<T>(window.values[pixel]);
      }
      if constexpr (kPooled) {
        const auto winners = *reinterpret_cast<const uint32_t*>(first + 2 * kLineBytes + channel);
        operands[i] = spread(window.values[0], winners >> (8 * i) & 3);
      } else {
        operands[i] = bits_as<Operand<T>>(window);
      }
    }
  }

 private:
  static constexpr int kSize = Vector<T>::kSize;
  static constexpr int kStoredRows = kRows / kWindow;
  static constexpr int kStoredColumns = kTileColumns / kWindow;
  static constexpr int kSweepRows = kTileThreads / kLineVectors / kStoredColumns;

  // A thread looks after one vector of one column, in one row of each sweep.
  struct Spot {
    int vector, column, row;
  };

  static __device__ __forceinline__ Spot my_spot() {
    const unsigned pixel = threadIdx.x / kLineVectors;
    return {static_cast<int>(threadIdx.x % kLineVectors), static_cast<int>(pixel % kStoredColumns),
            static_cast<int>(pixel / kStoredColumns)};
  }

  // A window with `value` at its winner, and zeros elsewhere.
  static __device__ __forceinline__ Operand<T> spread(T value, uint32_t winner) {
    if constexpr (kIsFloat32<T>) {
      const auto at = [&](uint32_t pixel) { return winner == pixel ? value : T{}; };
      return pack<T>(at(0), at(1), at(2), at(3));
    } else {
      return bits_as<Operand<T>>(uint64_t{bits_as<uint16_t>(value)} << (16 * winner));
    }
  }

  alignas(kVectorBytes) unsigned char records_[kStoredRows][kStoredColumns][kRecordBytes];
};

}  // namespace tno::conv2d::thin
