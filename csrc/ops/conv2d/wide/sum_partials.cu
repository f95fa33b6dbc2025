// Adds the weight gradient's partial sums in a fixed order, unfolds them, and stores them.
//
// Bottleneck: L2 latency. Each thread keeps several loads in flight, and blocks are small enough to
// run beside the input gradient's.
#include "core/element.cuh"
#include "core/launch.cuh"
#include "mma/ring.cuh"
#include "ops/conv2d/wide/kernels.h"

namespace tno::conv2d::wide {
namespace {

constexpr int kLoadsInFlight = 8;
// Left to itself the compiler aims for more blocks, and saves registers by loading one at a time.
constexpr int kBlocksAtOnce = 8;

struct Params {
  Partials partials;
  View4 grad_weight, grad_bias;
  unsigned bias_blocks;
  Ready ready;
};

// A warp for each channel.
__device__ __forceinline__ void sum_bias(const Params& p, int channel) {
  if (channel >= p.grad_bias.size.c) return;
  const GradientTiling& tiling = p.partials.tiling;
  const int terms = tiling.splits * p.partials.stencil.planes * Partials::kBiasWarps;
  float sum = 0;
  for (int64_t first = lane_index(); first < terms; first += kLoadsInFlight * kWarpThreads) {
    float loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t term = first + i * kWarpThreads;
      if (term >= terms) continue;
      loaded[i] = __ldcg(p.partials.bias + term * tiling.out_blocks * tiling.width + channel);
    }
#pragma unroll
    for (const float value : loaded) sum += value;
  }
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    sum += __shfl_xor_sync(~0U, sum, distance);
  }
  if (lane_index() == 0) store_any(p.grad_bias, channel * p.grad_bias.stride.c, sum);
}

// `Sharers` lanes split the terms of the four values that one thread of correlate held together.
template <int Sharers>
__device__ __forceinline__ void sum_weights(const Params& p, unsigned block) {
  const GradientTiling& tiling = p.partials.tiling;
  const Stencil& stencil = p.partials.stencil;
  constexpr int kOwners = kWarpThreads / Sharers;
  const int sharer = lane_index() / kOwners;
  uint32_t owner =
      (block * kWarpsPerGroup + threadIdx.x / kWarpThreads) * kOwners + lane_index() % kOwners;
  const auto take = [&](uint32_t count) {
    const auto digit = static_cast<int>(owner % count);
    owner /= count;
    return digit;
  };
  // With few terms the stores weigh most, so neighbouring lanes follow the gradient's layout.
  const bool taps_first = Sharers == 1 && p.grad_weight.stride.w == 1;
  int kernel_tap = taps_first ? take(kKernel * kKernel) : 0;
  const int place = take(kGroupThreads);
  if (!taps_first) kernel_tap = take(kKernel * kKernel);
  const int thread = Partials::thread_at(place);
  const int r = kernel_tap / kKernel;
  const int s = kernel_tap % kKernel;
  const int octets = tiling.width / 8;
  const int octet = take(octets);
  const int tile = static_cast<int>(owner);
  const int first_in_channel = tile % tiling.in_blocks * kTileChannels + thread / kWarpThreads * 16;
  if (first_in_channel >= p.grad_weight.size.c) return;

  // Sharers divides the planes, or the other way round, so each lane stays within one plane.
  const bool folded = stencil.planes > 1;
  const int plane = folded ? sharer : 0;
  const int tap_row = folded ? folded_tap(plane / 2, r) : r;
  const int tap_column = folded ? folded_tap(plane % 2, s) : s;
  const int64_t tile_vectors = int64_t{stencil.taps()} * octets * kGroupThreads;
  const int tap = tap_column * stencil.window + stencil.window - 1 - tap_row;
  const int split_step = folded ? 1 : Sharers;
  const int first_split = folded ? 0 : sharer;
  const float4* term =
      reinterpret_cast<const float4*>(p.partials.weights) +
      (int64_t{first_split} * tiling.tiles + plane * tiling.in_blocks * tiling.out_blocks + tile) *
          tile_vectors +
      (tap * octets + octet) * kGroupThreads + place;
  const int64_t term_step = tile_vectors * tiling.tiles * split_step;

  float sums[4] = {};
  for (int split = first_split; split < tiling.splits; split += kLoadsInFlight * split_step) {
    float4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, term += term_step) {
      if (split + i * split_step < tiling.splits) loaded[i] = __ldcg(term);
    }
#pragma unroll
    for (const float4& four : loaded) {
      sums[0] += four.x;
      sums[1] += four.y;
      sums[2] += four.z;
      sums[3] += four.w;
    }
  }

#pragma unroll
  for (int i = 0; i < 4; ++i) {
#pragma unroll
    for (int distance = kOwners; distance < kWarpThreads; distance *= 2) {
      sums[i] += __shfl_xor_sync(~0U, sums[i], distance);
    }
    // TF32 deals channels to wgmma's rows and columns in its own order: see correlate.
    const int quad = thread % kWarpThreads / 4;
    const int column = octet * 8 + thread % 4 * 2 + i % 2;
    const int in_channel =
        first_in_channel + (p.partials.tf32 ? 2 * quad + i / 2 : quad + i / 2 * 8);
    const int out_channel =
        tile / tiling.in_blocks * tiling.width +
        (p.partials.tf32 ? column % (2 * octets) * 4 + column / (2 * octets) : column);
    if (i % Sharers == sharer && in_channel < p.grad_weight.size.c &&
        out_channel < p.grad_weight.size.n) {
      store_any(p.grad_weight, p.grad_weight.offset(out_channel, in_channel, r, s), sums[i]);
    }
  }
}

template <int Sharers>
__global__ void __launch_bounds__(kGroupThreads, kBlocksAtOnce)
    sum_terms(const __grid_constant__ Params p) {
  await_data(p.ready);
  if (blockIdx.x < p.bias_blocks) {
    sum_bias(p, static_cast<int>(blockIdx.x * kWarpsPerGroup + threadIdx.x / kWarpThreads));
  } else {
    sum_weights<Sharers>(p, blockIdx.x - p.bias_blocks);
  }
  // One block is enough to keep the stream's order; the others make room.
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
}

}  // namespace

void sum_partials(const Partials& partials, const View4& grad_weight, const View4& grad_bias,
                  Ready ready, const Context& context) {
  const GradientTiling& tiling = partials.tiling;
  const auto bias_blocks =
      static_cast<unsigned>(grad_bias.present() ? ceil_div(grad_bias.size.c, kWarpsPerGroup) : 0);
  const unsigned groups = grad_weight.present() ? tiling.in_blocks * tiling.out_blocks *
                                                      (tiling.width / 8) * kKernel * kKernel
                                                : 0;
  const Params p{partials, grad_weight, grad_bias, bias_blocks, ready};
  if (partials.stencil.planes > 1 || tiling.splits > 2 * kLoadsInFlight) {
    launch<sum_terms<kMaxPlanes>>(context, {bias_blocks + groups * kMaxPlanes, kGroupThreads}, p);
  } else {
    launch<sum_terms<1>>(context, {bias_blocks + groups, kGroupThreads}, p);
  }
}

}  // namespace tno::conv2d::wide
