// Stores a 16-bit channels-last tile through shared memory.
//
// From registers, a warp's store reaches four cache lines, and competes with wgmma for the path to
// shared memory. So the tile goes into the stage that held its last pixels, which is large enough
// and of no further use, and the copy engine writes it out and drops what lies outside the image.
#pragma once

#include "core/activation.h"
#include "core/element.cuh"
#include "mma/descriptor.cuh"
#include "mma/ring.cuh"
#include "ops/conv2d/wide/tiling.h"
#include "ptx/store_matrices.cuh"

namespace tno::conv2d::wide {

// Called by a whole warpgroup, with a barrier of its own. Once its first warp returns, the stage is
// free. A warp writes only its first `lines`. The channels are in their own order.
template <class T, int Pixels>
__device__ __forceinline__ void store_box(const float (&sums)[Pixels / 2],
                                          const Activation& activation, int lines,
                                          unsigned char* stage, const CUtensorMap& output,
                                          const int32_t (&corner)[5], int warp, int barrier) {
  constexpr int kLineBytes = kStripWidth * kSliceBytes;
  // One store takes a warp's 16 channels of two lines.
  const int pixel = lane_index() / 16 * kStripWidth + lane_index() % kStripWidth;
  const int vector = warp * 2 + lane_index() / 8 % 2;
  unsigned char* const first =
      stage + swizzled<kSliceBytes>(pixel * kSliceBytes + vector * kVectorBytes);
  named_barrier_sync(barrier, kGroupThreads);
  with_formula(activation, [&](auto f) {
#pragma unroll
    for (int line = 0; line < Pixels / kStripWidth; line += 2) {
      if (line >= lines) break;
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] =
            pack_pair<T>(f.value(sums[4 * line + 2 * i]), f.value(sums[4 * line + 2 * i + 1]));
      }
      store_matrices_transposed(first + line * kLineBytes, pairs);
    }
  });
  fence_async_proxy();
  named_barrier_sync(barrier, kGroupThreads);
  if (warp == 0 && lane_index() == 0) {
    box_store(&output, corner, stage);
    commit_stores();
    await_store_reads<0>();
  }
  __syncwarp();
}

}  // namespace tno::conv2d::wide
