// How a product is cut into tiles of its output, and into slices and parts of its depth.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/divisor.h"
#include "core/view.h"

namespace tno::matmul {

// A stage of shared memory holds this much of each of a tile's lines: a slice.
constexpr int kSliceBytes = 128;

struct Extent {
  int64_t batch, rows, columns, slices;
};

// Which operand gives a tile its rows, and which of the two are copied by threads.
struct Casting {
  bool swapped;  // The rows are b's, so the output is transposed.
  bool rows_in_words, columns_in_words;
};

struct Tiling {
  int height, width;  // Of a tile.
  int overlap;        // Columns that a tile shares with the next.
  int row_tiles, column_tiles;
  int slices, part_slices, parts;
  int64_t jobs;     // One for each part of each tile.
  int groups = 1;   // Of warps in a portable block, which share out a job's slices.
  Casting casting;  // Of a Hopper tile.
};

inline Tiling cut(const Extent& extent, int height, int width, int64_t part_slices,
                  int overlap = 0) {
  Tiling tiling{.height = height, .width = width, .overlap = overlap};
  tiling.row_tiles = static_cast<int>(ceil_div(extent.rows, height));
  tiling.column_tiles =
      static_cast<int>(ceil_div(std::max<int64_t>(extent.columns - overlap, 1), width - overlap));
  tiling.slices = static_cast<int>(extent.slices);
  tiling.part_slices = static_cast<int>(part_slices);
  tiling.parts = ceil_div(tiling.slices, tiling.part_slices);
  tiling.jobs = extent.batch * tiling.row_tiles * tiling.column_tiles * tiling.parts;
  return tiling;
}

// One job. The parts of the output follow each other along n.
struct Tile {
  int n, output_n, c, row, column, first_slice, slices;
};

// Tiles go down a band of rows before they go across, so that those in work at one time form a
// square, whose operands the L2 cache holds.
class Jobs {
 public:
  Jobs(const Tiling& tiling, const Dims4& batch)
      : tiling_(tiling),
        tiles_per_matrix_(tiling.row_tiles * tiling.column_tiles),
        tiles_per_band_(kBandTiles * tiling.column_tiles),
        last_band_(std::max(tiling.row_tiles % kBandTiles, 1)),
        matrices_across_(batch.c),
        matrices_down_(batch.n) {}

  TNO_HOST_DEVICE uint32_t count() const { return static_cast<uint32_t>(tiling_.jobs); }
  TNO_HOST_DEVICE int overlap() const { return tiling_.overlap; }
  TNO_HOST_DEVICE int parts() const { return tiling_.parts; }

  TNO_HOST_DEVICE Tile operator[](uint32_t job) const {
    uint32_t band = tiles_per_matrix_.split(job);
    uint32_t column = tiles_per_band_.split(band);
    const int first_row = static_cast<int>(band) * kBandTiles;
    uint32_t row = column % kBandTiles;
    if (first_row + kBandTiles <= tiling_.row_tiles) {
      column /= kBandTiles;
    } else {
      row = last_band_.split(column);
    }
    Tile tile{};
    tile.row = (first_row + static_cast<int>(row)) * tiling_.height;
    tile.column = static_cast<int>(column) * (tiling_.width - tiling_.overlap);
    tile.c = static_cast<int>(matrices_across_.split(job));
    tile.output_n = static_cast<int>(job);
    tile.n = static_cast<int>(matrices_down_.split(job));
    tile.first_slice = static_cast<int>(job) * tiling_.part_slices;
    tile.slices = std::min(tiling_.slices - tile.first_slice, int{tiling_.part_slices});
    return tile;
  }

 private:
  static constexpr int kBandTiles = 16;

  Tiling tiling_;
  Divisor tiles_per_matrix_, tiles_per_band_, last_band_, matrices_across_, matrices_down_;
};

// All the parts of an output, given the first.
inline View4 every_part(View4 first, const Tiling& tiling) {
  first.stride.n = first.numel() / first.size.n;
  first.size.n *= tiling.parts;
  return first;
}

}  // namespace tno::matmul
