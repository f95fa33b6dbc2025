// Large sums for a bias row, or for the channels of small planes. Bound by memory, if every
// access is an aligned pack, though a row or a plane may have any length.
//
// A block has a tile of whole channels, and a thread one column of the packs that cover it. It goes
// through rows that lie a whole number of packs apart, so its lanes meet the same channels all the
// way. Only at the end does the block line the lanes up, in shared memory.
#include <algorithm>
#include <bit>
#include <numeric>

#include "core/divisor.h"
#include "ops/arithmetic/sums/terms.cuh"

namespace tno::arithmetic {
namespace {

constexpr int kThreads = 512;
template <bool kHasFactor>
constexpr int kPacksInFlight = kHasFactor ? 3 : 6;
constexpr uint32_t kTogether = 8;  // The rows that a thread adds up in shared memory at a turn.

// A block's threads are [down][across]. All else counts elements.
struct Columns {
  DenseSums job;
  PartialSums results;
  uint32_t periods, periods_shift;  // In one row. If more than one, there is one tile.
  uint32_t tile_channels, across, down, tiles, parts, turn;
  int team_shift;  // For the threads that add up one channel.
  Divisor by_across, by_tiles, by_parts, by_inner, by_channels, by_batches, by_turn, by_width;
};

struct Column {
  uint32_t begin, end;   // Of its batch.
  uint32_t index, last;  // Of its first and last packs.
  uint32_t more_turns;   // After the first.
  int position;          // Of a pack in the tile; it may hang over either edge.
  int tile_width;
  uint32_t first_channel, first_scale;
};

template <class T, bool kHasFactor>
__device__ __forceinline__ void add_column(const Columns& plan, const Column& column,
                                           Compute<T> (&sums)[Vector<T>::kSize]) {
  constexpr int kLanes = Vector<T>::kSize, kInFlight = kPacksInFlight<kHasFactor>;
  const DenseSums& job = plan.job;
  const bool has_products = kHasFactor && job.products != nullptr;
  FullPack<T> scale{};
  if (has_products) {
    scale.fill([&](int lane) {
      uint32_t cell = column.first_channel * job.inner + max(column.position + lane, 0);
      plan.by_inner.split(cell);
      return static_cast<const T*>(job.scale)[column.first_scale + plan.by_channels.split(cell)];
    });
  }

  // From the end, where the forward pass has left its operands in the L2 cache.
  const uint32_t turn = plan.turn, last = column.last, more_turns = column.more_turns;
  const bool last_is_cut = last + kLanes > column.end;
  const bool first_is_cut = column.index < column.begin && (!last_is_cut || more_turns > 0);
  uint32_t index = last - (last_is_cut ? turn : 0);
  for (int left = static_cast<int>(more_turns) + 1 - last_is_cut - first_is_cut; left > 0;
       left -= kInFlight, index -= kInFlight * turn) {
    Terms<T, kHasFactor> terms[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (i < left) terms[i].load(job, index - i * turn);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] += terms[i][lane];
      // Of two tiles that share a pack, the one that has its first lane stores the products.
      if (!has_products || i >= left || column.position < 0) continue;
      terms[i].store_products(job, index - i * turn, [&](int lane) { return scale[lane]; });
    }
  }

  // Packs that an end of the batch goes through.
#pragma unroll 1
  for (int cut = first_is_cut ? 0 : 1; cut < (last_is_cut ? 2 : 1); ++cut) {
    const uint32_t first = cut == 0 ? column.index : last;
    const auto is_own = [&](int lane) {
      return first + lane >= column.begin && first + lane < column.end &&
             column.position + lane >= 0 && column.position + lane < column.tile_width;
    };
    Terms<T, kHasFactor> terms;
    terms.load_lanes(job, first, is_own);
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      sums[lane] += terms[lane];
      if (has_products && is_own(lane))
        static_cast<T*>(job.products)[first + lane] = terms.product(lane, scale[lane]);
    }
  }
}

