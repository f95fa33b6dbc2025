// The rare slice that holds a value too faint to split (mma/split.cuh). A warp that meets one drops
// what the tensor cores made of that slice, and multiplies it again in float32 arithmetic.
#pragma once

#include "mma/split.cuh"
#include "ops/matmul/repack.h"
#include "ops/matmul/tiles/stages.cuh"

namespace tno::matmul::tiles {

// Where a float32 value lies in an operand's slice.
__device__ __forceinline__ int offset_of_value(bool depth_is_contiguous, int line, int k) {
  constexpr int kDepth = slice_depth(Mode::kTf32);
  const int cell = depth_is_contiguous ? line * kDepth + k
                                       : (line / kDepth * kDepth + k) * kDepth + line % kDepth;
  return swizzled<kSliceBytes>(cell * static_cast<int>(sizeof(float)));
}

template <Mode M, int Width>
struct SplitSlice {
  const Params& p;
  const Tile& tile;
  const unsigned char* stage;
  int warp;

  // A thread's values are from its two rows in turn.
  template <int Count>
  __device__ __forceinline__ bool is_faint(const float (&values)[Count]) const {
    FaintValues of_row[2];
#pragma unroll
    for (int i = 0; i < Count; ++i) of_row[i % 2].note(values[i]);
    const int rows = p.rows.lines - tile.row - first_row();
    const int band = lane_index() * kBandRows % Width;
    const bool stayed_whole = word(Width + band, 0) == kUnsplit;
    const bool in_rows = (rows > 0 && of_row[0].seen()) || (rows > 8 && of_row[1].seen());
    return __any_sync(~0U, in_rows || (stayed_whole && tile.column + band < p.columns.lines));
  }

  __device__ __forceinline__ void multiply_plainly(float (&sums)[Width / 2]) const {
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i] = 0;
#pragma unroll 1
    for (int k = 0; k < slice_depth(M); ++k) {
      const float of_rows[2] = {row_value(first_row(), k), row_value(first_row() + 8, k)};
#pragma unroll
      for (int i = 0; i < Width / 2; ++i) {
        sums[i] += of_rows[i / 2 % 2] * column_value(i / 4 * 8, lane_index() % 4 * 2 + i % 2, k);
      }
    }
  }

 private:
  __device__ __forceinline__ int first_row() const { return warp * kWarpRows + lane_index() / 4; }

  __device__ __forceinline__ float row_value(int row, int k) const {
    return *reinterpret_cast<const float*>(stage +
                                           offset_of_value(p.rows.depth_is_contiguous, row, k));
  }

  // The high parts' lines come first, then those of the corrections. The swizzle repeats after 8.
  __device__ __forceinline__ uint32_t word(int first, int offset) const {
    return *reinterpret_cast<const uint32_t*>(stage + kRowOperandBytes + first * kSliceBytes +
                                              offset);
  }

  __device__ __forceinline__ float column_value(int first, int line, int k) const {
    const int offset = offset_of_value(true, line, k);
    const uint32_t correction = word(Width + first, offset);
    return __uint_as_float(word(first, offset)) + (M == Mode::kBf16Corrections
                                                       ? low_part_of<Side::kColumns>(correction)
                                                       : __uint_as_float(correction));
  }
};

}  // namespace tno::matmul::tiles
