// How the tuned softmax shares out its lines. The order of a line's sum follows from the shape and
// the layout, so operands get the same bits at any alignment.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "ops/softmax/formula.h"

namespace tno::softmax {

constexpr int kWarp = 32;
constexpr int kCacheLineBytes = 128, kLineVectors = kCacheLineBytes / kVectorBytes;
constexpr int kMostThreads = 512;
constexpr int kMostClusterBlocks = 8;

// How many elements of each operand a thread's registers hold.
constexpr int most_held(int element_size, bool is_backward) {
  return (element_size == 8 ? 16 : 32) / (is_backward ? 2 : 1);
}

// The threads that share a line are a power of two within a warp, or else whole warps.
inline int team_of_at_least(int64_t threads) {
  return static_cast<int>(threads <= kWarp ? std::bit_ceil<uint64_t>(threads)
                                           : round_up(threads, kWarp));
}

inline int team_of_at_most(int threads) {
  return threads <= kWarp ? static_cast<int>(std::bit_floor<uint32_t>(threads))
                          : threads / kWarp * kWarp;
}

inline int lanes_of(const Job& job) { return kVectorBytes / size_of(job.dtype); }

inline bool has_aligned_operands(const Job& job) {
  return is_vector_aligned(job.operands[0]) && is_vector_aligned(job.operands[1]);
}

// Lines that a block's registers hold: direct.cu

// With kStrip they are elements too, but neighbouring lanes take neighbouring lines.
enum class Items : uint8_t { kElements, kStrip, kVectors, kVectorsAndEdges };

constexpr int most_items(int element_size, bool is_backward, Items kind) {
  const int held = most_held(element_size, is_backward);
  if (kind == Items::kStrip) return std::min(held, 16);
  return kind == Items::kElements ? held : std::min(held * element_size / kVectorBytes, 4);
}

struct Teams {
  Items kind;
  int items;  // For each thread.
  int size, in_block;
  // In a strip, each thread's items are neighbours, which a transposed operand has in vectors.
  bool in_runs = false;
};

void direct_softmax(const Job& job, const Teams& teams, const Context& context);

// Longer rows: long_rows.cu

// The blocks along a line.
struct Split {
  int64_t parts;
  bool on_chip;    // They are one cluster, or there is only one.
  int held_bytes;  // In each one's shared memory,
  int mail_bytes;  // followed by the summaries from all the cluster.
};

struct RowParts {
  Split split;
  int threads;
  int vectors;     // Of a part.
  int held_items;  // The vectors that a thread keeps in shared memory.
};

void softmax_of_long_rows(const Job& job, const RowParts& rows, const Context& context);

// Strided lines: columns.cu

// A block is groups of `across` x `team` threads. A group is a warp, or else the only one.
struct Columns {
  Split split;
  int slots;   // The aligned vectors that a row may touch.
  int across;  // Slots. Where rows are ragged, the outer two are stored by other blocks.
  int team;    // Threads down a line.
  int groups = 1;
  int rows;        // Of a part.
  int rows_bytes;  // In shared memory, where the warps' summaries follow them.
};

void softmax_of_columns(const Job& job, const Columns& columns, const Context& context);

// The shortest strided lines that lie in whole vectors: few_rows.cu

constexpr int kFewRows = 4;

void softmax_of_few_rows(const Job& job, const Context& context);

// Short strided lines that do not lie in whole vectors: short_columns.cu

constexpr int kLongestShortColumn = 24;

void softmax_of_short_columns(const Job& job, const Context& context);

// All other lines: tiling.cu and tiles.cu

// A tile of an array whose rows are `stride` long, as it lies in shared memory. The pitch keeps
// each element's place within its 16-byte vector, so that whole vectors can be moved at any size.
struct Staging {
  int64_t stride;
  int pitch;
  int elements;
  bool is_one_run;  // Its rows follow each other with no gap, in both memories.
};

// A tile is [slabs][rows][columns] of [outer][length][inner]. Only whole slabs share a tile.
struct Tiling {
  Split split;
  int slabs, rows, columns;
  int advance;     // Columns from a tile to the next. Tiles that overlap store only whole sectors.
  int64_t across;  // Tiles side by side.
  int threads;
  int team;  // Threads for each line.
  // The result replaces the first operand. A gradient or a transposed input follows it.
  Staging first, second;
};

// Whether tiles take whole slabs, which they move as they lie.
bool slab_fits_tile(const Job& job, const GpuInfo& gpu);
Tiling tiling_for(const Job& job, const GpuInfo& gpu);
void softmax_of_tiles(const Job& job, const Tiling& tiling, const Context& context);

}  // namespace tno::softmax
