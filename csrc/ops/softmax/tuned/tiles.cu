// Bottleneck: memory, where lines that are short or strided would be reached a few bytes at a time.
// Here a block copies a tile of lines into shared memory in aligned vectors, works on it there and
// copies it out. A channels-last input or gradient is transposed on the way, for no more traffic.
#include "ops/softmax/tuned/parts.cuh"
#include "ops/softmax/tuned/runs.cuh"
#include "ops/softmax/tuned/share.cuh"

namespace tno::softmax {
namespace {

struct Plan {
  Job job;
  Tiling tiling;
  Divisor by_across, by_columns, by_team;
  Movers first_movers, transposed_movers;
};

// One block's tile: where it starts, and how much of it lies within the array.
struct Tile {
  int64_t slab, row, column;
  int part, slabs, rows, columns;

  __device__ __forceinline__ Tile(const Plan& plan, uint32_t number, int own_part)
      : part(own_part) {
    const Tiling& tiling = plan.tiling;
    row = int64_t{part} * tiling.rows;
    column = int64_t{plan.by_across.split(number)} * tiling.advance;
    slab = int64_t{number} * tiling.slabs;
    slabs = min(int64_t{tiling.slabs}, plan.job.outer - slab);
    rows = max(min(int64_t{tiling.rows}, plan.job.length - row), int64_t{0});
    columns = min(int64_t{tiling.columns}, plan.job.inner - column);
  }

  template <class T>
  __device__ __forceinline__ Runs<T> runs(const Plan& plan) const {
    const int64_t first = (slab * plan.job.length + row) * plan.job.inner + column;
    return {plan.tiling.first, plan.first_movers, first, slabs * rows, columns};
  }

  template <class T>
  __device__ __forceinline__ Runs<T> transposed_runs(const Plan& plan) const {
    const int64_t first = (slab * plan.job.inner + column) * plan.job.length + row;
    return {plan.tiling.second, plan.transposed_movers, first, slabs * columns, rows};
  }
};

// Calls body<kLeast, kMost>() for the first size that holds `count`, if it is within kLimit.
template <int kLimit, int kLeast, int kMost, int... kLarger, class Body>
__device__ __forceinline__ void with_size(int count, const Body& body) {
  if constexpr (kMost < kLimit) {
    if (count > kMost) return with_size<kLimit, kMost, kLarger...>(count, body);
  }
  body.template operator()<kLeast, kMost>();
}

// Works through the lines of a tile that is in shared memory.
template <class T, class Pass>
class Lines {
 public:
  using F = Compute<T>;
  using Elements = Share<T, Pass, 1>;

  __device__ __forceinline__ Lines(const Plan& plan, const Parts& parts, const Tile& tile,
                                   const T* last, T* result)
      : plan_(plan), parts_(parts), tile_(tile), last_(last), result_(result) {
    team_ = {plan.tiling.team, static_cast<int>(plan.by_team.split(own_line_))};
  }

  __device__ __forceinline__ void run() const {
    constexpr int kMostHeld = most_held(sizeof(T), !Pass::kHasPeak);
    const int most = in_teams(tile_.rows + team_.size - 1);
    if (parts_.stage != Stage::kWhole || most > kMostHeld) return sweep();
    with_size<kMostHeld, 0, 2, 4, 8, 12, 16, 20, 24, 28, 32>(most, [&]<int kLeast, int kMost>() {
      for_each_line([&](const Elements& share, bool live, int /*column*/) {
        Held<Pass, F, kMost> held{};
        if (live) share.template load<Load::kPlain, kLeast, kMost>(held);
        held.finish(team_.lanes(), team_.size > kWarp || parts_.cluster_blocks > 1,
                    [&](const Summary<F>& warp) { return merge(warp); });
        if (live) share.template store<kLeast, kMost>(held);
      });
    });
  }

 private:
  static constexpr int kLast = Pass::kOperands - 1;

  __device__ __forceinline__ int in_teams(uint32_t count) const {
    plan_.by_team.split(count);
    return count;
  }

  __device__ __forceinline__ Summary<F> merge(Summary<F> own) const {
    return parts_.merge<Pass>(own, team_, own_line_, tile_.part);
  }

