// Adds the weight gradient's partial sums in a fixed order, unfolds them, and stores them.
//
// Bottleneck: with many terms, L2 latency, so each thread keeps several loads in flight; with few,
// index arithmetic, so the grid mirrors the tiles and only Divisors divide. Blocks are
// small enough to run beside the input gradient's.
#include <utility>

#include "core/divisor.h"
#include "core/element.cuh"
#include "core/launch.cuh"
#include "mma/ring.cuh"
#include "ops/conv2d/recount.cuh"
#include "ops/conv2d/wide/kernels.h"

namespace tno::conv2d::wide {
namespace {

constexpr int kFewLoads = 2;
constexpr int kManyLoads = 8;
constexpr int kMostSharers = 4;
// Left to itself the compiler aims for more blocks, and saves registers by loading one at a time.
constexpr int kBlocksAtOnce = 8;

struct Params {
  Partials partials;
  View4 grad_weight, grad_bias;
  int out_channels;  // Of one group.
  Divisor taps, taps_across, out_blocks;
  Ready ready;
  Recount recount;
};

template <int Lanes>
__device__ __forceinline__ float sum_across(float value) {
#pragma unroll
  for (int distance = kWarpThreads / Lanes; distance < kWarpThreads; distance *= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

// The output channel of a block's first column, and how many of the group's follow.
struct OutBlock {
  int index, first_channel, channels;
};

__device__ __forceinline__ OutBlock out_block_of(const Params& p, uint32_t index) {
  uint32_t group = index;
  const int within = static_cast<int>(p.out_blocks.split(group)) * p.partials.width;
  return {static_cast<int>(index), static_cast<int>(group) * p.out_channels + within,
          min(p.out_channels - within, p.partials.width)};
}

// By one warp.
__device__ __forceinline__ void sum_bias(const Params& p, const OutBlock& block, int column) {
  const Partials& partials = p.partials;
  const int terms = partials.bias_terms;
  float sum = 0;
  for (int first = lane_index(); first < terms; first += kManyLoads * kWarpThreads) {
    float loaded[kManyLoads] = {};
#pragma unroll
    for (int i = 0; i < kManyLoads; ++i) {
      const int64_t term = first + i * kWarpThreads;
      if (term >= terms) continue;
      loaded[i] =
          __ldcg(partials.bias + (term * partials.all_out_blocks() + block.index) * partials.width +
                 column);
    }
#pragma unroll
    for (const float value : loaded) sum += value;
  }
  sum = sum_across<kWarpThreads>(sum);
  if (lane_index() == 0)
    store_any(p.grad_bias, (block.first_channel + column) * p.grad_bias.stride.c, sum);
}

// The terms come in fours, `step` apart.
template <int Loads>
__device__ __forceinline__ void add_terms(float (&sums)[4], const float4* (&terms)[kParities],
                                          int64_t step, int count) {
  for (; count > 0; count -= Loads) {
    float4 loaded[Loads] = {};
#pragma unroll
    for (int i = 0; i < Loads; ++i) {
      if (i < count) loaded[i] = __ldcg(terms[i % kParities]);
      terms[i % kParities] += step;
    }
#pragma unroll
    for (const float4& four : loaded) {
      sums[0] += four.x;
      sums[1] += four.y;
      sums[2] += four.z;
      sums[3] += four.w;
    }
  }
}

// `Sharers` lanes split the terms of the four values that one thread of correlate held together.
// A folded filter has each term once for every parity.
template <int Sharers, int Loads>
__device__ __forceinline__ void sum_weights(const Params& p, unsigned warp, int in_block,
                                            const OutBlock& block) {
  const Partials& partials = p.partials;
  const View4& gradient = p.grad_weight;
  constexpr unsigned kOwners = kWarpThreads / Sharers;
  const int sharer = Sharers == 1 ? 0 : lane_index() / kOwners;
  // With few terms the stores weigh most, so neighbouring lanes follow the gradient's layout.
  const bool taps_first = Sharers == 1 && gradient.stride.w == 1;
  const uint32_t owner = warp * kOwners + lane_index() % kOwners;
  uint32_t rest = taps_first ? owner : owner / kGroupThreads;
  uint32_t kernel_row = p.taps.split(rest);
  const auto s = static_cast<int>(p.taps_across.split(kernel_row));
  const auto r = static_cast<int>(kernel_row);
  const int place = (taps_first ? rest : owner) % kGroupThreads;
  const int octet = taps_first ? rest / kGroupThreads : rest;
  const int thread = Partials::thread_at(place);
  const int warp_channel = in_block * kTileChannels + thread / kWarpThreads * 16;
  if (warp_channel >= gradient.size.c) return;

  const Filter& filter = partials.filter;
  const bool folded = Loads >= kParities && filter.folded;
  const int64_t term_step = partials.offset_of(Sharers, 0, 0, 0) / 4;
  const float4* const first =
      reinterpret_cast<const float4*>(partials.weights +
                                      partials.offset_of(sharer, block.index, in_block, 0)) +
      octet * kGroupThreads + place;
  const float4* terms[kParities];
#pragma unroll
  for (int i = 0; i < kParities; ++i) {
    const int tap =
        folded ? filter.y.folded_tap(i / 2, r) * filter.x.taps + filter.x.folded_tap(i % 2, s)
               : r * filter.x.taps + s;
    terms[i] = first + tap * partials.tap_floats() / 4 + (folded ? 0 : i * term_step);
  }
  float sums[4] = {};
  await_data(p.ready);
  add_terms<Loads>(sums, terms, folded ? term_step : kParities * term_step,
                   ceil_div(partials.terms - sharer, Sharers) * filter.parities());

  // TF32 deals channels to wgmma's rows and columns in its own order: see correlate.
  const bool tf32 = partials.tf32;
  const int row = thread % kWarpThreads / 4;
  const int column = octet * 8 + thread % 4 * 2;
  const int dealt =
      partials.width == 64 ? column % 16 * 4 + column / 16 : column % 8 * 4 + column / 8;
  const int in_channel = warp_channel + (tf32 ? 2 * row : row);
  const int out_channel = tf32 ? dealt : column;
  const int in_step = tf32 ? 1 : 8;
  const int out_step = tf32 ? 4 : 1;
#pragma unroll
  for (float& sum : sums) sum = sum_across<Sharers>(sum);
  const auto is_mine = [&](int i) {
    return i % Sharers == sharer && in_channel + i / 2 * in_step < gradient.size.c &&
           out_channel + i % 2 * out_step < block.channels;
  };
  if (const float all = (sums[0] + sums[1]) + (sums[2] + sums[3]); all != all) {
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {  // The sums rotate, so that they can stay in registers.
      const int out = block.first_channel + out_channel + i % 2 * out_step;
      const float sum =
          is_mine(i) ? p.recount.checked(sums[0], out, in_channel + i / 2 * in_step, r, s) : 0;
      sums[0] = std::exchange(sums[1], std::exchange(sums[2], std::exchange(sums[3], sum)));
    }
  }
  with_element(gradient.dtype, [&](auto tag) {
    using T = decltype(tag);
    T* const corner = &gradient.at<T>(block.first_channel + out_channel, in_channel, r, s);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (is_mine(i))
        corner[gradient.offset(i % 2 * out_step, i / 2 * in_step, 0, 0)] = static_cast<T>(sums[i]);
    }
  });
}

// z is the block of output channels. y is 0 for the bias, then the blocks of input channels.
template <int Sharers, int Loads>
__global__ void __launch_bounds__(kGroupThreads, kBlocksAtOnce)
    sum_terms(const __grid_constant__ Params p) {
  release_next_kernel();
  const unsigned warp = blockIdx.x * kWarpsPerGroup + threadIdx.x / kWarpThreads;
  const OutBlock block = out_block_of(p, blockIdx.z);
  if (blockIdx.y > 0) {
    sum_weights<Sharers, Loads>(p, warp, static_cast<int>(blockIdx.y) - 1, block);
  } else if (p.grad_bias.present()) {
    await_data(p.ready);
    for (int column = warp; column < block.channels; column += gridDim.x * kWarpsPerGroup) {
      sum_bias(p, block, column);
    }
  }
  // One block is enough to keep the stream's order; the others make room.
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1 && blockIdx.z == gridDim.z - 1) {
    await_previous_kernel();
  }
}

template <int Sharers, int Loads>
void launch_sum(const Params& p, int taps, const Context& context) {
  const Partials& partials = p.partials;
  const dim3 blocks(partials.width / 8 * taps * Sharers,
                    1 + (p.grad_weight.present() ? partials.in_blocks : 0),
                    partials.all_out_blocks());
  launch<sum_terms<Sharers, Loads>>(context, {blocks, kGroupThreads}, p);
}

}  // namespace

void sum_partials(const Partials& partials, const View4& grad_weight, const View4& grad_bias,
                  const Recount& recount, Ready ready, const Context& context) {
  const Filter& filter = partials.filter;
  const Dims4 size = grad_weight.present() ? grad_weight.size : Dims4{grad_bias.size.c, 0, 1, 1};
  const auto taps = static_cast<int>(size.h * size.w);
  const Params p{partials,
                 grad_weight,
                 grad_bias,
                 static_cast<int>(size.n / filter.groups),
                 Divisor(taps),
                 Divisor(size.w),
                 Divisor(partials.out_blocks),
                 ready,
                 recount};
  const int terms = partials.terms * filter.parities();
  if (terms > 2 * kManyLoads) {
    launch_sum<kMostSharers, kManyLoads>(p, taps, context);
  } else if (terms > kFewLoads) {
    launch_sum<1, kManyLoads>(p, taps, context);
  } else {
    launch_sum<1, kFewLoads>(p, taps, context);
  }
}

}  // namespace tno::conv2d::wide
