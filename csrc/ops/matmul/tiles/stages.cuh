// What a block is told, and the ring of stages between its loads and its products.
#pragma once

#include <cuda.h>

#include "mma/descriptor.cuh"
#include "mma/ring.cuh"
#include "ops/matmul/tiles/kernels.h"
#include "ptx/pair.cuh"

namespace tno::matmul::tiles {

constexpr int kGroups = 2;
constexpr int kMultiplyingWarps = kGroups * kWarpsPerGroup;
constexpr int kWarpRows = kTileRows / kMultiplyingWarps;
constexpr int kThreads = (kGroups + 1) * kGroupThreads;
constexpr int kMaxStages = 8;
constexpr int kEightLines = 8 * kSliceBytes;

// Shared memory starts with the outbox, by which results leave: see epilogue.cuh. It gets what is
// too little for another stage.
template <int Width>
constexpr int kOutboxBytes = (Width == 192 ? 66 : 34) * 1024;

// With the depth contiguous a slice is one box of lines. Otherwise it is a row of square boxes.
struct Operand {
  // The copy engine is slow to fill lines with zeros, so the last tile has a box of its own length.
  // Whatever a stage holds beyond it reaches only sums that are never stored.
  CUtensorMap map, last_map;
  bool depth_is_contiguous;
  bool in_words;          // Too ragged for the copy engine, so threads copy it from `view`.
  View4 view;             // With the contiguous index last.
  int lines, tile_lines;  // In all, and for one block.
  int n_step, c_step;     // 0 where it is broadcast, else 1.
};

struct Params {
  Operand rows, columns;
  CUtensorMap output_map;
  View4 output;  // Every part.
  bool output_is_mapped;
  Jobs jobs;
  int stages;
  int paired;  // 1 or 0.
  Ready ready;
};

template <Mode M, int Width>
constexpr int kStageBytes = kRowOperandBytes + (is_split(M) ? 2 : 1) * Width * kSliceBytes;

template <class Body>
__device__ __forceinline__ void for_each_tile(const Params& p, const Body& body) {
  for (uint32_t job = blockIdx.x >> p.paired; job < p.jobs.count(); job += gridDim.x >> p.paired) {
    Tile tile = p.jobs[job];
    tile.row += static_cast<int>(blockIdx.x & p.paired) * kTileRows;
    body(tile);
  }
}

struct Stages {
  unsigned char* first;
  Ring<kMaxStages>& ring;
  int paired;
  bool has_words;

  // Called by each multiplying warp. A negative slot stands for none.
  __device__ __forceinline__ void release(int slot) const {
    if (!paired) return ring.release(slot);
    if (slot >= 0 && lane_index() < 2) arrive_in_block(ring.emptied(slot), lane_index());
  }
};

}  // namespace tno::matmul::tiles
