// Bottleneck: memory, or for a small tensor the time of one trip there. A line is needed three
// times, for its peak, its total and the result. Here a team of threads loads it straight into
// registers, 16 bytes at a time where it can, and stores the result from them.
#include "core/divisor.h"
#include "ops/softmax/tuned/share.cuh"

namespace tno::softmax {
namespace {

struct Plan {
  Job job;
  Teams teams;
  Divisor by_team, by_inner, by_strip;
  bool is_aligned;
};

// A thread takes `run` neighbours of its line, or with 0 every element whose turn it has.
template <class T, class Pass>
__device__ __forceinline__ Share<T, Pass, 1> elements_of(const Plan& plan, uint32_t line,
                                                         const Team& team, int run) {
  const int length = static_cast<int>(plan.job.length), inner = static_cast<int>(plan.job.inner);
  uint32_t slab = line, turns = length - team.member + team.size - 1;
  const int column = plan.by_inner.split(slab);
  plan.by_team.split(turns);
  const int first = run > 0 ? team.member * run : team.member, step = run > 0 ? 1 : team.size;
  auto share = global_share<T, Pass, 1>(plan.job, (slab * length + first) * inner + column,
                                        step * inner, run > 0 ? length - first : turns);
  if (plan.job.is_transposed) {
    constexpr int kLast = Pass::kOperands - 1;
    share.from[kLast] = static_cast<const T*>(plan.job.operands[kLast]) + line * length + first;
    share.from_steps[kLast] = step;
  }
  return share;
}

// From a thread's summary to its line's, where a block's threads take `lines` lines in turn.
template <class Pass, class F>
__device__ __forceinline__ Summary<F> merge_strip(const Summary<F>& own, int lines) {
  __shared__ Summary<F> of_warps[kMostThreads];
  const int lane = threadIdx.x % kWarp, entries = blockDim.x / kWarp * lines;
  const Summary<F> warp = merge_lanes<Pass>(own, kWarp, lines);
  if (lane < lines) of_warps[threadIdx.x / kWarp * lines + lane] = warp;
  __syncthreads();
  return merge_lanes<Pass>(
      merge_all<Pass>(of_warps + lane, (entries - lane + kWarp - 1) / kWarp, kWarp), kWarp, lines);
}

template <class T, class Pass, Items kKind, int kItems>
__global__ void __launch_bounds__(kMostThreads, 2)
    direct_kernel(const __grid_constant__ Plan plan) {
  using F = Compute<T>;
  constexpr bool kIsStrip = kKind == Items::kStrip,
                 kInElements = kIsStrip || kKind == Items::kElements;
  constexpr int kLanes = kInElements ? 1 : Vector<T>::kSize, kBody = kItems * kLanes;
  constexpr bool kHasEdges = kKind == Items::kVectorsAndEdges;
  const Job& job = plan.job;
  uint32_t outer = threadIdx.x;
  const uint32_t inner = (kIsStrip ? plan.by_strip : plan.by_team).split(outer);
  const uint32_t line_in_block = kIsStrip ? inner : outer;
  const Team team{plan.teams.size, static_cast<int>(kIsStrip ? outer : inner)};
  const int64_t line = int64_t{block_number(!Pass::kHasPeak)} * plan.teams.in_block + line_in_block;

  Share<T, Pass, kLanes> body;
  Share<T, Pass, 1> head{}, tail{};
  if constexpr (kInElements) {
    body = elements_of<T, Pass>(plan, line, team, kIsStrip && plan.teams.in_runs ? kItems : 0);
  } else {
    const Row<T> row(line, kHasEdges ? job.length : job.length & -kLanes);
    uint32_t count = static_cast<int>(row.vectors) - team.member + team.size - 1;
    plan.by_team.split(count);
    body = global_share<T, Pass, kLanes>(job, row.body + team.member * kLanes, team.size * kLanes,
                                         count);
    head = row.template head_share<Pass>(job, team.member);
    tail = row.template tail_share<Pass>(job, team.member);
  }
  if (line >= job.lines()) body.count = head.count = tail.count = 0;
  await_previous_kernel();
  release_next_kernel();

  Held<Pass, F, kBody + (kHasEdges ? 2 : 0)> held;
  const auto load = [&]<Load kLoad>() {
    body.template load<kLoad, 0, kItems>(held);
    if constexpr (kHasEdges) {
      head.template load<Load::kPlain, 0, 1, kBody>(held);
      tail.template load<Load::kPlain, 0, 1, kBody + 1>(held);
    }
  };
  if constexpr (kIsStrip) {
    if (plan.teams.in_runs && plan.is_aligned) {
      body.template load_run<kItems>(held);
    } else {
      load.template operator()<Load::kPlain>();
    }
  } else if constexpr (kInElements) {
    load.template operator()<Load::kPlain>();
  } else if (plan.is_aligned) {
    load.template operator()<Load::kOnce>();
  } else {
    load.template operator()<Load::kMisaligned>();
  }
  if constexpr (kIsStrip) {
    held.finish(1, true,
                [&](const Summary<F>& own) { return merge_strip<Pass>(own, plan.teams.in_block); });
  } else {
    held.finish(team.lanes(), team.size > kWarp,
                [&](const Summary<F>& warp) { return team.merge_warps<Pass>(warp); });
  }
  body.template store<0, kItems>(held);
  if constexpr (kHasEdges) {
    head.template store<0, 1, kBody>(held);
    tail.template store<0, 1, kBody + 1>(held);
  }
}

template <class T, class Pass, Items kKind, int kItems = 1>
void launch_teams(const Plan& plan, const Context& context) {
  if constexpr (kItems < most_items(sizeof(T), !Pass::kHasPeak, kKind)) {
    if (plan.teams.items > kItems) return launch_teams<T, Pass, kKind, 2 * kItems>(plan, context);
  }
  const LaunchShape shape{static_cast<unsigned>(ceil_div(plan.job.lines(), plan.teams.in_block)),
                          static_cast<unsigned>(plan.teams.size * plan.teams.in_block)};
  launch<direct_kernel<T, Pass, kKind, kItems>>(context, shape, plan);
}

}  // namespace

void direct_softmax(const Job& job, const Teams& teams, const Context& context) {
  const Plan plan{job,
                  teams,
                  Divisor(teams.size),
                  Divisor(static_cast<uint32_t>(job.inner)),
                  Divisor(teams.in_block),
                  has_aligned_operands(job)};
  with_tuned_pass(job, [&]<class T, class Pass>(T, Pass) {
    switch (teams.kind) {
      case Items::kElements:
        return launch_teams<T, Pass, Items::kElements>(plan, context);
      case Items::kStrip:
        return launch_teams<T, Pass, Items::kStrip, 4>(plan, context);
      case Items::kVectors:
        return launch_teams<T, Pass, Items::kVectors>(plan, context);
      case Items::kVectorsAndEdges:
        // Only the long edges of 16-bit types need a thread for every vector of a row.
        return launch_teams<T, Pass, Items::kVectorsAndEdges, sizeof(T) == 2 ? 1 : 2>(plan,
                                                                                      context);
    }
  });
}

}  // namespace tno::softmax
