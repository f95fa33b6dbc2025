// A block of convolve.cu, and its way from float32 sums in shared memory to the target.
#pragma once

#include "core/counters.cuh"
#include "core/pack.cuh"
#include "ops/conv2d/portable/kernels.h"
#include "ops/conv2d/portable/product.cuh"

namespace tno::conv2d::portable {

constexpr int kQuad = 4;  // Channels that a thread stores at a time.
constexpr int64_t kNowhere = -1;

enum class StoreOrder : uint8_t { kVectors, kChannels, kPixels, kPlanes };

struct ConvolveParams : Convolution {
  Raster pixels;  // Of one phase, or of the pooled image.
  Divisor chunks_per_tap, column_tiles, group_count, phases_x, phases_y;
  int columns;  // Of one group.
  StoreOrder order;
  int piece;   // Of the target, with kPlanes.
  int splits;  // Blocks that share a tile's steps.
  float4* partials;
  uint32_t* arrivals;
};

struct ConvolveBlock {
  int first_column, group, phase_x, phase_y;
  uint32_t first_pixel;
};

// Blocks that read the same pixels run together.
__device__ __forceinline__ ConvolveBlock locate_block(const ConvolveParams& p, int columns) {
  uint32_t index = blockIdx.x;
  const auto digit = [&](const Divisor& base) { return static_cast<int>(base.split(index)); };
  return {digit(p.column_tiles) * columns, digit(p.group_count), digit(p.phases_x),
          digit(p.phases_y), index * kRows};
}

struct StepShare {
  int first, count;
};

__device__ __forceinline__ StepShare share_of(const ConvolveParams& p, int steps) {
  if (p.splits == 1) return {0, steps};
  const int first = static_cast<int>(blockIdx.y) * steps / p.splits;
  return {first, static_cast<int>(blockIdx.y + 1) * steps / p.splits - first};
}

__device__ __forceinline__ float4 plus(const float4& a, const float4& b) {
  return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

// Takes the ring's place once the sums are done.
template <int Columns>
struct Results {
  float sums[kRows][Columns + 8];  // The gap puts neighbouring rows in different banks.
  float bias[Columns];
  int64_t offsets[kRows];
};

__device__ __forceinline__ int64_t target_offset(const ConvolveParams& p,
                                                 const ConvolveBlock& block) {
  if (p.pool && threadIdx.x % 4 != 0) return kNowhere;
  const uint32_t pixel = (block.first_pixel + threadIdx.x) >> (p.pool ? 2 : 0);
  const Place at = p.pixels.place(pixel);
  const int y = block.phase_y + at.y * p.sweeps.y.target_step;
  const int x = block.phase_x + at.x * p.sweeps.x.target_step;
  if (pixel >= p.pixels.size || y >= p.sweeps.y.targets || x >= p.sweeps.x.targets) return kNowhere;
  return p.target.offset(at.image, block.group * p.columns + block.first_column, y, x);
}

// Leaves this block's part of the sums in memory. The tile's last block to do so adds up all parts
// in a fixed order, and returns true.
template <int Columns>
__device__ __forceinline__ bool join_splits(const ConvolveParams& p, Results<Columns>& results) {
  constexpr int kQuads = Columns / kQuad, kBatch = 4;
  const auto own = [&](int i) -> float4& {
    const unsigned row = threadIdx.x / kQuads + i * (kThreads / kQuads);
    return reinterpret_cast<float4*>(results.sums[row])[threadIdx.x % kQuads];
  };
  float4* const parts = p.partials + blockIdx.x * p.splits * kQuads * kThreads + threadIdx.x;
#pragma unroll 4
  for (int i = 0; i < kQuads; ++i) __stcg(parts + (blockIdx.y * kQuads + i) * kThreads, own(i));
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && arrives_last(p.arrivals + blockIdx.x, p.splits))) {
    return false;
  }
  __threadfence();
#pragma unroll 1
  for (int first = 0; first < kQuads; first += kBatch) {
    float4 sums[kBatch] = {};
#pragma unroll 4
    for (int split = 0; split < p.splits; ++split) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        sums[i] = plus(sums[i], __ldcg(parts + (split * kQuads + first + i) * kThreads));
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) own(first + i) = sums[i];
  }
  __syncthreads();
  return true;
}