// Leaves the sum over the rows of read(row, column) in shared[column].
template <class F, class Read>
__device__ __forceinline__ void add_rows(const Read& read, uint32_t rows, uint32_t width,
                                         const Divisor& by_width, F* shared) {
  const auto shrink = [&](const auto& from) {
    const uint32_t left = ceil_div(rows, kTogether);
#pragma unroll 1
    for (uint32_t own = threadIdx.x; own < left * width; own += blockDim.x) {
      uint32_t first = own;
      const uint32_t column = by_width.split(first);
      F terms[kTogether], sum = 0;
#pragma unroll
      for (uint32_t i = 0; i < kTogether; ++i)
        terms[i] = first + i * left < rows ? from(first + i * left, column) : 0;
#pragma unroll
      for (const F term : terms) sum += term;
      shared[own] = sum;
    }
    __syncthreads();
    return left;
  };
  rows = shrink(read);
#pragma unroll 1
  while (rows > 1) {
    rows = shrink([&](uint32_t row, uint32_t column) { return shared[row * width + column]; });
  }
}

template <class T, bool kHasFactor>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    column_sums_kernel(const __grid_constant__ Columns plan) {
  using F = Compute<T>;
  constexpr int kLanes = Vector<T>::kSize;
  const DenseSums& job = plan.job;
  auto* of_threads = reinterpret_cast<F*>(dynamic_shared_memory());
  F* shared = of_threads + blockDim.x * kLanes;
  uint32_t y = threadIdx.x, batch = gridDim.x - 1 - blockIdx.x;
  const uint32_t x = plan.by_across.split(y), tile = plan.by_tiles.split(batch);
  const uint32_t part = plan.by_parts.split(batch), period = job.channels * job.inner;
  uint32_t repeat = batch;
  const uint32_t own_batch = plan.by_batches.split(repeat);
  Column column{.begin = batch * job.outer * period,
                .end = (batch + 1) * job.outer * period,
                .first_channel = tile * plan.tile_channels,
                .first_scale = own_batch * job.channels};
  const uint32_t channels = min(plan.tile_channels, job.channels - column.first_channel);
  const uint32_t row_length = plan.periods * period;
  const uint32_t corner =
      column.begin + part * plan.down * row_length + column.first_channel * job.inner;
  const uint32_t start = corner + y * row_length;
  column.index = (start / kLanes + x) * kLanes;
  column.position = static_cast<int>(column.index - start);
  column.tile_width = static_cast<int>(plan.periods * channels * job.inner);
  const bool has_work =
      y < plan.down && column.position < column.tile_width && column.index < column.end;
  if (has_work) {
    column.more_turns = column.end - 1 - column.index;
    column.last = column.end - 1 - plan.by_turn.split(column.more_turns);
#pragma unroll 1
    for (uint32_t i = 0; i <= column.more_turns && i < kPacksInFlight<kHasFactor>; ++i) {
      Terms<T, kHasFactor>::prefetch(job, column.last - i * plan.turn);
    }
  }
  await_previous_kernel();
  release_next_kernel();

  F sums[kLanes] = {};
  if (has_work) add_column<T, kHasFactor>(plan, column, sums);
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) of_threads[threadIdx.x * kLanes + lane] = sums[lane];
  __syncthreads();
  const auto of_thread = [&](uint32_t nth_period, uint32_t position) {
    const uint32_t row = nth_period >> plan.periods_shift, in_row = nth_period & (plan.periods - 1);
    const uint32_t lead = (corner + row * row_length) % kLanes;
    return of_threads[row * plan.across * kLanes + lead + in_row * period + position];
  };
  add_rows(of_thread, plan.down * plan.periods, plan.tile_channels * job.inner, plan.by_width,
           shared);

  const uint32_t first_sum =
      ((repeat * plan.parts + part) * job.batches + own_batch) * job.channels +
      column.first_channel;
  const uint32_t team = 1U << plan.team_shift, member = threadIdx.x & (team - 1);
#pragma unroll 1
  for (uint32_t done = 0; done < channels; done += blockDim.x >> plan.team_shift) {
    const uint32_t channel = done + (threadIdx.x >> plan.team_shift);
    F sum =
        channel < channels ? sum_of_run(shared + channel * job.inner, member, job.inner, team) : 0;
    sum = sum_over_team(sum, static_cast<int>(team));
    if (member == 0 && channel < channels) store_sum<T>(plan.results, first_sum + channel, sum);
  }
}

