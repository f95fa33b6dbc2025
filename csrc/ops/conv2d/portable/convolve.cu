// The forward pass and the input gradient: pixels by channels, summed over taps and channels.
//
// Bottleneck: feeding the tensor cores from a matrix that is never written out. Its depth is one
// flat run of 16-byte chunks over all taps, so that few channels waste no step, and a chunk outside
// the image is a copy of zeros. Results leave through shared memory, in the target's own order.
#include "core/pack.cuh"
#include "ops/conv2d/portable/kernels.h"
#include "ops/conv2d/portable/product.cuh"

namespace tno::conv2d::portable {
namespace {

constexpr int kQuad = 4;  // Channels that a thread stores at a time.
constexpr int64_t kNowhere = -1;

enum class StoreOrder : uint8_t { kVectors, kChannels, kPixels };

struct Params : Convolution {
  Raster pixels;  // Of one phase.
  Divisor chunks_per_tap, column_tiles, group_count, phases_x, phases_y;
  int columns;  // Of one group.
  StoreOrder order;
};

struct Block {
  int first_column, group, phase_x, phase_y;
  uint32_t first_pixel;
};

// Blocks that read the same pixels run together.
__device__ __forceinline__ Block locate_block(const Params& p, int columns) {
  uint32_t index = blockIdx.x;
  const auto digit = [&](const Divisor& base) { return static_cast<int>(base.split(index)); };
  return {digit(p.column_tiles) * columns, digit(p.group_count), digit(p.phases_x),
          digit(p.phases_y), index * kRows};
}

// A thread copies the same chunk of every sixteenth row and column.
template <class Tile>
class Gather {
 public:
  __device__ __forceinline__ Gather(const Params& p, const Block& block)
      : p_(p), down_(p.sweeps.y.phase[block.phase_y]), across_(p.sweeps.x.phase[block.phase_x]) {
    const auto& [y, x] = p.sweeps;
    const int line = static_cast<int>(threadIdx.x / kChunksPerLine);
    reciprocal_ = (1U << kFractionBits) / max(1, int{across_.taps}) + 1;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32_t pixel = block.first_pixel + line + i * kLinesPerPass;
      const Place at = p.pixels.place(pixel);
      top_[i] = pixel < p.pixels.size ? down_.origin + at.y * y.advance : y.sources;
      left_[i] = across_.origin + at.x * x.advance;
      const uint32_t row = static_cast<uint32_t>(at.image) * y.sources + top_[i];
      corner_[i] =
          (row * x.sources + left_[i]) * p.source.per_pixel + block.group * p.source.per_group;
    }
    weight_pitch_ = y.kernel * x.kernel * p.source.per_group;
    weight_ = (block.group * p.columns + block.first_column + line) * weight_pitch_;
    columns_left_ = p.columns - block.first_column - line;
  }

  __device__ __forceinline__ int steps() const {
    return ceil_div(down_.taps * across_.taps * p_.source.per_group, kChunksPerLine);
  }

  __device__ __forceinline__ void operator()(unsigned char* stage, int step) {
    const auto& [y, x] = p_.sweeps;
    const int own = static_cast<int>(threadIdx.x % kChunksPerLine);
    uint32_t tap = step * kChunksPerLine + own;
    uint32_t chunk = p_.chunks_per_tap.split(tap);
    // Where each step lies within one tap, the taps go innermost: they read much the same bytes.
    const bool taps_inside = p_.source.per_group % kChunksPerLine == 0;
    tap = taps_inside ? next_tap_ : tap;
    chunk = taps_inside ? next_line_ * kChunksPerLine + own : chunk;
    const bool wraps = ++next_tap_ == down_.taps * across_.taps;
    next_tap_ = wraps ? 0 : next_tap_;
    next_line_ += wraps ? 1 : 0;
    const int row = static_cast<int>(tap * reciprocal_ >> kFractionBits);
    const int column = static_cast<int>(tap) - row * across_.taps;
    const bool exists = row < down_.taps;

    stage += swizzled<kChunksPerLine>(static_cast<int>(threadIdx.x / kChunksPerLine), own);
    const int dy = row * y.spacing, dx = column * x.spacing;
    const uint32_t shift =
        (static_cast<uint32_t>(dy) * x.sources + dx) * p_.source.per_pixel + chunk;
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const bool inside = exists && y.has_source(top_[i] + dy) && x.has_source(left_[i] + dx);
      copy_async<kVectorBytes, true>(stage + i * kPassBytes,
                                     chunk_at(p_.source.data, corner_[i] + shift), inside);
    }
    const int kernel_tap =
        (down_.first_tap + row * y.tap_step) * x.kernel + across_.first_tap + column * x.tap_step;
    const uint32_t weight = weight_ + kernel_tap * p_.source.per_group + chunk;
#pragma unroll
    for (int i = 0; i < Tile::kColumns / kLinesPerPass; ++i) {
      copy_async(stage + Tile::kRowBytes + i * kPassBytes,
                 chunk_at(p_.weights.data, weight + i * kLinesPerPass * weight_pitch_),
                 exists & (i * kLinesPerPass < columns_left_));
    }
  }

