// From a warp's 16 rows of sums to global memory.
//
// The L2 cache takes writes by the sector, so they pass through boxes of shared memory that make
// whole rows of them. Where the output is aligned, the copy engine empties the boxes while the next
// tile is multiplied.
#pragma once

#include "core/element.cuh"
#include "ops/matmul/tiles/pipeline.cuh"

namespace tno::matmul::tiles {

class Outbox {
 public:
  __device__ __forceinline__ Outbox(const Params& p, int warp) : p_(p), warp_(warp) {}

  template <class T, int Width>
  __device__ __forceinline__ void store(const float (&sums)[Width / 2], const Tile& tile) {
    constexpr int kColumns = kSliceBytes / sizeof(T);
    const Dims4 corner = corner_of(tile);
#pragma unroll
    for (int first = 0; first < Width; first += kColumns) {
      if (corner.h >= p_.output.size.h || corner.w + first >= p_.output.size.w) return;
      unsigned char* const box = next_box();
#pragma unroll
      for (int pair = 0; pair < kColumns / 4; ++pair) {
        const int row = pair % 2 * 8 + lane_index() / 4,
                  column = pair / 2 * 8 + lane_index() % 4 * 2;
        const float* const two = sums + first / 2 + 2 * pair;
        store_pair(cell<T>(box, row, column), two[0], two[1]);
      }
      send<T>(box, {corner.n, corner.c, corner.h, corner.w + first});
    }
  }

  // With the rows contiguous, eight lanes fill a sector straight from their registers.
  template <int Width>
  __device__ __forceinline__ void store_transposed(const float (&sums)[Width / 2],
                                                   const Tile& tile) const {
    const View4& output = p_.output;
    const Dims4 corner = corner_of(tile);
    const int64_t row = corner.h + lane_index() / 4, column = corner.w + lane_index() % 4 * 2;
    const int rows_left = static_cast<int>(output.size.h - row);
    const int columns_left = static_cast<int>(output.size.w - column);
    float* to = &output.at<float>(corner.n, corner.c, row, column);
#pragma unroll
    for (int first = 0; first < Width; first += 8, to += 8 * output.stride.w) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool inside = i / 2 * 8 < rows_left && first + i % 2 < columns_left;
        if (inside) to[i % 2 * output.stride.w + i / 2 * 8] = sums[first / 2 + i];
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void drain() const {
    if (lane_index() == 0) await_store_reads<0>();
  }

 private:
  __device__ __forceinline__ Dims4 corner_of(const Tile& tile) const {
    return {tile.output_n, tile.c, tile.row + warp_ * kWarpRows, tile.column};
  }

  template <class T>
  __device__ __forceinline__ static T* cell(unsigned char* box, int row, int column) {
    const int offset = row * kSliceBytes + column * static_cast<int>(sizeof(T));
    return reinterpret_cast<T*>(box + swizzled<kSliceBytes>(offset));
  }

  __device__ __forceinline__ unsigned char* next_box() {
    if (lane_index() == 0) await_store_reads<kBoxesPerWarp - 1>();
    __syncwarp();
    return dynamic_shared_memory() + (warp_ * kBoxesPerWarp + sent_++ % kBoxesPerWarp) * kBoxBytes;
  }

  template <class T>
  __device__ __forceinline__ void send(unsigned char* box, const Dims4& at) const {
    if (p_.output_is_mapped) {
      fence_async_proxy();
      __syncwarp();
      if (lane_index() != 0) return;
      const auto narrowed = [](int64_t index) { return static_cast<int32_t>(index); };
      box_store(&p_.output_map, {narrowed(at.w), narrowed(at.h), narrowed(at.c), narrowed(at.n)},
                box);
      return commit_stores();
    }
    __syncwarp();
    const View4& output = p_.output;
    const int rows = min(kWarpRows, static_cast<int>(output.size.h - at.h));
    const int columns = static_cast<int>(output.size.w - at.w);
    T* to = &output.at<T>(at.n, at.c, at.h, at.w);
#pragma unroll 4
    for (int row = 0; row < rows; ++row, to += output.stride.h) {
#pragma unroll
      for (int first = 0; first * sizeof(T) < kSliceBytes; first += kWarpThreads) {
        const int column = first + lane_index();
        const T value = *cell<T>(box, row, column);
        if (column < columns) to[column] = value;
      }
    }
  }

  const Params& p_;
  int warp_;
  unsigned sent_ = 0;
};

}  // namespace tno::matmul::tiles
