// What spare warps do with a patch of the output gradient while it is in shared memory: sum it for
// the bias gradient and, in TF32, transpose it for wgmma.
//
// The patch is [row][8 pixels][Width channels]. In 16 bits a row of a box is at most 64 channels,
// so each such block of a wider patch has a box of its own. A lane always meets the same channels,
// and keeps their sums.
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
  static constexpr int kBlockWidth = Width < kTileChannels ? Width : kTileChannels;
  static constexpr int kBlocks = Width / kBlockWidth;
  static constexpr int kBoxWidth = kTransposed ? Width : kBlockWidth;
  static constexpr int kPixelBytes = kBoxWidth * sizeof(T);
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

  __device__ __forceinline__ void store_sums(float* to, int blocks_inside) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      if (block >= blocks_inside) break;
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        float total = sums_[block][i];
#pragma unroll
        for (int distance = kPixelLanes; distance < kWarpThreads; distance *= 2) {
          total += __shfl_xor_sync(~0U, total, distance);
        }
        if (lane_index() >= kPixelLanes) continue;
        to[block * kBlockWidth + lane_index() * kLaneChannels + i] = total;
      }
    }
  }

 private:
  static constexpr int kLaneChannels = Vector<T>::kSize;
  static constexpr int kPixelLanes = kBlockWidth / kLaneChannels;

  __device__ __forceinline__ void add(int block, const Vector<T>& pixel) {
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      const auto value = static_cast<float>(pixel.values[i]);
      sums_[block][i] +=
          Split && corrections_ ? low_part_of<Side::kColumns>(__float_as_uint(value)) : value;
    }
  }

  __device__ __forceinline__ void sum(const unsigned char* patch, int rows, int first_own_row,
                                      int warp) {
    const int first =
        first_own_row * kRowBytes + (warp * kWarpThreads + lane_index()) * kVectorBytes;
    // Beside wgmma every trip to shared memory is slow, so a small patch takes only one.
    constexpr int kLoads = 6, kSweeps = kLoads / kBlocks;
    constexpr int kSweepBytes = Partials::kBiasWarps * kWarpThreads * kVectorBytes;
    const int bytes = rows * kRowBytes;
#pragma unroll 1
    for (int start = first; start < bytes; start += kSweeps * kSweepBytes) {
      uint4 loaded[kLoads] = {};
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        const int offset = start + i / kBlocks * kSweepBytes;
        if (offset >= bytes) continue;
        loaded[i] = *reinterpret_cast<const uint4*>(patch + i % kBlocks * bytes +
                                                    swizzled<kSwizzleBytes>(offset));
      }
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        Vector<T> pixel;
        memcpy(static_cast<void*>(&pixel), &loaded[i], sizeof pixel);
        add(i % kBlocks, pixel);
      }
    }
  }

  // In place, into wgmma's unswizzled K-major layout: [8 columns][pixel parity][column][4 pixels].
  // A lane turns four channels of four pixels. Channel 4 q + j of a block becomes its column
  // j * kBlockWidth / 4 + q, which keeps the stores free of bank conflicts.
  __device__ __forceinline__ void transpose_and_sum(unsigned char* patch, int rows,
                                                    int first_own_row, int warp) {
    constexpr int kWarpRows = kWarpThreads / (2 * kPixelLanes);
    const int quad = lane_index() % kPixelLanes;
    const int parity = lane_index() / kPixelLanes % 2;
    for (int row = warp * kWarpRows + lane_index() / (2 * kPixelLanes); row < rows;
         row += Partials::kBiasWarps * kWarpRows) {
      auto* const vectors = reinterpret_cast<Vector<float>*>(patch + row * kRowBytes);
      Vector<float> pixels[kBlocks][4];
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        const int block = i / 4, pixel = i % 4 * 2 + parity;
        pixels[block][i % 4] = vectors[(pixel * kBlocks + block) * kPixelLanes + quad];
      }
      __syncwarp();
#pragma unroll
      for (int j = 0; j < 4 * kBlocks; ++j) {
        Vector<float> channel;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float value = pixels[j / 4][i].values[j % 4];
          channel.values[i] = Split ? value : __uint_as_float(round_to_tf32(value));
        }
        const int column = j * kPixelLanes + quad;
        vectors[column / 8 * 16 + parity * 8 + column % 8] = channel;
      }
      if (row < first_own_row) continue;
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) add(i / 4, pixels[i / 4][i % 4]);
    }
  }

  bool corrections_;
  float sums_[kBlocks][kLaneChannels] = {};
};

}  // namespace tno::conv2d::wide
