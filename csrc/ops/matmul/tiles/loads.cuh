// How a block's stages are filled.
//
// Large products ask more of the L2 cache than it can give, above all when rows straddle its lines.
// So two blocks may work on the same columns, and take turns to load a slice of them for both.
//
// The copy engine takes only rows that start at multiples of 16 bytes. Where an aligned copy of an
// operand would cost more than the product, a warpgroup copies it into the stages word by word.
#pragma once

#include "ops/matmul/tiles/stages.cuh"
#include "ptx/mma_sync.cuh"

namespace tno::matmul::tiles {

template <Mode M, int Lines>
__device__ __forceinline__ void load_slice(unsigned char* to, const Operand& operand,
                                           const Tile& tile, int line, int slice, Barrier& full,
                                           bool for_pair = false) {
  constexpr int kDepth = slice_depth(M);
  const int k = slice * kDepth, c = tile.c * operand.c_step, n = tile.n * operand.n_step;
  const int lines = operand.lines - line;
  if (lines <= 0 || operand.in_words) return;
  const CUtensorMap* const map =
      operand.depth_is_contiguous && lines < operand.tile_lines ? &operand.last_map : &operand.map;
  const auto load = [&](unsigned char* box, const int32_t (&corner)[4]) {
    for_pair ? box_load_for_pair(box, map, corner, full) : box_load(box, map, corner, full);
  };
  if (operand.depth_is_contiguous) return load(to, {k, line, c, n});
#pragma unroll
  for (int first = 0; first < Lines; first += kDepth) {
    if (first >= min(lines, operand.tile_lines)) break;
    load(to + first * kSliceBytes, {line + first, k, c, n});
  }
}

// Has the copy engine fill a stage with what it can take of a slice, once that stage is free.
template <Mode M, int Width>
__device__ __forceinline__ void load_stage(const Params& p, const Stages& stages,
                                           const RingCursor& at, const Tile& tile, int slice) {
  constexpr int kCopies = is_split(M) ? 2 : 1;
  const auto lines = [](const Operand& operand, int first) {
    const int left = operand.in_words ? 0 : max(min(operand.lines - first, operand.tile_lines), 0);
    return operand.depth_is_contiguous ? left : (left + slice_depth(M) - 1) & -slice_depth(M);
  };
  const int bytes =
      kSliceBytes * (lines(p.rows, tile.row) + kCopies * lines(p.columns, tile.column));
  Barrier& full = stages.ring.begin_fill(at, bytes);
  unsigned char* const stage = stages.first + at.slot * kStageBytes<M, Width>;
  load_slice<M, kTileRows>(stage, p.rows, tile, tile.row, slice, full);
#pragma unroll
  for (int copy = 0; copy < kCopies; ++copy) {
    const int piece = kCopies * slice + copy;
    if ((piece ^ blockIdx.x) & p.paired) continue;
    load_slice<M, Width>(stage + kRowOperandBytes + copy * Width * kSliceBytes, p.columns, tile,
                         tile.column, piece, full, p.paired);
  }
}

__device__ __forceinline__ unsigned loading_warp() {
  return threadIdx.x / kWarpThreads % kWarpsPerGroup;
}

// A small tile's slice takes longer to ask for than to multiply, so several warps own them in turn.
// With a large tile that would only delay the first slice.
template <Mode M, int Width>
constexpr unsigned kOwners = M == Mode::kHalf && Width <= 128 ? 256 / Width : 1;

// Calls fill(at, tile, slice, is_own) for each slice of the block's tiles, and returns the next
// place. There are as many stages as owners or more, so no owner can fall a whole lap behind.
template <unsigned Owners, class Fill>
__device__ __forceinline__ RingCursor for_each_slice(const Params& p, const Fill& fill) {
  RingCursor at{p.stages};
  unsigned turn = 0;
  for_each_tile(p, [&](const Tile& tile) {
#pragma unroll 1
    for (int slice = tile.first_slice; slice < tile.first_slice + tile.slices; ++slice) {
      fill(at, tile, slice, turn++ % Owners == loading_warp());
      at.advance();
    }
  });
  return at;
}

// Called by one thread of each loading warp.
template <Mode M, int Width>
__device__ __forceinline__ void load_tiles(const Params& p, const Stages& stages) {
  if (loading_warp() >= kOwners<M, Width>) return;
  RingCursor at = for_each_slice<kOwners<M, Width>>(
      p, [&](const RingCursor& next, const Tile& tile, int slice, bool is_own) {
        if (is_own) load_stage<M, Width>(p, stages, next, tile, slice);
      });
  // The barriers must outlive the other block's last arrivals.
  for (int left = p.paired * p.stages; left > 0; --left, at.advance()) {
    stages.ring.emptied(at.slot).wait(at.lap ^ 1);
  }
}

// Called by a whole warpgroup. Each instruction of a warp copies one 128-byte row of a box.
template <Mode M>
__device__ __forceinline__ void copy_words(unsigned char* to, const Operand& operand,
                                           const Tile& tile, int line, int slice) {
  constexpr int kDepth = slice_depth(M), kElement = kSliceBytes / kDepth, kWordBytes = 4;
  if (!operand.in_words) return;
  const View4& view = operand.view;
  const auto first_row = static_cast<int>(loading_warp());
  const int byte = lane_index() * kWordBytes;
  const int64_t step = kWarpsPerGroup * kElement * view.stride.h;
#pragma unroll 1
  for (int first = 0; first < min(operand.tile_lines, operand.lines - line); first += kDepth) {
    const int row = (operand.depth_is_contiguous ? line + first : slice * kDepth) + first_row;
    const int place =
        (operand.depth_is_contiguous ? slice * kDepth : line + first) + byte / kElement;
    const int rows = place < view.size.w ? static_cast<int>(view.size.h) - row : 0;
    const char* source =
        static_cast<const char*>(view.data) + view.offset(tile.n, tile.c, row, place) * kElement;
#pragma unroll
    for (int down = 0; down < kDepth; down += kWarpsPerGroup, source += step) {
      const int offset = swizzled<kSliceBytes>((first_row + down % 8) * kSliceBytes + byte);
      copy_async<kWordBytes>(to + offset + (first + down / 8 * 8) * kSliceBytes, source,
                             down < rows);
    }
  }
}

template <int Width>
constexpr int kStagesInWords = Width == kWidthStep ? 5 : 4;

// Called by a whole warpgroup. Each thread reports a stage when it has started on some later ones:
// racecheck does not always let one lane answer for its warp's copies.
// The fence that wgmma needs is left to the readers: here it would wait for those later ones too.
template <Mode M, int Width>
__device__ __forceinline__ void copy_tiles(const Params& p, const Stages& stages) {
  constexpr int kLag = kStagesInWords<Width> - 2;  // The products release a stage one turn late.
  RingCursor oldest{p.stages};
  int unreported = 0;
  const auto report = [&] {
    stages.ring.filled(oldest.slot).arrive();
    oldest.advance();
  };
  for_each_slice<kOwners<M, Width>>(
      p, [&](const RingCursor& at, const Tile& tile, int slice, bool is_own) {
        if (is_own && lane_index() == 0) load_stage<M, Width>(p, stages, at, tile, slice);
        __syncwarp();
        stages.ring.emptied(at.slot).wait(at.lap ^ 1);
        unsigned char* const stage = stages.first + at.slot * kStageBytes<M, Width>;
        copy_words<M>(stage, p.rows, tile, tile.row, slice);
        if constexpr (M == Mode::kHalf) {
          copy_words<M>(stage + kRowOperandBytes, p.columns, tile, tile.column, slice);
        }
        commit_copies();
        await_copies<kLag>();
        if (unreported == kLag) return report();
        ++unreported;
      });
  await_copies<0>();
  for (; unreported > 0; --unreported) report();
}

}  // namespace tno::matmul::tiles