 private:
  static constexpr int kPasses = kRows / kLinesPerPass;
  static constexpr int kPassBytes = kLinesPerPass * kDepthBytes;
  static constexpr int kFractionBits = 20;  // Divides exactly for kernels up to kMaxKernel.

  const Params& p_;
  Phase down_, across_;
  int top_[kPasses], left_[kPasses];
  uint32_t corner_[kPasses];  // May wrap below zero: a tap inside the image brings it back.
  uint32_t reciprocal_, weight_, weight_pitch_;
  int columns_left_;
  int next_tap_ = 0, next_line_ = 0;
};

template <class Tile>
__device__ __forceinline__ Fragments<Tile> load_fragments(const unsigned char* stage, int slice) {
  constexpr int kEntryBytes = 16 * kDepthBytes;
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  const unsigned char* rows =
      stage + swizzled<kChunksPerLine>(Tile::first_row() + lane % 16, 2 * slice + lane / 16);
  const unsigned char* columns =
      stage + Tile::kRowBytes +
      swizzled<kChunksPerLine>(Tile::first_column() + lane % 8 + lane / 16 * 8,
                               2 * slice + lane / 8 % 2);
  Fragments<Tile> fragments;
#pragma unroll
  for (int m = 0; m < Tile::kDown; ++m) load_matrices(fragments.rows[m], rows + m * kEntryBytes);
#pragma unroll
  for (int n = 0; n < Tile::kAcross; ++n) {
    load_matrices(fragments.columns[n], columns + n * kEntryBytes);
  }
  return fragments;
}

// Takes the ring's place once the sums are done.
template <int Columns>
struct Results {
  float sums[kRows][Columns + 8];  // The gap puts neighbouring rows in different banks.
  float bias[Columns];
  int64_t offsets[kRows];
};

