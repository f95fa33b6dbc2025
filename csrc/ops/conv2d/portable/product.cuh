// The tiles of the portable convolutions.
#pragma once

#include "core/launch.cuh"
#include "mma/warp_product.cuh"
#include "ops/conv2d/portable/kernels.h"
#include "ops/conv2d/portable/tiling.h"

namespace tno::conv2d::portable {

using namespace warp_product;

__device__ __forceinline__ const uint4* chunk_at(const void* data, uint32_t index) {
  return static_cast<const uint4*>(data) + index;
}

template <class T, bool Strict, int Columns>
struct Tile : BlockTile<T, Strict, kRows, Columns, (Columns >= 64 ? 2 : 1), kStages> {
  static constexpr int kBlocksAtOnce = blocks_at_once(Columns, Strict);
};

// Where a chunk lies in an operand whose lines run across the depth rather than along it.
template <class T, int ChunksPerLine>
__device__ __forceinline__ int turned_at(int depth, int chunk) {
  return swizzled<ChunksPerLine, kIsFloat32<T> ? 2 : 1>(depth, chunk);
}

// One entry of the fragments from such an operand: 16 rows or columns from `first` on. ldmatrix
// turns only 16-bit values, so in float32 a lane reads two neighbours, which stand for two 8 apart.
template <class T, int ChunksPerLine, bool IsRows>
__device__ __forceinline__ void load_turned(uint32_t (&entry)[4], const unsigned char* operand,
                                            int slice, int first) {
  constexpr int kLineBytes = ChunksPerLine * kVectorBytes,
                kSliceLines = kDepthBytes / sizeof(T) / kSlices;
  const int lane = static_cast<int>(threadIdx.x % kWarp), chunk = first / Vector<T>::kSize;
  operand += slice * kSliceLines * kLineBytes;
  if constexpr (kIsFloat32<T>) {
    operand += turned_at<T, ChunksPerLine>(lane % 4, chunk + lane / 8) + lane / 4 % 2 * 8;
    const uint2 near = *reinterpret_cast<const uint2*>(operand);
    const uint2 far = *reinterpret_cast<const uint2*>(operand + 4 * kLineBytes);
    entry[0] = near.x;
    entry[1] = IsRows ? near.y : far.x;
    entry[2] = IsRows ? far.x : near.y;
    entry[3] = far.y;
  } else {
    const int depth = IsRows ? lane % 8 + lane / 16 * 8 : lane % 16;
    const int half = IsRows ? lane / 8 % 2 : lane / 16;
    load_matrices<true>(entry, operand + turned_at<T, ChunksPerLine>(depth, chunk + half));
  }
}

template <class Tile, bool TurnedRows>
__device__ __forceinline__ Fragments<Tile> load_fragments(const unsigned char* stage, int slice) {
  using T = typename Tile::Element;
  constexpr int kEntryBytes = 16 * kDepthBytes;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const unsigned char* rows =
      stage + swizzled<kChunksPerLine>(Tile::first_row() + lane % 16, 2 * slice + lane / 16);
  const unsigned char* columns =
      stage + Tile::kRowBytes +
      swizzled<kChunksPerLine>(Tile::first_column() + lane % 8 + lane / 16 * 8,
                               2 * slice + lane / 8 % 2);
  Fragments<Tile> fragments;
#pragma unroll
  for (int m = 0; m < Tile::kDown; ++m) {
    if constexpr (TurnedRows) {
      load_turned<T, kRows / Vector<T>::kSize, true>(fragments.rows[m], stage, slice,
                                                     Tile::first_row() + 16 * m);
    } else {
      load_matrices(fragments.rows[m], rows + m * kEntryBytes);
    }
  }
#pragma unroll
  for (int n = 0; n < Tile::kAcross; ++n) {
    load_matrices(fragments.columns[n], columns + n * kEntryBytes);
  }
  return fragments;
}

// Calls body(piece), as an integral constant.
template <class T, class Body>
__device__ __forceinline__ void with_piece(int piece, const Body& body) {
  constexpr int kMost = Vector<T>::kSize;
  if (piece == kMost) return body(std::integral_constant<int, kMost>{});
  if (piece == kMost / 2) return body(std::integral_constant<int, kMost / 2>{});
  body(std::integral_constant<int, kMost / 4>{});
}

// Calls body(Tile{}).
template <class Body>
void with_tile(DType dtype, bool strict, int columns, const Body& body) {
  const auto with_columns = [&]<class T, bool Strict>() {
    if (columns == 16) return body(Tile<T, Strict, 16>{});
    if (columns == 32) return body(Tile<T, Strict, 32>{});
    if (columns == 64) return body(Tile<T, Strict, 64>{});
    if constexpr (!Strict) body(Tile<T, Strict, 128>{});
  };
  if (strict) return with_columns.template operator()<float, true>();
  with_element(dtype, [&]<class T>(T) { with_columns.template operator()<T, false>(); });
}

}  // namespace tno::conv2d::portable
