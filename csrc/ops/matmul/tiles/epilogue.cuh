// From a warp's 16 rows of sums to global memory.
//
// The L2 cache takes writes by the sector, so they pass through shared memory, which makes whole
// rows of them. The copy engine takes those away while the next tile is multiplied: a box at a time
// if the output's rows are aligned, and else row by row.
#pragma once

#include "core/full_pack.cuh"
#include "ops/matmul/tiles/stages.cuh"

namespace tno::matmul::tiles {

template <int Width>
class Outbox {
 public:
  using Sums = float[Width / 2];

  __device__ __forceinline__ Outbox(const Params& p, int warp) : p_(p), warp_(warp) {}

  template <class T>
  __device__ __forceinline__ void store(const Sums& sums, const Tile& tile) {
    const Dims4 corner = corner_of(tile);
    if (corner.h >= p_.output.size.h) return;
    p_.output_is_mapped ? store_boxes<T>(sums, corner) : store_runs<T>(sums, corner);
  }

  // With the rows contiguous, eight lanes fill a sector straight from their registers.
  __device__ __forceinline__ void store_transposed(const Sums& sums, const Tile& tile) const {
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
  __device__ __forceinline__ void drain() const { await_store_reads<0>(); }

 private:
  static constexpr int kWarpBytes = kOutboxBytes<Width> / kMultiplyingWarps;

  __device__ __forceinline__ Dims4 corner_of(const Tile& tile) const {
    return {tile.output_n, tile.c, tile.row + warp_ * kWarpRows, tile.column};
  }

  // The warp's share of the outbox holds one piece or several, which it uses in turn.
  template <int Bytes>
  __device__ __forceinline__ unsigned char* next_piece() {
    constexpr int kPieces = kWarpBytes / Bytes;
    await_store_reads<kPieces - 1>();
    __syncwarp();
    return dynamic_shared_memory() + (warp_ * kPieces + sent_++ % kPieces) * Bytes;
  }

  template <class T>
  __device__ __forceinline__ void store_boxes(const Sums& sums, const Dims4& corner) {
    constexpr int kColumns = kSliceBytes / sizeof(T);
#pragma unroll
    for (int first = 0; first < Width; first += kColumns) {
      if (corner.w + first >= p_.output.size.w) return;
      unsigned char* const box = next_piece<kWarpRows * kSliceBytes>();
#pragma unroll
      for (int pair = 0; pair < kColumns / 4; ++pair) {
        const int row = pair % 2 * 8 + lane_index() / 4,
                  column = pair / 2 * 8 + lane_index() % 4 * 2;
        const int offset = row * kSliceBytes + column * static_cast<int>(sizeof(T));
        const float* const two = sums + first / 2 + 2 * pair;
        store_pair(reinterpret_cast<T*>(box + swizzled<kSliceBytes>(offset)), two[0], two[1]);
      }
      fence_async_proxy();
      __syncwarp();
      if (lane_index() != 0) continue;
      const auto narrowed = [](int64_t index) { return static_cast<int32_t>(index); };
      box_store(
          &p_.output_map,
          {narrowed(corner.w + first), narrowed(corner.h), narrowed(corner.c), narrowed(corner.n)},
          box);
      commit_stores();
    }
  }

  // A piece holds a run of each of the warp's rows, or if long of half of them. Runs meet at the
  // boundaries of sectors: within a tile always, and between tiles if those overlap. Short rows
  // follow each other as in the output, which makes them one run.
  template <class T>
  __device__ __forceinline__ void store_runs(const Sums& sums, const Dims4& corner) {
    constexpr int kSector = kSectorBytes / sizeof(T);
    constexpr int kColumns =
        Width * sizeof(T) <= 512 ? Width : 96;  // What the outbox has room for.
    constexpr int kHeld = std::min(kColumns + kSector, Width), kPitch = kHeld + Vector<T>::kSize;
    constexpr int kRows = kColumns * sizeof(T) <= 256 ? kWarpRows : kWarpRows / 2;
    constexpr int kTeam = kWarpThreads / kRows;
    const View4& output = p_.output;
    const int rows = static_cast<int>(output.size.h - corner.h);
    const int columns = static_cast<int>(output.size.w - corner.w);
    const bool overlaps = p_.jobs.overlap() != 0,
               is_one_run = output.stride.h == columns && columns <= kColumns;
    T* const start = &output.at<T>(corner.n, corner.c, corner.h, corner.w);
    // A row lies as far beyond a multiple of 16 bytes in a piece as in the output.
    const auto place_of = [&](int row) {
      if (is_one_run) return row * columns + misalignment(start, sizeof(T));
      return row * kPitch + misalignment(start + row * output.stride.h, sizeof(T));
    };
    const int pitch = is_one_run ? columns : kPitch, own_column = lane_index() % 4 * 2;
    const int own_place = place_of(lane_index() / 4) + own_column;
    const int sent_row = is_one_run ? 0 : lane_index() / kTeam, sent_place = place_of(sent_row);
#pragma unroll
    for (int i = 0; i < ceil_div(Width, kColumns) * (kWarpRows / kRows); ++i) {
      const int first = i / (kWarpRows / kRows) * kColumns, down = i * kRows % kWarpRows;
      if (first >= columns) return;
      T* const piece = reinterpret_cast<T*>(next_piece<kRows * kPitch * sizeof(T)>());
      const int held = std::min(int{kHeld}, Width - first);
      const float* const own = sums + first / 2 + down / 4;
      if (first == 0 && is_one_run) {
        put<kRows>(piece + own_place, pitch, own, held, columns - own_column);
      } else {
        put<kRows>(piece + own_place, kPitch, own, held, held);
      }
      fence_async_proxy();
      __syncwarp();

      T* const to = start + (down + sent_row) * output.stride.h + first;
      const int to_sector = -misalignment(to, sizeof(T), kSectorBytes) & (kSector - 1);
      const int begin = first > 0 || (overlaps && corner.w > 0) ? to_sector : 0;
      const int end =
          overlaps && columns > Width ? Width - kSector + to_sector : min(columns, Width);
      int count = min(kColumns + to_sector, end - first) - begin;
      if (is_one_run) count = lane_index() < kTeam ? min(rows - down, kRows) * columns : 0;
      send<kTeam>(to + begin, piece + sent_place + begin,
                  down + sent_row < rows ? max(count, 0) : 0);
    }
  }

  // Writes this thread's share of so many columns, but none from `limit` on.
  template <int Rows, class T>
  __device__ __forceinline__ static void put(T* to, int pitch, const float* sums, int columns,
                                             int limit) {
#pragma unroll
    for (int column = 0; column < columns; column += 8) {
#pragma unroll
      for (int row = 0; row < Rows; row += 8) {
        alignas(2 * sizeof(T)) T pair[2];
        store_pair(pair, sums[column / 2 + row / 4], sums[column / 2 + row / 4 + 1]);
        if (column < limit) to[row * pitch + column] = pair[0];
        if (column + 1 < limit) to[row * pitch + column + 1] = pair[1];
      }
    }
  }

  // The copy engine takes all of a run but the loose values at its ends, which fall to a team.
  template <int Team, class T>
  __device__ __forceinline__ static void send(T* to, const T* from, int count) {
    constexpr int kPack = Vector<T>::kSize, kTurns = ceil_div(2 * (kPack - 1), Team);
    const int member = lane_index() % Team;
    const int head = min(count, -misalignment(to, sizeof(T)) & (kPack - 1));
    const int packed = (count - head) & -kPack;
    if (member == 0 && packed > 0) bulk_store(to + head, from + head, packed * sizeof(T));
    commit_stores();
    if (packed == count) return;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int nth = turn * Team + member, i = nth < head ? nth : nth + packed;
      if (i < count) to[i] = from[i];
    }
  }

  const Params& p_;
  int warp_;
  unsigned sent_ = 0;
};

}  // namespace tno::matmul::tiles