__device__ __forceinline__ int64_t target_offset(const Params& p, const Block& block) {
  const uint32_t pixel = block.first_pixel + threadIdx.x;
  const Place at = p.pixels.place(pixel);
  const int y = block.phase_y + at.y * p.sweeps.y.target_step;
  const int x = block.phase_x + at.x * p.sweeps.x.target_step;
  if (pixel >= p.pixels.size || y >= p.sweeps.y.targets || x >= p.sweeps.x.targets) return kNowhere;
  return p.target.offset(at.image, block.group * p.columns + block.first_column, y, x);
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
__device__ __forceinline__ void store(const Params& p, const Results<Columns>& results, int columns,
                                      bool add_bias) {
  T* const target = static_cast<T*>(p.target.data);
  const auto quad_at = [](const float& first) { return reinterpret_cast<const float4&>(first); };
  const auto biased = [&](const float4& sums, const float4& bias) {
    return make_float4(sums.x + bias.x, sums.y + bias.y, sums.z + bias.z, sums.w + bias.w);
  };
  if (p.order == StoreOrder::kVectors) {
    constexpr int kQuads = Columns / kQuad;
    const int column = static_cast<int>(threadIdx.x % kQuads * kQuad);
    if (column >= columns) return;
    const float4 bias = add_bias ? quad_at(results.bias[column]) : float4{};
#pragma unroll 4
    for (int i = 0; i < kQuads; ++i) {
      const unsigned row = threadIdx.x / kQuads + i * (kThreads / kQuads);
      const float4 sums = biased(quad_at(results.sums[row][column]), bias);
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
      const float4 sums = biased(quad_at(results.sums[threadIdx.x][column]),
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

template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kBlocksAtOnce)
    convolve_kernel(const __grid_constant__ Params p) {
  static_assert(kRows == kThreads && Tile::kColumns <= kThreads);
  const Block block = locate_block(p, Tile::kColumns);
  Gather<Tile> gather(p, block);
  const int thread = static_cast<int>(threadIdx.x), columns = p.columns - block.first_column;
  await_previous_kernel();
  const int channel = block.group * p.columns + block.first_column + thread;
  const bool has_bias = p.bias.present() && thread < columns;
  const float bias = has_bias ? load_any(p.bias, channel * p.bias.stride.c) : 0;

  Sums<Tile> sums;
  run_steps(
      sums, dynamic_shared_memory(), gather.steps(), gather,
      [](const unsigned char* stage, int slice) { return load_fragments<Tile>(stage, slice); },
      [](const unsigned char*, int) {});
  release_next_kernel();

  auto& results = *reinterpret_cast<Results<Tile::kColumns>*>(dynamic_shared_memory());
  results.offsets[thread] = target_offset(p, block);
  if (thread < Tile::kColumns) results.bias[thread] = bias;
  const int row = Tile::first_row() + thread % kWarp / 4;
  const int column = Tile::first_column() + thread % 4 * 2;
  sums.for_each_product([&](int m, int n) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      reinterpret_cast<float2&>(results.sums[row + 16 * m + 8 * half][column + 8 * n]) =
          make_float2(sums.at(m, n, 2 * half), sums.at(m, n, 2 * half + 1));
    }
  });
  __syncthreads();
  const bool activated = p.activation.kind != ActivationKind::kIdentity;
  if (activated) {
    activate(p.activation, results);
    __syncthreads();
  }
  store<typename Tile::Element>(p, results, columns, !activated);
}

StoreOrder order_for(const View4& target, int columns) {
  const Dims4 &size = target.size, &stride = target.stride;
  const auto aligned = [](int64_t length, int64_t step) {
    return length == 1 || step % kQuad == 0;
  };
  if (stride.c == 1 && columns % kQuad == 0 && is_vector_aligned(target.data) &&
      aligned(size.n, stride.n) && aligned(size.h, stride.h) && aligned(size.w, stride.w)) {
    return StoreOrder::kVectors;
  }
  const bool channels_inside = stride.c < (size.w == 1 ? stride.h : stride.w);
  return channels_inside && columns > kQuad ? StoreOrder::kChannels : StoreOrder::kPixels;
}

}  // namespace

void convolve(const Convolution& job, const Context& context) {
  const auto& [y, x] = job.sweeps;
  const Raster pixels(job.target.size.n, y.count, x.count);
  const int columns = static_cast<int>(job.target.size.c / job.groups);
  const auto most_taps = [](const Sweep& s) { return ceil_div(s.kernel, std::abs(s.tap_step)); };
  const Products work{
      int64_t{job.groups} * y.phases * x.phases, ceil_div(pixels.size, kRows), columns,
      ceil_div(most_taps(y) * most_taps(x) * job.source.per_group, kChunksPerLine), job.strict};
  const Tiling tiling = choose_tiling(work, 0, context.gpu);
  const int column_tiles = ceil_div(columns, tiling.columns);
  const Params p{job,
                 pixels,
                 Divisor(job.source.per_group),
                 Divisor(column_tiles),
                 Divisor(job.groups),
                 Divisor(x.phases),
                 Divisor(y.phases),
                 columns,
                 order_for(job.target, columns)};
  const auto blocks = static_cast<unsigned>(work.copies * work.row_tiles * column_tiles);
  with_tile(job.target.dtype, job.strict, tiling.columns, [&]<class Tile>(Tile) {
    // A short sum needs less of the ring, and leaves room for more blocks.
    const int ring = static_cast<int>(std::min<int64_t>(work.steps, kStages)) * Tile::kStageBytes;
    const int shared = std::max<int>(ring, sizeof(Results<Tile::kColumns>));
    launch<convolve_kernel<Tile>>(context, {blocks, kThreads, shared}, p);
  });
}

}  // namespace tno::conv2d::portable
