// Sums along rows or planes. Bound by memory, if every access is an aligned pack, though a row may
// start anywhere.
//
// So a team of threads reads all the packs that its row touches, and leaves out the lanes of other
// rows. A pack's products are stored, whole, by the row that its first lane is in.
#include <algorithm>
#include <bit>

#include "core/divisor.h"
#include "ops/arithmetic/sums/terms.cuh"

namespace tno::arithmetic {
namespace {

constexpr int kThreads = 256, kInFlight = 4;

// Where rows are few, each is cut into segments, and a team has one of those.
struct Rows {
  DenseSums job;
  PartialSums results;
  uint32_t teams, segments, segment_length, first_wave;
  int team_shift;
  Divisor by_segments, by_channels;
};

// Also waits for the previous kernel.
template <class T, bool kHasFactor>
__device__ __forceinline__ Compute<T> add_segment(const Rows& plan, uint32_t row, uint32_t segment,
                                                  uint32_t channel, uint32_t member) {
  constexpr int kLanes = Vector<T>::kSize;
  const DenseSums& job = plan.job;
  const bool has_products = kHasFactor && job.products != nullptr;
  const uint32_t begin = row * job.inner, end = begin + job.inner;
  const uint32_t start = begin / kLanes * kLanes + segment * plan.segment_length;
  const uint32_t whole = job.count / kLanes * kLanes;
  const uint32_t stop = min(min(start + plan.segment_length, end), whole);
  const uint32_t turn = kLanes << plan.team_shift;
  if (blockIdx.x < plan.first_wave) {
    const uint32_t ahead = min(stop, start + kInFlight * turn);
#pragma unroll 1
    for (uint32_t index = start + member * kLanes; index < ahead; index += turn) {
      Terms<T, kHasFactor>::prefetch(job, index);
    }
  }
  await_previous_kernel();
  release_next_kernel();

  T scale{}, next_scale{};
  if (has_products) {
    scale = static_cast<const T*>(job.scale)[channel];
    next_scale = static_cast<const T*>(job.scale)[channel + 1 < job.channels ? channel + 1 : 0];
  }

  Compute<T> sum = 0;
  for (uint32_t first = start + member * kLanes; first < stop; first += kInFlight * turn) {
    Terms<T, kHasFactor> terms[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      terms[i].load(job, first + i * turn < stop ? first + i * turn : first);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t index = first + i * turn;
      const int from = static_cast<int>(begin - index), to = static_cast<int>(end - index);
      const uint32_t own = index < stop ? ~0U << max(from, 0) & ~(~0U << min(to, kLanes)) : 0;
      Compute<T> of_pack = 0;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if ((own >> lane & 1) != 0) of_pack += terms[i][lane];
      }
      sum += of_pack;
      if (!has_products || index >= stop || index < begin) continue;
      terms[i].store_products(job, index, [&](int lane) { return lane < to ? scale : next_scale; });
    }
  }
  if (segment == 0 && member == 0) {
#pragma unroll 1
    for (uint32_t i = whole; i < end; ++i) sum += loose_term<T, kHasFactor>(job, i, scale);
  }
  return sum;
}

template <class T, bool kHasFactor>
__global__ void __launch_bounds__(kThreads, kResidentThreads / kThreads)
    row_sums_kernel(const __grid_constant__ Rows plan) {
  __shared__ Compute<T> of_warp[kThreads / kWarp];
  // From the end, where the forward pass has left its operands in the L2 cache.
  const uint32_t block = gridDim.x - 1 - blockIdx.x;
  const int size = 1 << plan.team_shift;
  const uint32_t team = block * (kThreads >> plan.team_shift) + (threadIdx.x >> plan.team_shift);
  const uint32_t member = threadIdx.x & (size - 1);
  uint32_t row = team;
  const uint32_t segment = plan.by_segments.split(row);
  uint32_t image = row;
  const uint32_t channel = plan.by_channels.split(image);
  Compute<T> sum = 0;
  if (team < plan.teams) sum = add_segment<T, kHasFactor>(plan, row, segment, channel, member);
  sum = sum_over_team(sum, min(size, kWarp));
  const uint32_t warp = threadIdx.x / kWarp;
  if (size > kWarp) {
    if (threadIdx.x % kWarp == 0) of_warp[warp] = sum;
    __syncthreads();
  }
  if (member != 0 || team >= plan.teams) return;
#pragma unroll 1
  for (int other = 1; other < size / kWarp; ++other) sum += of_warp[warp + other];
  store_sum<T>(plan.results, (image * plan.segments + segment) * plan.job.channels + channel, sum);
}

}  // namespace

PartialSums row_sums(const DenseSums& job, const Context& context) {
  const uint32_t lanes = lanes_of(job.dtype);
  const uint32_t rows = job.outer * job.channels;
  const uint32_t packs = ceil_div(job.inner + (job.inner % lanes == 0 ? 0 : lanes - 1), lanes);
  // Plain 16-bit sums have so few bytes to a term that a thread needs more of them.
  const uint32_t usual_turns = job.factor == nullptr && size_of(job.dtype) == 2 ? 8 : 4;
  // Products are best stored a whole line at a time.
  const uint32_t fewest_threads = job.products != nullptr ? 8 : packs > 4 ? 2 : 1;
  const uint32_t team =
      std::clamp<uint32_t>(std::bit_ceil(ceil_div(packs, usual_turns)),
                           std::min(std::bit_floor(packs), fewest_threads), kThreads);
  const uint32_t turns = ceil_div(packs, team);
  // Unless whole rows fill the GPU and so save the second launch, short segments balance it best.
  const uint32_t resident = resident_blocks(context.gpu, kThreads);
  const bool fills = rows * 2 >= resident;
  const bool keeps_rows = job.outer == 1 && turns <= (fills ? kMostTermsInTurn : 4 * usual_turns);
  const uint32_t segments = keeps_rows ? 1 : ceil_div(turns, usual_turns);
  const Rows plan{.job = job,
                  .results = take_partial_sums(job, job.outer * segments, context),
                  .teams = rows * segments,
                  .segments = segments,
                  .segment_length = ceil_div(turns, segments) * team * lanes,
                  .first_wave = resident,
                  .team_shift = std::countr_zero(team),
                  .by_segments = Divisor(segments),
                  .by_channels = Divisor(job.channels)};
  const LaunchShape shape{ceil_div(plan.teams, kThreads / team), kThreads};
  with_terms(job.dtype, job.factor != nullptr,
             [&]<class T, bool kHasFactor>(T, std::bool_constant<kHasFactor>) {
               launch<row_sums_kernel<T, kHasFactor>>(context, shape, plan);
             });
  return plan.results;
}

}  // namespace tno::arithmetic