  __device__ __forceinline__ void sweep() const {
    for_each_line([&](Elements share, bool live, int column) {
      if (!live) share.count = 0;
      const int64_t line = tile_.slab * plan_.job.inner + tile_.column + column;
      Summary<F>* parts = parts_.stored<F>(line);
      Summary<F> summary{};
      if (parts_.stage != Stage::kFinish) {
        summary = merge(merge_lanes<Pass>(share.summarise(), team_.lanes()));
      } else if (live) {
        summary = parts[0];
      }
      if (parts_.stage != Stage::kSummarise) return share.finish(summary);
      if (live && team_.member == 0) parts[tile_.part] = summary;
    });
  }

  // Calls visit(share, whether the line exists, its column) in all threads of a warp or in none.
  template <class Visit>
  __device__ __forceinline__ void for_each_line(const Visit& visit) const {
    const Tiling& tiling = plan_.tiling;
    const bool transposed = plan_.job.is_transposed;
    const int pitch = tiling.first.pitch, teams = in_teams(blockDim.x);
    Elements share;
    share.count = in_teams(tile_.rows - team_.member + team_.size - 1);
    share.from_steps[0] = share.to_step = team_.size * pitch;
    share.from_steps[kLast] = transposed ? team_.size : share.to_step;
#pragma unroll 1
    for (int done = 0; done < tile_.slabs * tiling.columns; done += teams) {
      const int line = done + own_line_;
      uint32_t slab = line;
      const int column = plan_.by_columns.split(slab);
      const int at = (slab * tiling.rows + team_.member) * pitch + column;
      share.from[0] = share.to = result_ + at;
      share.from[kLast] = last_ + (transposed ? line * tiling.second.pitch + team_.member : at);
      visit(share, static_cast<int>(slab) < tile_.slabs && column < tile_.columns, column);
    }
  }

  const Plan& plan_;
  const Parts& parts_;
  const Tile& tile_;
  const T* last_;  // Of the operands.
  T* result_;
  Team team_;
  uint32_t own_line_ = threadIdx.x;
};

template <class T, class Pass>
__global__ void __launch_bounds__(kMostThreads, 2)
    tiles_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Parts parts) {
  const Job& job = plan.job;
  uint32_t number = 0;
  const int part = parts.find(number);
  const Tile tile(plan, number, part);
  const Runs<T> runs = tile.runs<T>(plan);
  T* const first = reinterpret_cast<T*>(dynamic_shared_memory());
  T* const second = first + plan.tiling.first.elements;
  constexpr int kLast = Pass::kOperands - 1;
  T* last = kLast == 0 && !job.is_transposed ? first : second;
  const auto operand = [&](int k) { return static_cast<const T*>(job.operands[k]); };
  parts.open_mailbox();
  await_previous_kernel();
  release_next_kernel();

  if constexpr (kLast > 0) runs.start_loading(operand(0), job.count(), first);
  if (job.is_transposed) {
    const Runs<T> lines = tile.transposed_runs<T>(plan);
    lines.start_loading(operand(kLast), job.count(), last);
    last += lines.origin();
  } else {
    runs.start_loading(operand(kLast), job.count(), last);
    last += runs.origin();
  }
  await_fetches();
  __syncthreads();

  Lines<T, Pass>(plan, parts, tile, last, first + runs.origin()).run();
  if (parts.stage == Stage::kSummarise) return;
  __syncthreads();
  const bool overlaps = plan.tiling.advance < plan.tiling.columns;
  runs.store(first, static_cast<T*>(job.result), overlaps && tile.column > 0,
             overlaps && tile.column + tile.columns < job.inner ? plan.tiling.advance : 0);
}

}  // namespace

void softmax_of_tiles(const Job& job, const Tiling& tiling, const Context& context) {
  const int lanes = lanes_of(job);
  const int period = tiling.advance < tiling.columns ? 2 * lanes : lanes;
  const auto movers = [&](const Staging& staging, int rows, int columns) {
    return Movers(staging, tiling.slabs * rows, ceil_div(columns, lanes), period, tiling.threads);
  };
  const Plan plan{job,
                  tiling,
                  Divisor(static_cast<uint32_t>(tiling.across)),
                  Divisor(tiling.columns),
                  Divisor(tiling.team),
                  movers(tiling.first, tiling.rows, tiling.columns),
                  movers(tiling.second, tiling.columns, tiling.rows)};
  const int64_t tiles = ceil_div(job.outer, tiling.slabs) * tiling.across;
  with_tuned_pass(job, [&]<class T, class Pass>(T, Pass) {
    launch_parts<tiles_kernel<T, Pass>, T, Pass>(plan, tiling.split, tiles, tiling.threads,
                                                 context);
  });
}

}  // namespace tno::softmax
