// How box_sums cuts a job into boxes, one for each block.
#pragma once

#include <cstdint>

#include "ops/arithmetic/formula.h"

namespace tno::arithmetic {

constexpr int kMostBoxThreads = 512;

// An item is one access: a pack along dimension 0, or an element. A box has a thread for each of
// its items, and a power of two of them on every side. Along one summed dimension, boxes take
// turns.
struct Boxes {
  int lanes;                     // Of an item.
  int64_t items[Map::kMaxRank];  // Of the whole job.
  int bits[Map::kMaxRank];       // log2 of a box's side.
  int64_t count[Map::kMaxRank];  // Of boxes. A cluster's boxes, which lie in a row, count as one.
  int along;
  int64_t turns;
  int cluster_bits;  // log2 of a cluster's blocks.
  int threads = 1;
  int leaders = 1;  // The threads that are first along every summed dimension.
  int64_t blocks = 1;
  int64_t parts = 1;  // Of each sum. More than one take another launch.

  // In items.
  int64_t turn() const { return count[along] << (bits[along] + cluster_bits); }
};

// As many as fit in the registers of a thread that keeps `sums` sums.
TNO_HOST_DEVICE constexpr int items_in_flight(int bytes, bool has_factor, int lanes, int sums) {
  const int loads = lanes == 1 && bytes < 8 ? 16 : has_factor && sums == 8 ? 6 : 8;
  return has_factor ? loads / 2 : loads;
}

Boxes choose_boxes(const Sums& job, const GpuInfo& gpu);

}  // namespace tno::arithmetic
