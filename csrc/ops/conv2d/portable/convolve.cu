// The forward pass and the input gradient: pixels by channels, summed over taps and channels.
//
// Bottleneck: feeding the tensor cores from a matrix that is never written out. Its depth is one
// flat run of 16-byte chunks over all taps, so that few channels waste no step, and a chunk outside
// the image is a copy of zeros. Results leave through shared memory, in the target's own order.
// Where there are fewer tiles than multiprocessors, several blocks share each tile's depth.
#include "ops/conv2d/portable/planes.cuh"

namespace tno::conv2d::portable {
namespace {

using Params = ConvolveParams;
using Block = ConvolveBlock;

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
      const int shift = p.pool ? 1 : 0;
      const uint32_t pixel = (block.first_pixel + line + i * kLinesPerPass) >> 2 * shift;
      Place at = p.pixels.place(pixel);
      at.y = at.y << shift | (line >> 1 & shift);
      at.x = at.x << shift | (line & shift);
      top_[i] = pixel < p.pixels.size ? down_.origin + at.y * y.advance : y.sources;
      left_[i] = across_.origin + at.x * x.advance;
      const uint32_t row = static_cast<uint32_t>(at.image) * y.sources + top_[i];
      corner_[i] =
          (row * x.sources + left_[i]) * p.source.per_pixel + block.group * p.source.per_group;
    }
    weight_pitch_ = y.kernel * x.kernel * p.source.per_group;
    weight_ = (block.group * p.columns + block.first_column + line) * weight_pitch_;
    columns_left_ = p.columns - block.first_column - line;
    const int taps = down_.taps * across_.taps;
    share_ = share_of(p, ceil_div(taps * p.source.per_group, kChunksPerLine));
    if (share_.first > 0) {
      next_tap_ = share_.first % taps;
      next_line_ = share_.first / taps;
    }
  }

  __device__ __forceinline__ int steps() const { return share_.count; }

  __device__ __forceinline__ void operator()(unsigned char* stage, int step) {
    const auto& [y, x] = p_.sweeps;
    const int own = static_cast<int>(threadIdx.x % kChunksPerLine);
    uint32_t tap = (share_.first + step) * kChunksPerLine + own;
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
  StepShare share_;
  int next_tap_ = 0, next_line_ = 0;
};

template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kBlocksAtOnce)
    convolve_kernel(const __grid_constant__ Params p) {
  static_assert(kRows == kThreads && Tile::kColumns <= kThreads);
  const Block block = locate_block(p, Tile::kColumns);
  const int thread = static_cast<int>(threadIdx.x), columns = p.columns - block.first_column;
  const bool from_planes = p.planes.piece != 0;
  float bias = 0;
  Sums<Tile> sums;
  const auto multiply = [&]<class Source>(Source gather) {
    await_previous_kernel();
    const int channel = block.group * p.columns + block.first_column + thread;
    if (p.bias.present() && thread < columns) bias = load_any(p.bias, channel * p.bias.stride.c);
    run_steps(
        sums, dynamic_shared_memory(), gather.steps(), gather,
        [](const unsigned char* stage, int slice) {
          return load_fragments<Tile, std::is_same_v<Source, PlaneGather<Tile>>>(stage, slice);
        },
        [](const unsigned char*, int) {});
  };
  from_planes ? multiply(PlaneGather<Tile>(p, block)) : multiply(Gather<Tile>(p, block));
  release_next_kernel();

  const bool paired = from_planes && kIsFloat32<typename Tile::Element>;  // See load_turned.
  const int row = Tile::first_row() + thread % kWarp / 4 * (paired ? 2 : 1),
            half_step = paired ? 1 : 8;
  const int column = Tile::first_column() + thread % 4 * 2;
  if (p.order == StoreOrder::kPlanes) {
    auto& planes = *reinterpret_cast<PlaneResults<Tile>*>(dynamic_shared_memory());
    if (thread < Tile::kColumns) planes.bias[thread] = bias;
    __syncthreads();
    planes.put(sums, row, half_step, column);
    __syncthreads();
    return planes.store(p, block);
  }

  auto& results = *reinterpret_cast<Results<Tile::kColumns>*>(dynamic_shared_memory());
  results.offsets[thread] = target_offset(p, block);
  if (thread < Tile::kColumns) results.bias[thread] = bias;
  sums.for_each_product([&](int m, int n) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      reinterpret_cast<float2&>(results.sums[row + 16 * m + half_step * half][column + 8 * n]) =
          make_float2(sums.at(m, n, 2 * half), sums.at(m, n, 2 * half + 1));
    }
  });
  __syncthreads();
  if (p.splits > 1 && !join_splits(p, results)) return;
  const bool activated = p.pool || p.activation.kind != ActivationKind::kIdentity;
  if (activated) {
    p.pool ? pool(p, block, results) : activate(p.activation, results);
    __syncthreads();
  }
  store<typename Tile::Element>(p, results, columns, !activated);
}

}  // namespace

void convolve(const Convolution& job, const Context& context) {
  if (try_matmul(job, context)) return;
  const auto& [y, x] = job.sweeps;
  const int window = job.pool ? 2 : 1;
  const Raster pixels(job.target.size.n, y.count / window, x.count / window);
  const int columns = static_cast<int>(job.target.size.c / job.groups);
  const auto most_taps = [](const Sweep& s) { return ceil_div(s.kernel, std::abs(s.tap_step)); };
  const Products work{int64_t{job.groups} * y.phases * x.phases,
                      ceil_div(pixels.size * window * window, kRows), columns,
                      ceil_div(most_taps(y) * most_taps(x) * job.weights.per_group, kChunksPerLine),
                      job.strict};
  const Tiling tiling = choose_convolve_tiling(work, context.gpu);
  const int column_tiles = ceil_div(columns, tiling.columns);
  Params p{job,
           pixels,
           Divisor(job.weights.per_group),
           Divisor(column_tiles),
           Divisor(job.groups),
           Divisor(x.phases),
           Divisor(y.phases),
           columns,
           order_for(job, tiling.splits),
           pixels_at_once(job.target),
           tiling.splits};
  const auto blocks = static_cast<unsigned>(work.copies * work.row_tiles * column_tiles);
  if (tiling.splits > 1) {
    p.partials = static_cast<float4*>(
        context.workspace->take(sizeof(float) * blocks * tiling.splits * kRows * tiling.columns));
    p.arrivals = take_counters(context.gpu.multiprocessors, context);
  }
  with_tile(job.target.dtype, job.strict, tiling.columns, [&]<class Tile>(Tile) {
    // A short sum needs less of the ring, and leaves room for more blocks.
    const int ring = static_cast<int>(std::min<int64_t>(work.steps, kStages)) * Tile::kStageBytes;
    const bool in_planes = p.order == StoreOrder::kPlanes;
    const int shared = std::max<int>(
        ring, in_planes ? sizeof(PlaneResults<Tile>) : sizeof(Results<Tile::kColumns>));
    launch<convolve_kernel<Tile>>(context, {dim3(blocks, tiling.splits), kThreads, shared}, p);
  });
}

}  // namespace tno::conv2d::portable
