// What the tensor-core kernels share. Each block stays for the whole product and takes tiles in
// turn. One thread keeps a ring of stages full, and two warpgroups multiply 64 rows each.
#pragma once

#include <algorithm>

#include "core/divisor.h"
#include "core/launch.cuh"
#include "core/tensor_map.h"
#include "mma/descriptor.cuh"
#include "mma/ring.cuh"
#include "ops/matmul/tiles/kernels.h"
#include "ptx/wgmma.cuh"

namespace tno::matmul::tiles {

constexpr int kGroups = 2;
constexpr int kMultiplyingWarps = kGroups * kWarpsPerGroup;
constexpr int kWarpRows = kTileRows / kMultiplyingWarps;
constexpr int kThreads = (kGroups + 1) * kGroupThreads;
constexpr int kMaxStages = 8;
constexpr int kEightLines = 8 * kSliceBytes;

// Shared memory starts with the boxes in which results leave: see epilogue.cuh.
constexpr int kBoxBytes = kWarpRows * kSliceBytes;
constexpr int kBoxesPerWarp = 2;
constexpr int kOutboxBytes = kMultiplyingWarps * kBoxesPerWarp * kBoxBytes;

// With the depth contiguous a slice is one box of lines. Otherwise it is a row of square boxes.
struct Operand {
  CUtensorMap map;
  bool depth_is_contiguous;
  // The copy engine is slow to fill lines with zeros, so an operand narrower than a tile loads only
  // its own. Whatever lies beyond them reaches only sums that are never stored.
  int lines;
  int n_step, c_step;  // 0 where it is broadcast, else 1.
};

struct Params {
  Operand rows, columns;
  CUtensorMap output_map;
  View4 output;  // The parts follow each other along n.
  bool output_is_mapped;
  Tiling tiling;
  Divisor tiles_per_matrix, tiles_per_band, matrices_across, matrices_down;
  int stages;
};

struct Tile {
  int n, output_n, c, row, column, first_slice, slices;
};

template <Mode M, int Width>
constexpr int kStageBytes = kRowOperandBytes + (is_split(M) ? 2 : 1) * Width * kSliceBytes;

// Tiles go down a band of rows before they go across, so that those in work at one time form a
// square, whose operands the L2 cache holds.
constexpr int kBandTiles = 16;

template <int Width, class Body>
__device__ __forceinline__ void for_each_tile(const Params& p, const Body& body) {
  for (uint32_t job = blockIdx.x; job < p.tiling.jobs; job += gridDim.x) {
    uint32_t rest = job;
    uint32_t band = p.tiles_per_matrix.split(rest);
    const int in_band = static_cast<int>(p.tiles_per_band.split(band));
    const int first_row = static_cast<int>(band) * kBandTiles;
    const int height = min(kBandTiles, p.tiling.row_tiles - first_row);
    Tile tile{};
    tile.row = (first_row + in_band % height) * kTileRows;
    tile.column = in_band / height * Width;
    tile.c = static_cast<int>(p.matrices_across.split(rest));
    tile.output_n = static_cast<int>(rest);
    tile.n = static_cast<int>(p.matrices_down.split(rest));
    tile.first_slice = static_cast<int>(rest) * p.tiling.part_slices;
    tile.slices = min(p.tiling.part_slices, p.tiling.slices - tile.first_slice);
    body(tile);
  }
}

template <Mode M, int Lines>
__device__ __forceinline__ void load_slice(unsigned char* to, const Operand& operand,
                                           const Tile& tile, int line, int slice, Barrier& full) {
  constexpr int kDepth = slice_depth(M);
  const int k = slice * kDepth, c = tile.c * operand.c_step, n = tile.n * operand.n_step;
  if (operand.depth_is_contiguous) return box_load(to, &operand.map, {k, line, c, n}, full);
#pragma unroll
  for (int first = 0; first < Lines; first += kDepth) {
    if (first >= operand.lines) break;
    box_load(to + first * kSliceBytes, &operand.map, {line + first, k, c, n}, full);
  }
}

struct Stages {
  unsigned char* first;
  Ring<kMaxStages>& ring;
};

template <Mode M, int Width>
__device__ __forceinline__ void load_tiles(const Params& p, const Stages& stages) {
  constexpr int kCopies = is_split(M) ? 2 : 1;
  const int bytes = (p.rows.lines + kCopies * p.columns.lines) * kSliceBytes;
  RingCursor at{p.stages};
  for_each_tile<Width>(p, [&](const Tile& tile) {
#pragma unroll 1
    for (int slice = tile.first_slice; slice < tile.first_slice + tile.slices; ++slice) {
      Barrier& full = stages.ring.begin_fill(at, bytes);
      unsigned char* const stage = stages.first + at.slot * kStageBytes<M, Width>;
      load_slice<M, kTileRows>(stage, p.rows, tile, tile.row, slice, full);
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy) {
        load_slice<M, Width>(stage + kRowOperandBytes + copy * Width * kSliceBytes, p.columns, tile,
                             tile.column, kCopies * slice + copy, full);
      }
      at.advance();
    }
  });
}

