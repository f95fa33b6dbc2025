// What spare warps do with a patch of the output gradient while it is in shared memory: sum it for
// the bias gradient and, in TF32, transpose it for wgmma.
//
// The patch is [row][8 pixels][Width channels]. A lane always meets the same channels, and keeps
// their sums.
#pragma once

#include "core/element.cuh"
#include "mma/descriptor.cuh"
#include "mma/ring.cuh"
#include "mma/split.cuh"
#include "ops/conv2d/wide/kernels.h"
#include "ptx/mma_sync.cuh"

namespace tno::conv2d::wide {

template <class T, int Width, bool Split = false>
class GradientPatch {
 public:
  static constexpr bool kTransposed = std::is_same_v<T, float>;
  static constexpr int kPixelBytes = Width * sizeof(T);
  static constexpr int kRowBytes = kStripWidth * kPixelBytes;
  static constexpr int kSwizzleBytes = kTransposed ? 0 : kPixelBytes;

  __device__ __forceinline__ explicit GradientPatch(bool corrections) : corrections_(corrections) {}

  // Each of the kBiasWarps warps takes a share. Rows before `first_own_row` are halo: another patch
  // counts them.
  __device__ __forceinline__ void visit(unsigned char* patch, int rows, int first_own_row,
                                        int warp) {
    if constexpr (kTransposed) {
      transpose_and_sum(patch, rows, first_own_row, warp);
    } else {
      sum(patch, rows, first_own_row, warp);
    }
  }

  __device__ __forceinline__ void store_sums(float* to) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
#pragma unroll
      for (int distance = kPixelLanes; distance < kWarpThreads; distance *= 2) {
        sums_[i] += __shfl_xor_sync(~0U, sums_[i], distance);
      }
      if (lane_index() < kPixelLanes) to[lane_index() * kLaneChannels + i] = sums_[i];
    }
  }

 private:
  static constexpr int kLaneChannels = Vector<T>::kSize;
  static constexpr int kPixelLanes = Width / kLaneChannels;

  __device__ __forceinline__ void add(const Vector<T>& pixel) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const auto value = static_cast<float>(pixel.values[i]);
      sums_[i] +=
          Split && corrections_ ? low_part_of<Side::kColumns>(__float_as_uint(value)) : value;
    }
  }

  __device__ __forceinline__ void sum(const unsigned char* patch, int rows, int first_own_row,
                                      int warp) {
    const int first =
        first_own_row * kRowBytes + (warp * kWarpThreads + lane_index()) * kVectorBytes;
#pragma unroll 4
    for (int offset = first; offset < rows * kRowBytes;
         offset += Partials::kBiasWarps * kWarpThreads * kVectorBytes) {
      const Vector<T> pixel =
          *reinterpret_cast<const Vector<T>*>(patch + swizzled<kSwizzleBytes>(offset));
      add(pixel);
    }
  }

  // In place, into wgmma's unswizzled K-major layout: [8 columns][pixel parity][column][4 pixels].
  // A lane turns four channels of four pixels. Channel 4 q + j becomes column j * Width / 4 + q,
  // which keeps the stores free of bank conflicts.
  __device__ __forceinline__ void transpose_and_sum(unsigned char* patch, int rows,
                                                    int first_own_row, int warp) {
    constexpr int kWarpRows = kWarpThreads / (2 * kPixelLanes);
    const int quad = lane_index() % kPixelLanes;
    const int parity = lane_index() / kPixelLanes % 2;
    for (int row = warp * kWarpRows + lane_index() / (2 * kPixelLanes); row < rows;
         row += Partials::kBiasWarps * kWarpRows) {
      auto* const vectors = reinterpret_cast<Vector<float>*>(patch + row * kRowBytes);
      Vector<float> pixels[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pixels[i] = vectors[(2 * i + parity) * kPixelLanes + quad];
      __syncwarp();
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        Vector<float> channel;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float value = pixels[i].values[j];
          channel.values[i] = Split ? value : __uint_as_float(round_to_tf32(value));
        }
        const int column = j * kPixelLanes + quad;
        vectors[column / 8 * 16 + parity * 8 + column % 8] = channel;
      }
      if (row < first_own_row) continue;
#pragma unroll
      for (const Vector<float>& pixel : pixels) add(pixel);
    }
  }

  bool corrections_;
  float sums_[kLaneChannels] = {};
};

}  // namespace tno::conv2d::wide
