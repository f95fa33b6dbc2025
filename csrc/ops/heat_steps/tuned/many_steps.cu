// Bottleneck: memory, which a step at a time crosses twice for four operations on each cell. Here a
// tile stays in registers for up to 20 steps, and the limit becomes the issue of instructions.
//
// Lanes get their neighbours' columns by shuffles, and warps their neighbours' rows through shared
// memory. Each step also moves the tile one row up the grid, so that a warp needs rows only from
// above, which the tile before it has left behind: going down a strip, no cell is computed twice.
#include <algorithm>

#include "ops/heat_steps/tuned/kernels.h"
#include "ops/heat_steps/tuned/walk.cuh"

namespace tno::heat {
namespace {

// Wide, so that little goes to the margins, and three at once, so that two compute while one loads.
using WideTile = TileOf<float, 12, 8, 4, 3>;
// For grids that give a multiprocessor only a tile or so, where a square has the least overlap.
using SquareTile = TileOf<float, 15, 4, 8, 1>;
using DoubleTile = TileOf<double, 12, 4, 4, 3>;

// Calls body(Tile{}, plan) with the tile that should be fastest.
template <class Body>
void with_best_tile(const Grids& grids, int steps, const GpuInfo& gpu, const Body& body) {
  if (grids.dtype == DType::kFloat64) {
    return body(DoubleTile{}, best_plan<DoubleTile>(grids, steps, gpu));
  }
  const Plan wide = best_plan<WideTile>(grids, steps, gpu);
  const Plan square = best_plan<SquareTile>(grids, steps, gpu);
  wide.cost < square.cost ? body(WideTile{}, wide) : body(SquareTile{}, square);
}

// Whether wide tiles have so little to do for each byte, idle lanes included, that their overlap is
// free, and are enough to load while others compute.
bool waits_for_memory(const Pass& pass, const Plan& plan, const GpuInfo& gpu) {
  constexpr double kUpdatesPerByte = 2.25;
  const auto updates = static_cast<double>(plan.steps * plan.strips * WideTile::kWidth);
  const auto bytes = static_cast<double>(pass.width * size_of(pass.from_type));
  return updates <= kUpdatesPerByte * bytes && 2 * plan.blocks() > plan.steps * gpu.multiprocessors;
}

template <class Tile, Direction kDirection, bool kAligned>
__global__ void __launch_bounds__(Tile::kThreads, Tile::kResident)
    many_steps_kernel(const __grid_constant__ Pass pass, const __grid_constant__ Plan plan) {
  walk<Tile, kDirection, kAligned>(pass, plan);
}

template <class Tile, Direction kDirection>
void launch_tiles(const Pass& pass, const Plan& plan, const Context& context) {
  // A block that should have a multiprocessor to itself takes most of its shared memory. Otherwise
  // the next pass, which starts early, would pile its blocks up on whichever are idle.
  const int reserved = Tile::kResident == 1 ? context.gpu.shared_bytes_per_block * 5 / 8 : 0;
  const LaunchShape shape{static_cast<unsigned>(plan.blocks()), Tile::kThreads,
                          std::max(Tile::shared_bytes(plan.steps), reserved)};
  const int multiple = plan.strips > 1 ? Vector<typename Tile::Value>::kSize : Tile::kColumns;
  if (is_vector_aligned(pass.from) && pass.width % multiple == 0) {
    launch<many_steps_kernel<Tile, kDirection, true>>(context, shape, pass, plan);
  } else {
    launch<many_steps_kernel<Tile, kDirection, false>>(context, shape, pass, plan);
  }
}

}  // namespace

int walk_depth(const Grids& grids, int64_t steps, const GpuInfo& gpu) {
  int best_depth = 0;
  double least_cost = 0;
  for (int most = kMostSteps; most >= kMostSteps / 2; most -= 4) {
    const int64_t passes = (steps - 1) / most + 1;
    const int depth = static_cast<int>((steps - 1) / passes + 1);
    with_best_tile(grids, depth, gpu, [&](auto /*tile*/, const Plan& plan) {
      const double cost = plan.cost * static_cast<double>(passes);
      if (best_depth != 0 && cost >= least_cost) return;
      best_depth = depth;
      least_cost = cost;
    });
  }
  return best_depth;
}

void walk_steps(const Pass& pass, int steps, const Context& context) {
  const auto run = [&]<class Tile>(Tile, const Plan& plan) {
    with_direction(pass.direction,
                   [&](auto direction) { launch_tiles<Tile, direction()>(pass, plan, context); });
  };
  if (steps <= kFewSteps && pass.dtype == DType::kFloat64) {
    return run(DoubleTile{}, banded_plan<DoubleTile>(pass, steps, context.gpu));
  }
  if (steps <= kFewSteps && pass.width > SquareTile::kWidth) {
    const Plan banded = banded_plan<WideTile>(pass, steps, context.gpu);
    if (waits_for_memory(pass, banded, context.gpu)) return run(WideTile{}, banded);
  }
  with_best_tile(pass, steps, context.gpu, run);
}

}  // namespace tno::heat