// Runs a block: multiply(stages, warp) in the first two warpgroups, and the loads in the third.
template <Mode M, int Width, class Multiply>
__device__ __forceinline__ void run_block(const Params& p, const Multiply& multiply) {
  unsigned char* const first = dynamic_shared_memory() + kOutboxBytes;
  const Stages stages{
      first, *reinterpret_cast<Ring<kMaxStages>*>(first + p.stages * kStageBytes<M, Width>)};
  const int warp = warp_index();
  if (warp == kMultiplyingWarps) {
    stages.ring.init(kMultiplyingWarps);
    prefetch_tensor_map(&p.rows.map);
    prefetch_tensor_map(&p.columns.map);
  }
  __syncthreads();
  await_previous_kernel();
  // Let in early, the blocks that add the parts would all crowd onto the few idle multiprocessors.
  if (p.tiling.parts == 1) release_next_kernel();

  if (warp < kMultiplyingWarps) {
    raise_register_limit<232>();
    multiply(stages, warp);
  } else {
    lower_register_limit<40>();
    if (warp == kMultiplyingWarps && lane_index() == 0) load_tiles<M, Width>(p, stages);
  }
}

// The host's side

inline CUtensorMap map_rows(const View4& view, int box_rows, bool round_to_tf32 = false) {
  return make_tensor_map(view.data, view.dtype,
                         {{view.size.w, 1, kSliceBytes / size_of(view.dtype)},
                          {view.size.h, view.stride.h, box_rows},
                          {view.stride.c == 0 ? 1 : view.size.c, view.stride.c, 1},
                          {view.stride.n == 0 ? 1 : view.size.n, view.stride.n, 1}},
                         {kSliceBytes, round_to_tf32});
}

inline Operand describe(const View4& view, int tile_lines, Mode mode) {
  const bool along = is_loadable(view);
  const int square = slice_depth(mode);
  const auto lines =
      static_cast<int>(std::min<int64_t>(round_up(view.size.h, along ? 1 : square), tile_lines));
  return {map_rows(along ? view : transposed(view), along ? lines : square, mode == Mode::kTf32),
          along, lines, view.stride.n != 0, view.stride.c != 0};
}

template <auto Kernel, Mode M, int Width>
void launch_tiles(const Job& job, const Context& context) {
  const Tiling& tiling = job.tiling;
  constexpr int kFixedBytes = kOutboxBytes + sizeof(Ring<kMaxStages>);
  const int room = context.gpu.shared_bytes_per_block - kFixedBytes;
  Params p{.rows = describe(job.rows, kTileRows, M),
           .columns = describe(job.columns, Width, M),
           .output = job.output,
           .tiling = tiling,
           .tiles_per_matrix = Divisor(tiling.row_tiles * tiling.column_tiles),
           .tiles_per_band = Divisor(kBandTiles * tiling.column_tiles),
           .matrices_across = Divisor(job.output.size.c),
           .matrices_down = Divisor(job.output.size.n),
           .stages = std::min(room / kStageBytes<M, Width>, kMaxStages)};
  p.output.stride.n = job.output.numel() / job.output.size.n;
  p.output.size.n *= tiling.parts;
  p.output_is_mapped = is_loadable(p.output);
  if (p.output_is_mapped) p.output_map = map_rows(p.output, kWarpRows);
  const auto blocks =
      static_cast<unsigned>(std::min<int64_t>(tiling.jobs, context.gpu.multiprocessors));
  launch<Kernel>(context, {blocks, kThreads, kFixedBytes + p.stages * kStageBytes<M, Width>}, p);
}

// Calls body(width) with the tiling's width as a constant.
template <Mode M, int Width = max_width(M), class Body>
void with_width(const Tiling& tiling, const Body& body) {
  if (tiling.width == Width) return body(std::integral_constant<int, Width>{});
  if constexpr (Width > kWidthStep) with_width<M, Width - kWidthStep>(tiling, body);
}

}  // namespace tno::matmul::tiles