// Each four rows are a window, whose activated maximum goes to the first of them.
template <int Columns>
__device__ __forceinline__ void pool(const ConvolveParams& p, const ConvolveBlock& block,
                                     Results<Columns>& results) {
  const int column = static_cast<int>(threadIdx.x % Columns);
  const float bias = results.bias[column];
  const bool keeps_positions = p.positions != nullptr && block.first_column + column < p.columns;
  const int channel = block.group * p.columns + block.first_column + column;
#pragma unroll 2
  for (unsigned window = threadIdx.x / Columns; window < kRows / 4; window += kThreads / Columns) {
    float leader = results.sums[4 * window][column] + bias;
    uint8_t winner = 0;
#pragma unroll
    for (int cell = 1; cell < 4; ++cell) {
      const float candidate = results.sums[4 * window + cell][column] + bias;
      winner = takes_pool_lead(candidate, leader) ? cell : winner;
      leader = winner == cell ? candidate : leader;
    }
    with_formula(p.activation, [&](auto formula) { leader = formula.value(leader); });
    results.sums[4 * window][column] = leader;
    const uint32_t pixel = block.first_pixel / 4 + window;
    if (keeps_positions && pixel < p.pixels.size) {
      p.positions[pixel * p.target.size.c + channel] = winner;
    }
  }
}

// Rare enough to be a pass of its own, which keeps the stores' loops short.
template <int Columns>
__device__ __forceinline__ void activate(const Activation& activation, Results<Columns>& results) {
  const int column = static_cast<int>(threadIdx.x % Columns);
  const float bias = results.bias[column];
  with_formula(activation, [&](auto formula) {
    [[maybe_unused]] constexpr int kUnroll = std::is_same_v<decltype(formula), Relu> ? 8 : 1;
#pragma unroll kUnroll
    for (unsigned row = threadIdx.x / Columns; row < kRows; row += kThreads / Columns) {
      results.sums[row][column] = formula.value(results.sums[row][column] + bias);
    }
  });
}

template <class T, int Columns>
__device__ __forceinline__ void store(const ConvolveParams& p, const Results<Columns>& results,
                                      int columns, bool add_bias) {
  T* const target = static_cast<T*>(p.target.data);
  const auto quad_at = [](const float& first) { return reinterpret_cast<const float4&>(first); };
  if (p.order == StoreOrder::kVectors) {
    constexpr int kQuads = Columns / kQuad;
    const int column = static_cast<int>(threadIdx.x % kQuads * kQuad);
    if (column >= columns) return;
    const float4 bias = add_bias ? quad_at(results.bias[column]) : float4{};
#pragma unroll 4
    for (int i = 0; i < kQuads; ++i) {
      const unsigned row = threadIdx.x / kQuads + i * (kThreads / kQuads);
      const float4 sums = plus(quad_at(results.sums[row][column]), bias);
      const float values[kQuad] = {sums.x, sums.y, sums.z, sums.w};
      Pack<T, kQuad> pack;
      pack.fill([&](int lane) { return values[lane]; });
      if (results.offsets[row] != kNowhere) pack.store(target + results.offsets[row] + column);
    }
  } else if (p.order == StoreOrder::kChannels) {
    const int column = static_cast<int>(threadIdx.x % Columns);
    if (column >= columns) return;
    const float bias = add_bias ? results.bias[column] : 0;
    T* const first = target + column * p.target.stride.c;
#pragma unroll 4
    for (int i = 0; i < Columns; ++i) {
      const unsigned row = threadIdx.x / Columns + i * (kThreads / Columns);
      const auto value = static_cast<T>(results.sums[row][column] + bias);
      if (results.offsets[row] != kNowhere) first[results.offsets[row]] = value;
    }
  } else if (const int64_t offset = results.offsets[threadIdx.x]; offset != kNowhere) {
#pragma unroll 1
    for (int column = 0; column < min(columns, Columns); column += kQuad) {
      const float4 sums = plus(quad_at(results.sums[threadIdx.x][column]),
                               add_bias ? quad_at(results.bias[column]) : float4{});
      const float values[kQuad] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (column + i >= columns) break;
        target[offset + (column + i) * p.target.stride.c] = static_cast<T>(values[i]);
      }
    }
  }
}

inline StoreOrder order_for(const Convolution& job, int splits) {
  const View4& target = job.target;
  const int64_t columns = target.size.c / job.groups;
  const bool is_final =
      splits == 1 && !job.pool && job.activation.kind == ActivationKind::kIdentity;
  const bool is_run = job.sweeps.y.target_step == 1 && job.sweeps.x.target_step == 1;
  if (is_final && is_run && pixels_at_once(target) > 1) {
    return StoreOrder::kPlanes;
  }
  const Dims4 &size = target.size, &stride = target.stride;
  const auto aligned = [](int64_t length, int64_t step) {
    return length == 1 || step % kQuad == 0;
  };
  if (stride.c == 1 && columns % kQuad == 0 && is_vector_aligned(target.data) &&
      aligned(size.n, stride.n) && aligned(size.h, stride.h) && aligned(size.w, stride.w)) {
    return StoreOrder::kVectors;
  }
  return !is_planar(target) && columns > kQuad ? StoreOrder::kChannels : StoreOrder::kPixels;
}

}  // namespace tno::conv2d::portable