// Sets the tiles and the threads' arrangement. False if one channel is too wide for a block.
bool choose_tiles(Columns& plan, uint32_t wanted_across) {
  constexpr uint32_t kNarrowRow = 16;  // Packs.
  const DenseSums& job = plan.job;
  const uint32_t lanes = lanes_of(job.dtype), period = job.channels * job.inner;
  const uint32_t in_step = lanes / std::gcd(period, lanes);  // Periods that are whole packs.
  plan.periods = period < kNarrowRow * lanes ? in_step : 1;
  const uint32_t row_step = in_step / plan.periods, most_across = kThreads / row_step;
  if (plan.periods > 1) {
    plan.tile_channels = job.channels;
  } else {
    // Tiles that are whole packs need no pack twice.
    const uint32_t fitting =
        std::max((std::min(wanted_across, most_across) - (in_step > 1)) * lanes / job.inner, 1U);
    const uint32_t aligned = lanes / std::gcd(job.inner, lanes);
    const uint32_t unit = in_step == 1 && fitting >= aligned ? aligned : 1;
    const uint32_t tiles = ceil_div(job.channels, fitting / unit * unit);
    plan.tile_channels = std::min(round_up(ceil_div(job.channels, tiles), unit), job.channels);
  }
  plan.tiles = ceil_div(job.channels, plan.tile_channels);
  const uint32_t width = plan.periods * plan.tile_channels * job.inner;
  const uint32_t batch_step = job.batches * job.repeats > 1 ? job.outer * period : 0;
  const uint32_t alignment =
      std::gcd(std::gcd(std::gcd(width, plan.periods * period), batch_step), lanes);
  plan.across = ceil_div(width + lanes - alignment, lanes);
  if (plan.across > most_across) return false;
  plan.down = std::min(most_across / plan.across, ceil_div(job.outer, in_step)) * row_step;
  return true;
}

}  // namespace

std::optional<PartialSums> try_column_sums(const DenseSums& job, const Context& context) {
  constexpr uint32_t kUsualTurns = 6;
  const uint32_t lanes = lanes_of(job.dtype), batches = job.batches * job.repeats;
  const uint32_t resident = resident_blocks(context.gpu, kThreads);
  const uint32_t for_one_wave = ceil_div(ceil_div(job.channels, resident) * job.inner, lanes) + 1;
  const uint32_t usual_across = job.inner == 1 ? 64 : std::clamp(for_one_wave, 32U, 128U);
  Columns plan;
  plan.job = job;
  const uint32_t for_few_rows = kThreads / ceil_div(job.outer, kUsualTurns);
  if (!choose_tiles(plan, std::max(usual_across, for_few_rows))) return std::nullopt;
  const uint32_t tiles = plan.tiles * batches;
  const uint32_t turns = ceil_div(job.outer, plan.periods * plan.down);
  plan.parts = turns <= 2 * kUsualTurns ? 1 : std::clamp(resident / tiles, 1U, turns / kUsualTurns);
  plan.parts = std::max(plan.parts, ceil_div(turns, kMostTermsInTurn));
  const uint32_t team =
      std::clamp<uint32_t>(std::min(kThreads / plan.tile_channels, job.inner), 1, kWarp);
  plan.team_shift = std::bit_width(team) - 1;
  plan.by_width = Divisor(plan.tile_channels * job.inner);
  plan.periods_shift = std::countr_zero(plan.periods);
  plan.by_across = Divisor(plan.across);
  plan.by_tiles = Divisor(plan.tiles);
  plan.by_parts = Divisor(plan.parts);
  plan.by_inner = Divisor(job.inner);
  plan.by_channels = Divisor(job.channels);
  plan.by_batches = Divisor(job.batches);
  plan.turn = plan.parts * plan.down * plan.periods * job.channels * job.inner;
  plan.by_turn = Divisor(plan.turn);
  plan.results = take_partial_sums(job, job.repeats * plan.parts, context);
  const uint32_t shrunk =
      ceil_div(plan.down * plan.periods, kTogether) * plan.tile_channels * job.inner;
  const int shared_bytes =
      static_cast<int>(kThreads * lanes + shrunk) * size_of(partials_dtype(job.dtype));
  const LaunchShape shape{tiles * plan.parts, kThreads, shared_bytes};
  with_terms(job.dtype, job.factor != nullptr,
             [&]<class T, bool kHasFactor>(T, std::bool_constant<kHasFactor>) {
               launch<column_sums_kernel<T, kHasFactor>>(context, shape, plan);
             });
  return plan.results;
}

}  // namespace tno::arithmetic
