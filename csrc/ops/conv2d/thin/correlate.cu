// The gradients of a thin layer's filter and bias: wide^T x patches, summed over all pixels.
//
// The bottleneck is reading the wide tensor. It streams through shared memory once, a tile ahead of
// the tensor cores, while the sums stay in registers. A term of ones at the end of each patch makes
// a wide bias's gradient one more column. Blocks leave partial sums, added later in a fixed order.
#include "core/launch.cuh"
#include "ops/conv2d/recount.cuh"
#include "ops/conv2d/thin/block_sums.cuh"

namespace tno::conv2d::thin {
namespace {

using Job = CorrelateJob;

// The rounding errors of a block's sums must stay below those of its products.
template <class T>
constexpr int kMostTilesPerBlock = kIsStrict<T> ? 32 : 128;

template <class T, WideMode M>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    thin_correlate_kernel(const __grid_constant__ Job job) {
  using Wide = WideTile<T, M>;
  static_assert(2 * sizeof(Wide) >= sizeof(BlockSums));
  constexpr bool kMayHaveThinBias = M != WideMode::kActivated && M != WideMode::kPooled;
  auto* wide = reinterpret_cast<Wide*>(dynamic_shared_memory());
  CorrelateHalo<T, M> halo(job.pass, wide + 2, 1.0F);
  WarpSums<T, M> sums(job, halo);
  float thin_totals[kMaxThinChannels] = {};
  const Divisor::Result block = job.slices.divide(blockIdx.x);
  const auto walker = static_cast<uint32_t>(block.quotient);
  const int first_channel = block.remainder * Wide::kChannels;
  const int64_t images = job.pass.wide.size.n;
  Tile tile = job.tiles.at(walker);

  // The halo goes first, so that it does not queue behind the wide tile.
  const auto request = [&](Tile wanted, int stage) {
    if (wanted.image < images) {
      // Last image first: the kernels before and after go the other way, so L2 serves both ends.
      wanted.image = images - 1 - wanted.image;
      halo.request(wanted);
      if (job.pass.wide.present()) wide[stage].request(job.pass, job.saved, wanted, first_channel);
    }
    commit_copies();
  };

  await_previous_kernel();
  release_next_kernel();
  request(tile, 0);
  for (int stage = 0; tile.image < images; stage ^= 1) {
    if constexpr (kMayHaveThinBias) {
      halo.deposit(tile, thin_totals);
    } else {
      halo.deposit();
    }
    Tile next = tile;
    job.tiles.advance(next);
    request(next, stage ^ 1);
    await_copies<1>();
    wide[stage].undo(job.pass.fusion.activation);
    __syncthreads();
    sums.add(tile, wide[stage]);
    __syncthreads();
    tile = next;
  }

  auto& block_sums = *reinterpret_cast<BlockSums*>(dynamic_shared_memory());
  sums.publish(block_sums);
  if (kMayHaveThinBias && job.side == BiasSide::kThin) publish_totals(thin_totals, block_sums);
  __syncthreads();
  write_partials(job, block_sums, walker, first_channel);
}

constexpr int kFinishWarps = 16;

// A block takes 32 channels of one term, and its warps share out the walkers.
__global__ void __launch_bounds__(kFinishWarps* kLanes)
    thin_finish_kernel(const __grid_constant__ Job job, int64_t walkers,
                       const __grid_constant__ Recount recount) {
  const Pass& pass = job.pass;
  const Seat seat = my_seat();
  const int terms = pass.depth() + 1;
  const auto index = static_cast<int>(blockIdx.y);
  const uint32_t channel = blockIdx.x * kLanes + seat.lane;
  const int64_t channels = job.channels;
  const Term term(index, pass.kernel);
  const bool is_bias = index == pass.depth();
  const View4& target = is_bias ? pass.bias : pass.filter;
  const bool wanted =
      target.present() && channel < (is_bias ? pass.bias.size.c : pass.filter.size.n);
  const int64_t offset =
      is_bias ? target.offset(0, channel, 0, 0) : term.offset_in(target, channel);
  auto* shares = reinterpret_cast<float*>(dynamic_shared_memory());

  // The input gradient comes next, and needs neither this kernel nor the one before.
  release_next_kernel();
  await_previous_kernel();
  constexpr int kBatch = 8;
  const int64_t stride = terms * channels;
  float total = 0;
  for (int64_t walker = seat.warp; wanted && walker < walkers; walker += kBatch * kFinishWarps) {
    Fetch<kBatch> fetch;
    const float* first = job.partials + walker * stride + index * channels + channel;
    fetch.start(reinterpret_cast<const uint32_t*>(first), kFinishWarps * stride,
                [&](int i) { return walker + i * kFinishWarps < walkers; });
#pragma unroll
    for (int i = 0; i < kBatch; ++i) total += fetch.value(DType::kFloat32, i);
  }
  shares[threadIdx.x] = total;
  __syncthreads();
  if (seat.warp != 0 || !wanted) return;
#pragma unroll
  for (int warp = 1; warp < kFinishWarps; ++warp) total += shares[warp * kLanes + seat.lane];
  const int last = pass.kernel - 1;
  if (!is_bias)
    total = recount.checked(total, term.channel, channel, last - term.row, last - term.column);
  store_any(target, offset, total);
}

// Every wide pixel meets every tap, which is too many where the wide tensor is the layer's input.
// The pass is then the layer in reverse.
Recount recount_for(const Job& job) {
  const Pass& pass = job.pass;
  if (job.side == BiasSide::kWide) return {};
  const int last = pass.kernel - 1;
  return {{.pad_top = last - pass.pad_top, .pad_left = last - pass.pad_left, .fusion = pass.fusion},
          pass.wide,
          pass.thin};
}

template <class T, WideMode M>
void launch_correlate(Job job, const Context& context) {
  using Wide = WideTile<T, M>;
  const Pass& pass = job.pass;
  const int64_t channels = job.channels = round_up(pass.wide.size.c, Vector<float>::kSize);
  const int terms = pass.depth() + 1;
  job.slices = Divisor(ceil_div(channels, Wide::kChannels));
  job.channel_groups = channels > kWarpChannels ? Wide::kChannels / kWarpChannels : 1;
  job.term_groups = ceil_div(terms, kWarpTerms);
  job.team_size = Divisor(kTileWarps / (job.channel_groups * job.term_groups));

  job.tiles = tiles_of(pass, Wide::kRows);
  const int64_t tiles = job.tiles.places_per_image() * pass.wide.size.n;
  const int64_t wave = walkers_per_wave(job.slices.value(), tiles, context.gpu);
  const int64_t walkers = wave * ceil_div(tiles, wave * kMostTilesPerBlock<T>);
  job.tiles.step = job.tiles.at(walkers);
  job.partials =
      static_cast<float*>(context.workspace->take(walkers * terms * channels * sizeof(float)));

  const int shared_bytes = 2 * int{sizeof(Wide)} + CorrelateHalo<T, M>::bytes(pass);
  launch<thin_correlate_kernel<T, M>>(
      context, {dim3(walkers * job.slices.value()), dim3(kTileThreads), shared_bytes}, job);
  constexpr int kFinishThreads = kFinishWarps * kLanes;
  launch<thin_finish_kernel>(context,
                             {dim3(ceil_div(channels, kLanes), terms), dim3(kFinishThreads),
                              kFinishThreads * int{sizeof(float)}},
                             job, walkers, recount_for(job));
}

}  // namespace

void correlate(const Pass& pass, const SavedOutput& saved, BiasSide side, const Context& context) {
  Job job{};
  job.pass = pass;
  job.saved = saved;
  job.side = side;
  if (!pass.filter.present()) {
    job.pass.thin.size.c = side == BiasSide::kWide ? 0 : pass.thin.size.c;
    if (side == BiasSide::kThin) {
      job.pass.wide.data = nullptr;
      job.pass.wide.size.c = kMaxThinChannels;  // Room for the bias's partial sums.
    }
  }
  const bool activated = pass.fusion.activation.kind != ActivationKind::kIdentity;
  with_product_type(pass.dtype, pass.strict, [&](auto tag) {
    using T = decltype(tag);
    if (pass.fusion.upsample) return launch_correlate<T, WideMode::kBoxed>(job, context);
    if (pass.fusion.pool) return launch_correlate<T, WideMode::kPooled>(job, context);
    if (activated) return launch_correlate<T, WideMode::kActivated>(job, context);
    if (job.pass.is_planar()) return launch_correlate<T, WideMode::kPlanar>(job, context);
    return launch_correlate<T, WideMode::kPlain>(job, context);
  });
}

}  // namespace tno::conv2d::thin
