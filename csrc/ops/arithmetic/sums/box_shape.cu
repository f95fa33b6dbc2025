// Chooses the boxes. Narrow ones finish a sum in one launch, and wide ones read memory better; many
// turns save setting threads up, and few shorten the wait. So a few shapes compete in a rough
// model.
#include <algorithm>
#include <bit>

#include "ops/arithmetic/sums/boxes.h"
#include "ops/arithmetic/sums/kernels.h"

namespace tno::arithmetic {
namespace {

constexpr int kLineBytes = 128, kShortRowBytes = 64;
constexpr int kMostClusterBits = 3, kMostClusterLeaders = 128;

struct Wish {
  int run_bytes;  // That neighbouring threads read in one piece.
  int turns, threads;
};

constexpr Wish kWishes[] = {{128, 4, 256}, {32, 8, 256},  {128, 2, 256},  {128, 2, 512},
                            {512, 8, 512}, {32, 32, 256}, {32, 128, 256}, {0, 8, 256}};

bool allows_packs(const Sums& job) {
  const Map& map = job.map;
  const int lanes = lanes_of(map.dtype);
  const auto is_packed = [&](int k) {
    for (int dim = 1; dim < map.rank; ++dim) {
      if (map.stride[dim][k] % lanes != 0) return false;
    }
    return map.stride[0][k] == 1 && is_vector_aligned(map.data[k]);
  };
  return map.size[0] % lanes == 0 && is_packed(kGrad) && is_vector_aligned(job.products) &&
         (!job.has_factor || is_packed(kFactor)) &&
         (job.is_summed(0) || (is_packed(kSums) && is_vector_aligned(job.scale)));
}

// Grows boxes of one item. Their count along the turns is not yet cut down to the blocks'.
Boxes grow(Boxes boxes, const Sums& job, const Wish& wish) {
  const int rank = job.map.rank;
  const auto widen = [&](int dim, int64_t wanted_count, int most_threads) {
    for (; boxes.count[dim] > wanted_count && boxes.threads < most_threads; boxes.threads *= 2) {
      boxes.count[dim] = ceil_div(boxes.count[dim], 2);
      ++boxes.bits[dim];
    }
  };
  const int run_threads = wish.run_bytes / (boxes.lanes * size_of(job.map.dtype));
  for (int dim = 0; dim < rank; ++dim) widen(dim, 1, run_threads);
  for (int dim = boxes.along; dim < rank; ++dim) {
    if (job.is_summed(dim) && boxes.count[dim] >= boxes.count[boxes.along]) boxes.along = dim;
  }
  for (int dim = 0; dim < rank; ++dim) {
    if (job.is_summed(dim) && dim != boxes.along) widen(dim, 1, wish.threads);
  }
  widen(boxes.along, wish.turns, wish.threads);
  for (int dim = 0; dim < rank; ++dim) {
    if (!job.is_summed(dim)) widen(dim, 1, wish.threads);
  }
  widen(boxes.along, 0, kWarp);
  for (int dim = 0; dim < rank; ++dim) {
    if (dim != boxes.along) boxes.blocks *= boxes.count[dim];
    if (!job.is_summed(dim)) {
      boxes.leaders <<= boxes.bits[dim];
    } else if (dim != boxes.along) {
      boxes.parts *= boxes.count[dim];
    }
  }
  return boxes;
}

// Shares the turns among `parts` clusters.
Boxes share_turns(Boxes boxes, int64_t parts, int cluster_bits) {
  boxes.turns = ceil_div(boxes.count[boxes.along], parts << cluster_bits);
  boxes.count[boxes.along] = parts;
  boxes.cluster_bits = cluster_bits;
  boxes.parts *= parts;
  boxes.blocks *= parts << cluster_bits;
  return boxes;
}

// In microseconds, fitted to timings on an H100. What all shapes cost alike is left out.
double cost_of(const Boxes& boxes, const Sums& job, const GpuInfo& gpu) {
  constexpr double kLaunch = 1.15, kCluster = 0.4, kTrip = 0.72, kFinish = 0.24;
  constexpr double kWarpSetUp = 0.01, kLine = 2.3e-4, kRunEdge = 3e-6;
  const int item_bytes = boxes.lanes * size_of(job.map.dtype);
  double run_bytes = item_bytes;
  for (int dim = 0; dim < job.map.rank; ++dim) {
    run_bytes *= std::min<int64_t>(boxes.items[dim], 1 << boxes.bits[dim]);
    if (boxes.items[dim] > 1 << boxes.bits[dim]) break;
  }
  const int streams = 1 + job.has_factor + (job.products != nullptr);
  const int sums = job.is_summed(0) ? 1 : boxes.lanes;
  const int64_t threads = ceil_div(boxes.blocks, gpu.multiprocessors) * boxes.threads;
  const int64_t waves = ceil_div(threads, kResidentThreads);
  const int in_flight = items_in_flight(size_of(job.map.dtype), job.has_factor, boxes.lanes, sums);
  const double lines = static_cast<double>(threads) * boxes.turns * streams * item_bytes /
                       std::min<double>(run_bytes, kLineBytes);
  const double runs =
      static_cast<double>(job.map.count) * size_of(job.map.dtype) * streams / run_bytes;
  bool meets = boxes.cluster_bits > 0;  // In shared memory.
  for (int dim = 0, bits = 0; dim < job.map.rank; ++dim) {
    bits += boxes.bits[dim];
    meets |= job.is_summed(dim) && boxes.bits[dim] > 0 && 1 << bits > kWarp;
  }
  const int finishes = meets ? ceil_div(boxes.leaders * sums, boxes.threads) : 0;
  return kLaunch * (boxes.parts > 1) + kCluster * (boxes.cluster_bits > 0) +
         waves * (kTrip * ceil_div(boxes.turns, in_flight) + kFinish * finishes) +
         kWarpSetUp * threads / kWarp + kLine * lines + kRunEdge * runs;
}

}  // namespace

Boxes choose_boxes(const Sums& job, const GpuInfo& gpu) {
  Boxes single{.lanes = allows_packs(job) ? lanes_of(job.map.dtype) : 1,
               .along = job.first_summed()};
  for (int dim = 0; dim < job.map.rank; ++dim) {
    single.count[dim] = single.items[dim] = job.map.size[dim] / (dim == 0 ? single.lanes : 1);
  }
  Boxes best{};
  double least = 0;
  const auto consider = [&](const Boxes& boxes) {
    if (boxes.turns > kMostTermsInTurn) return;
    const double cost = cost_of(boxes, job, gpu);
    if (best.turns > 0 && cost >= least) return;
    best = boxes;
    least = cost;
  };
  for (const Wish& wish : kWishes) {
    // Threads far apart, each with a sector or less, are much slower than the model knows.
    const int too_narrow = single.lanes > 1 && !job.is_summed(0) ? kSectorBytes : 0;
    const bool has_short_rows = job.map.size[0] * size_of(job.map.dtype) <= kShortRowBytes;
    if (wish.run_bytes <= too_narrow && !has_short_rows) continue;
    const Boxes boxes = grow(single, job, wish);
    const int64_t turns = boxes.count[boxes.along];
    const int64_t to_fill = resident_blocks(gpu, boxes.threads) / boxes.blocks;
    const int64_t parts =
        std::max(std::min(ceil_div(turns, wish.turns), to_fill), ceil_div(turns, kMostTermsInTurn));
    consider(share_turns(boxes, parts, 0));
    if (parts == 1 || boxes.parts > 1) continue;
    consider(share_turns(boxes, 1, 0));
    if (gpu.capability != kHopper || boxes.leaders > kMostClusterLeaders) continue;
    const int cluster_bits = std::bit_width(static_cast<uint64_t>(parts)) - 1;
    consider(share_turns(boxes, 1, std::min(cluster_bits, kMostClusterBits)));
  }
  return best;
}

}  // namespace tno::arithmetic
