// Bottleneck: the ends of each pass, when a multiprocessor gets only one tile: the walk launches,
// loads and stores every 20 steps, and over half of what it computes is margin. Here a tile stays
// in registers for all the steps. Every few, it trades a thin halo with the eight around it through
// the L2 cache, and waits for those alone. The limits are then that wait and the issue of
// instructions.
#include <algorithm>

#include "core/launch_together.cuh"
#include "ops/heat_steps/tuned/kernels.h"
#include "ops/heat_steps/tuned/mailbox.cuh"
#include "ops/heat_steps/tuned/resident_patch.cuh"

namespace tno::heat {
namespace {

template <class F, int Rows, int MostWarps>
struct PatchesOf {
  using Value = F;
  static constexpr int kRows = Rows, kMostWarps = MostWarps;
};

// Calls body(Patches{}) with each size. A patch leaves room for the adjoint's copy of its cells.
template <class Body>
void for_each_size(DType dtype, const Body& body) {
  if (dtype == DType::kFloat64) return body(PatchesOf<double, 11, 8>{});
  body(PatchesOf<float, 11, 12>{});
  body(PatchesOf<float, 17, 12>{});
}

struct Job {
  Pass pass;
  ResidentPlan plan;
  int steps;
  void* copies;
};

// Shared memory has two buffers, which steps take turns with, of two rows for each warp. A row of
// zeros at either end stands for what the ring is handed from outside.
TNO_HOST_DEVICE int buffer_cells(int warps) { return (2 * warps + 2) * kResidentWidth; }

template <class Patches, Direction kDirection>
__global__ void __launch_bounds__(Patches::kMostWarps* kLanes, 1)
    resident_steps_kernel(const __grid_constant__ Job job) {
  using F = typename Patches::Value;
  constexpr int kRows = Patches::kRows;
  const Pass& pass = job.pass;
  const Cuts &down = job.plan.down, &across = job.plan.across;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kLanes, 0), warps = job.plan.warps;
  const int band = blockIdx.x / across.pieces, strip = blockIdx.x % across.pieces;
  // The last band ends with the grid, which puts the ring on the rim of a patch.
  const int top = min(band * down.stride, max(down.size - warps * kRows, 0)) + warp * kRows;
  const int column = strip * across.stride + lane() * kResidentColumns;

  const auto lane_cells = [&](Span rows, Span columns) {
    CellBits bits{rows_between(top, rows.begin, rows.end), 0};
#pragma unroll
    for (int c = 0; c < kResidentColumns; ++c) bits.columns |= columns.holds(column + c) << c;
    return bits;
  };
  // What the tile owns, grown by `halos`. Cuts fall between lanes.
  const auto owned = [&](int halos) {
    return lane_cells(down.span(band, halos), across.span(strip, halos));
  };
  const auto owned_rows = [&](int halos) {
    const CellBits bits = owned(halos);
    return bits.columns != 0 ? bits.rows : 0;
  };
  const Mailbox<F, kRows> mailbox(static_cast<F*>(job.copies), job.plan, top, column,
                                  owned_rows(0) & ~owned_rows(-1), owned_rows(1) & ~owned_rows(0));
  const CellBits inner{inner_rows(top, pass.height), lane_cells({}, {1, across.size - 1}).columns};
  using Cells = ResidentPatch<F, kDirection, kRows>;
  const bool inner_middle =
      __syncthreads_and(Cells::has_inner_middle(inner) || column >= across.size) != 0;

  F* const shared = reinterpret_cast<F*>(dynamic_shared_memory());
  for (int i = threadIdx.x; i < 2 * buffer_cells(warps); i += blockDim.x) shared[i] = 0;
  F* const rim = shared + (2 * warp + 1) * kResidentWidth;
  await_previous_kernel();

  Cells patch;
  const int first = top * across.size + column;
  with_stored_type<F>(pass.from_type, [&]<class T>(T) {
    patch.load(static_cast<const T*>(pass.from) + first, across.size, owned(1));
  });
  mailbox.open();

  const auto take_steps = [&]<bool kInnerMiddle>() {
    patch.template take_steps<kInnerMiddle>(
        job.steps, job.plan.period, inner, rim, buffer_cells(warps),
        [&](int number, auto& cells) { mailbox.trade(number, cells); });
  };
  inner_middle ? take_steps.template operator()<true>() : take_steps.template operator()<false>();

  release_next_kernel();
  with_stored_type<F>(pass.to_type, [&]<class T>(T) {
    patch.store(static_cast<T*>(pass.to) + first, across.size, owned(0));
  });
}

template <class Patches, Direction kDirection>
bool launch_job(const Job& job, const Context& context) {
  const LaunchShape shape{static_cast<unsigned>(job.plan.tiles()),
                          static_cast<unsigned>(job.plan.warps * kLanes),
                          2 * buffer_cells(job.plan.warps) * size_of(job.pass.dtype)};
  return launch_together<resident_steps_kernel<Patches, kDirection>>(context, shape, job);
}

}  // namespace

bool try_resident_steps(const Pass& pass, int64_t steps, const Context& context) {
  std::optional<ResidentPlan> plan;
  bool (*launch_best)(const Job&, const Context&) = nullptr;
  for_each_size(pass.dtype, [&]<class Patches>(Patches) {
    const auto other = plan_resident(pass, Patches::kRows, Patches::kMostWarps, context.gpu);
    if (!other || (plan && plan->cycles <= other->cycles)) return;
    plan = other;
    with_direction(pass.direction,
                   [&](auto direction) { launch_best = launch_job<Patches, direction()>; });
  });
  if (!plan) return false;

  const auto take_cells = [&](int64_t count) {
    return context.workspace->take(count * size_of(pass.dtype));
  };
  Job job{pass, *plan, 0, take_cells(int64_t{kCopies} * cells_of_copy(*plan))};
  // All tiles load before any stores, so the launches in between may work in place.
  void* const between = steps > kLongestLaunch ? take_cells(pass.cells()) : nullptr;
  for (int64_t to_go = steps; to_go > 0; to_go -= job.steps) {
    job.steps = static_cast<int>(std::min<int64_t>(to_go, kLongestLaunch));
    job.pass.to = job.steps == to_go ? pass.to : between;
    job.pass.to_type = job.steps == to_go ? pass.to_type : pass.dtype;
    if (!launch_best(job, context)) return false;
    job.pass.from = between;
    job.pass.from_type = pass.dtype;
  }
  return true;
}

}  // namespace tno::heat
