// Adds the weight gradient's partial sums in a fixed order, unfolds them, and stores them.
//
// Bottleneck: with many terms, L2 latency, so each thread keeps several loads in flight; with few,
// index arithmetic, so the grid mirrors the tiles and nothing divides by a variable. Blocks are
// small enough to run beside the input gradient's.
#include "core/element.cuh"
#include "core/launch.cuh"
#include "mma/ring.cuh"
#include "ops/conv2d/wide/kernels.h"

namespace tno::conv2d::wide {
namespace {

constexpr int kKernelTaps = kKernel * kKernel;
constexpr int kFewLoads = 2;
constexpr int kManyLoads = 8;
// Left to itself the compiler aims for more blocks, and saves registers by loading one at a time.
constexpr int kBlocksAtOnce = 8;

struct Params {
  Partials partials;
  View4 grad_weight, grad_bias;
  Ready ready;
};

template <int Lanes>
__device__ __forceinline__ float sum_across(float value) {
#pragma unroll
  for (int distance = kWarpThreads / Lanes; distance < kWarpThreads; distance *= 2) {
    value += __shfl_xor_sync(~0U, value, distance);
  }
  return value;
}

// A warp for each channel.
__device__ __forceinline__ void sum_bias(const Params& p, int warp, int out_block) {
  const GradientTiling& tiling = p.partials.tiling;
  const int channel = out_block * tiling.width + warp;
  if (!p.grad_bias.present() || warp >= tiling.width || channel >= p.grad_bias.size.c) return;
  const int terms = tiling.splits * p.partials.stencil.planes * Partials::kBiasWarps;
  float sum = 0;
  for (int first = lane_index(); first < terms; first += kManyLoads * kWarpThreads) {
    float loaded[kManyLoads] = {};
#pragma unroll
    for (int i = 0; i < kManyLoads; ++i) {
      const int64_t term = first + i * kWarpThreads;
      if (term >= terms) continue;
      loaded[i] = __ldcg(p.partials.bias + term * tiling.out_blocks * tiling.width + channel);
    }
#pragma unroll
    for (const float value : loaded) sum += value;
  }
  sum = sum_across<kWarpThreads>(sum);
  if (lane_index() == 0) store_any(p.grad_bias, channel * p.grad_bias.stride.c, sum);
}

template <int Loads>
__device__ __forceinline__ void add_terms(float (&sums)[4], const float4* term, int64_t step,
                                          int count) {
  for (; count > 0; count -= Loads) {
    float4 loaded[Loads] = {};
#pragma unroll
    for (int i = 0; i < Loads; ++i, term += step) {
      if (i < count) loaded[i] = __ldcg(term);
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

// `Sharers` lanes split the terms of the four values that one thread of correlate held together:
// each takes a plane or, where there is only one, every so many splits.
template <int Sharers, int Loads>
__device__ __forceinline__ void sum_weights(const Params& p, unsigned warp, int in_block,
                                            int out_block) {
  const GradientTiling& tiling = p.partials.tiling;
  const Stencil& stencil = p.partials.stencil;
  const View4& gradient = p.grad_weight;
  constexpr unsigned kOwners = kWarpThreads / Sharers;
  const int sharer = Sharers == 1 ? 0 : lane_index() / kOwners;
  const int octet = warp * kOwners / (kKernelTaps * kGroupThreads);
  const unsigned owner = warp * kOwners % (kKernelTaps * kGroupThreads) + lane_index() % kOwners;
  // With few terms the stores weigh most, so neighbouring lanes follow the gradient's layout.
  const bool taps_first = Sharers == 1 && gradient.stride.w == 1;
  const int kernel_tap = taps_first ? owner % kKernelTaps : owner / kGroupThreads;
  const int place = taps_first ? owner / kKernelTaps : owner % kGroupThreads;
  const int r = kernel_tap / kKernel;
  const int s = kernel_tap % kKernel;
  const int thread = Partials::thread_at(place);
  const int warp_channel = in_block * kTileChannels + thread / kWarpThreads * 16;
  if (warp_channel >= gradient.size.c) return;

  const bool folded = Sharers == kMaxPlanes && stencil.is_folded();
  const int plane = folded ? sharer : 0;
  const int tap_row = folded ? folded_tap(plane / 2, r) : r;
  const int tap_column = folded ? folded_tap(plane % 2, s) : s;
  const int tap = tap_column * stencil.window + stencil.window - 1 - tap_row;
  const int tile = (plane * tiling.out_blocks + out_block) * tiling.in_blocks + in_block;
  const int octets = tiling.width / 8;
  const int64_t tile_vectors = int64_t{stencil.taps()} * octets * kGroupThreads;
  const int64_t split_vectors = tile_vectors * tiling.tiles;
  const float4* const first = reinterpret_cast<const float4*>(p.partials.weights) +
                              tile * tile_vectors + (tap * octets + octet) * kGroupThreads + place;
  float sums[4] = {};
  add_terms<Loads>(sums, first + (folded ? 0 : sharer) * split_vectors,
                   (folded ? 1 : Sharers) * split_vectors,
                   folded ? tiling.splits : ceil_div(tiling.splits - sharer, Sharers));

  // TF32 deals channels to wgmma's rows and columns in its own order: see correlate.
  const bool tf32 = p.partials.tf32;
  const int row = thread % kWarpThreads / 4;
  const int column = octet * 8 + thread % 4 * 2;
  const int dealt =
      tiling.width == 64 ? column % 16 * 4 + column / 16 : column % 8 * 4 + column / 8;
  const int in_channel = warp_channel + (tf32 ? 2 * row : row);
  const int out_channel = out_block * tiling.width + (tf32 ? dealt : column);
  const int in_step = tf32 ? 1 : 8;
  const int out_step = tf32 ? 4 : 1;
#pragma unroll
  for (float& sum : sums) sum = sum_across<Sharers>(sum);
  with_element(gradient.dtype, [&](auto tag) {
    using T = decltype(tag);
    T* const corner = &gradient.at<T>(out_channel, in_channel, r, s);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int in = i / 2 * in_step;
      const int out = i % 2 * out_step;
      if (i % Sharers != sharer || in_channel + in >= gradient.size.c ||
          out_channel + out >= gradient.size.n)
        continue;
      corner[gradient.offset(out, in, 0, 0)] = static_cast<T>(sums[i]);
    }
  });
}

// z is the block of output channels. y is 0 for the bias, then the blocks of input channels.
template <int Sharers, int Loads>
__global__ void __launch_bounds__(kGroupThreads, kBlocksAtOnce)
    sum_terms(const __grid_constant__ Params p) {
  await_data(p.ready);
  const unsigned warp = blockIdx.x * kWarpsPerGroup + threadIdx.x / kWarpThreads;
  const auto out_block = static_cast<int>(blockIdx.z);
  if (blockIdx.y == 0) {
    sum_bias(p, static_cast<int>(warp), out_block);
  } else {
    sum_weights<Sharers, Loads>(p, warp, static_cast<int>(blockIdx.y) - 1, out_block);
  }
  // One block is enough to keep the stream's order; the others make room.
  if (blockIdx.x == gridDim.x - 1 && blockIdx.y == gridDim.y - 1 && blockIdx.z == gridDim.z - 1) {
    await_previous_kernel();
  }
}

template <int Sharers, int Loads>
void launch_sum(const Params& p, const Context& context) {
  const GradientTiling& tiling = p.partials.tiling;
  const dim3 blocks(tiling.width / 8 * kKernelTaps * Sharers,
                    1 + (p.grad_weight.present() ? tiling.in_blocks : 0), tiling.out_blocks);
  launch<sum_terms<Sharers, Loads>>(context, {blocks, kGroupThreads}, p);
}

}  // namespace

void sum_partials(const Partials& partials, const View4& grad_weight, const View4& grad_bias,
                  Ready ready, const Context& context) {
  const Params p{partials, grad_weight, grad_bias, ready};
  const int splits = partials.tiling.splits;
  if (partials.stencil.is_folded() || splits > 2 * kManyLoads) {
    launch_sum<kMaxPlanes, kManyLoads>(p, context);
  } else if (splits > kFewLoads) {
    launch_sum<1, kManyLoads>(p, context);
  } else {
    launch_sum<1, kFewLoads>(p, context);
  }
}

}  // namespace tno::conv2d::wide
