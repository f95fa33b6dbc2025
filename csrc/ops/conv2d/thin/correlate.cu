// The gradients of a thin layer's filter and bias: wide^T x patches, summed over all pixels.
//
// The bottleneck is reading the wide tensor. It streams through shared memory once, a tile ahead of
// the tensor cores, while the sums stay in registers. A term of ones at the end of each patch makes
// a wide bias's gradient one more column. Blocks leave partial sums, which are added in a fixed
// order.
#include "core/launch.cuh"
#include "ops/conv2d/thin/halo.cuh"
#include "ops/conv2d/thin/wide_tile.cuh"

namespace tno::conv2d::thin {
namespace {

// A warp sums kWarpChannels channels by kWarpTerms terms. Warps that have the same ones form a
// team, and share out each tile's rows.
constexpr int kWarpTerms = 32;
constexpr int kTermOctets = kWarpTerms / 8;
constexpr int kSumPitch = kWarpChannels + 4;

// The tensor cores' accumulator truncates, so a block's sums must not grow long.
constexpr int kMostTilesPerBlock = 128;

// A warp reads runs of up to 9 cells from four rows, which this pitch puts 9 banks apart.
template <class T, WideMode M>
using CorrelateHalo = Halo<T, WideTile<T, M>::kRows, 41, M == WideMode::kBoxed>;

struct Job {
  Pass pass;
  SavedOutput saved;
  BiasSide side;
  TileOdometer tiles;
  int slices;
  int channel_groups, term_groups;  // One team for each combination.
  int team_size;
  float* partials;  // Indexed (walker, term, channel). The term after the last holds the bias.
};

// What a block's warps hand to each other at the end, in the place of the wide tiles.
struct BlockSums {
  float products[kTileWarps][kWarpTerms][kSumPitch];
  float thin_totals[kTileWarps][kMostThinChannels];
};

#if TNO_AMPERE_PASS

template <class T, WideMode M>
class WarpSums {
 public:
  __device__ __forceinline__ WarpSums(const Job& job, const CorrelateHalo<T, M>& halo)
      : job_(job), halo_(halo), seat_(my_seat()) {
    const int team = seat_.warp / job.team_size;
    const int term_group = team / job.channel_groups;
    const bool idle = term_group >= job.term_groups || !job.pass.wide.present();
    first_row_ = idle ? WideTile<T, M>::kRows : 2 * (seat_.warp - team * job.team_size);
    channel_ = (team - term_group * job.channel_groups) * kWarpChannels + 4 * seat_.quad;
#pragma unroll
    for (int i = 0; i < kTermOctets; ++i) {
      locations_[i] = halo.locate(term_group * kWarpTerms + 8 * i + seat_.quad);
    }
  }

  __device__ __forceinline__ void add(const Tile& tile, const WideTile<T, M>& wide) {
    constexpr int kRows = WideTile<T, M>::kRows;
    constexpr int kWindow = M == WideMode::kPooled ? 2 : 1;
    const Dims4& size = job_.pass.wide.size;
    const int rows = static_cast<int>(size.h) * kWindow - tile.digit[1] * kRows;
    const int columns = static_cast<int>(size.w) * kWindow - tile.digit[0] * kTileColumns;
#pragma unroll 1
    for (int row = first_row_; row < kRows && row < rows; row += 2 * job_.team_size) {
      if (row + 2 <= rows && columns >= kTileColumns) {
        add_windows<false>(wide, row, 0, 0, 0);
        add_windows<false>(wide, row, kTileColumns / 2, 0, 0);
        continue;
      }
#pragma unroll 1
      for (int column = 0; column < kTileColumns && column < columns; column += kTileColumns / 2) {
        add_windows<true>(wide, row, column, rows, columns);
      }
    }
  }

  __device__ __forceinline__ void publish(BlockSums& block) const {
#pragma unroll
    for (int i = 0; i < 2 * kTermOctets; ++i) {
      const auto& sums = sums_[i / 2];
      const int odd = i % 2;
      float* row = block.products[seat_.warp][i / 2 * 8 + 2 * seat_.member + odd];
      reinterpret_cast<Run<float, 4>*>(row)[seat_.quad] = {
          {sums[0][odd], sums[0][2 + odd], sums[1][odd], sums[1][2 + odd]}};
    }
  }

 private:
  // Sums over four 2 x 2 windows side by side, one for each member.
  template <bool Ragged>
  __device__ __forceinline__ void add_windows(const WideTile<T, M>& wide, int row, int first_column,
                                              int rows, int columns) {
    const int column = first_column + 2 * seat_.member;
    Operand<T> channels[4];
    wide.read_window(job_.pass.fusion.activation, row, column, channel_, channels);
#pragma unroll
    for (int i = 0; i < kTermOctets; ++i) {
      const float* term = halo_.term_at(locations_[i], row, 2 * seat_.member);
      float values[4];
#pragma unroll
      for (int pixel = 0; pixel < 4; ++pixel) {
        values[pixel] = term[halo_.offset(pixel / 2, first_column + pixel % 2)];
        // Past the edge the wide value is zero, but the patch may still hold a NaN.
        if (Ragged && (row + pixel / 2 >= rows || column + pixel % 2 >= columns)) values[pixel] = 0;
      }
      const Operand<T> terms = pack<T>(values[0], values[1], values[2], values[3]);
      multiply<T>(sums_[i][0], channels[0], channels[1], terms);
      multiply<T>(sums_[i][1], channels[2], channels[3], terms);
    }
  }

  const Job& job_;
  const CorrelateHalo<T, M>& halo_;
  Seat seat_;
  int first_row_, channel_;
  int locations_[kTermOctets];
  float sums_[kTermOctets][2][4] = {};
};

__device__ __forceinline__ void publish_totals(const float (&totals)[kMostThinChannels],
                                               BlockSums& block) {
  const Seat seat = my_seat();
#pragma unroll
  for (int channel = 0; channel < kMostThinChannels; ++channel) {
    float total = totals[channel];
#pragma unroll
    for (int apart = kLanes / 2; apart > 0; apart /= 2) {
      total += __shfl_xor_sync(kAllLanes, total, apart);
    }
    if (seat.lane == 0) block.thin_totals[seat.warp][channel] = total;
  }
}

// Adds up each team's sums. A thread takes four channels of one term.
__device__ __forceinline__ void write_partials(const Job& job, const BlockSums& block,
                                               int64_t walker, int64_t first_channel) {
  const int depth = job.pass.depth();
  const int64_t channels = job.pass.wide.size.c;
  const unsigned offset = threadIdx.x % (kWarpChannels / 4) * 4;
  const unsigned row = threadIdx.x / (kWarpChannels / 4);
  static_assert(kTileThreads == kWarpTerms * kWarpChannels / 4);
  int warp = 0;
#pragma unroll 1
  for (int term = static_cast<int>(row); term <= depth; term += kWarpTerms) {
#pragma unroll 1
    for (int group = 0; group < job.channel_groups; ++group, warp += job.team_size) {
      const bool thin_bias = term == depth && job.side == BiasSide::kThin;
      const float* source = thin_bias ? block.thin_totals[0] : &block.products[warp][row][offset];
      const int stride = thin_bias ? kMostThinChannels : kWarpTerms * kSumPitch;
      const int count = thin_bias ? kTileWarps : job.team_size;
      Run<float, 4> total{};
#pragma unroll 4
      for (int i = 0; i < count; ++i) {
        const auto part = *reinterpret_cast<const Run<float, 4>*>(source + i * stride);
#pragma unroll
        for (int j = 0; j < 4; ++j) total.values[j] += part.values[j];
      }
      const int64_t channel = first_channel + group * kWarpChannels + offset;
      float* target = job.partials + (walker * (depth + 1) + term) * channels + channel;
      if (channel < channels) *reinterpret_cast<Run<float, 4>*>(target) = total;
    }
  }
}

#endif

template <class T, WideMode M>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    thin_correlate_kernel(const __grid_constant__ Job job) {
#if TNO_AMPERE_PASS
  using Wide = WideTile<T, M>;
  static_assert(2 * sizeof(Wide) >= sizeof(BlockSums));
  constexpr bool kMayHaveThinBias = M == WideMode::kPlain || M == WideMode::kBoxed;
  auto* wide = reinterpret_cast<Wide*>(dynamic_shared_memory());
  CorrelateHalo<T, M> halo(job.pass, wide + 2, 1.0F);
  WarpSums<T, M> sums(job, halo);
  float thin_totals[kMostThinChannels] = {};
  const unsigned walker = blockIdx.x / job.slices;
  const int64_t first_channel = int64_t{blockIdx.x % job.slices} * Wide::kChannels;
  const int64_t images = job.pass.wide.size.n;
  Tile tile = job.tiles.at(walker);

  // The halo goes first, so that it does not queue behind the wide tile.
  const auto request = [&](const Tile& wanted, int stage) {
    if (wanted.image < images) {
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
    __syncthreads();
    sums.add(tile, wide[stage]);
    __syncthreads();
    tile = next;
  }

  auto& block = *reinterpret_cast<BlockSums*>(dynamic_shared_memory());
  sums.publish(block);
  if (kMayHaveThinBias && job.side == BiasSide::kThin) publish_totals(thin_totals, block);
  __syncthreads();
  write_partials(job, block, walker, first_channel);
#endif
}

constexpr int kFinishWarps = 16;

// A block takes 32 channels of one term, and its warps share out the walkers.
__global__ void __launch_bounds__(kFinishWarps* kLanes)
    thin_finish_kernel(const __grid_constant__ Job job, int64_t walkers) {
  const Pass& pass = job.pass;
  const Seat seat = my_seat();
  const int terms = pass.depth() + 1;
  const auto index = static_cast<int>(blockIdx.x % terms);
  const int64_t channel = int64_t{blockIdx.x / terms} * kLanes + seat.lane;
  const int64_t channels = pass.wide.size.c;
  const Term term(index, pass.kernel);
  const bool is_bias = index == pass.depth();
  const View4& target = is_bias ? pass.bias : pass.filter;
  const bool wanted = target.present() && channel < (is_bias ? pass.bias.size.c : channels);
  const int64_t offset = is_bias ? target.offset(0, channel, 0, 0)
                                 : target.offset(channel, term.channel, term.row, term.column);
  auto* shares = reinterpret_cast<float*>(dynamic_shared_memory());

  await_previous_kernel();
  release_next_kernel();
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
  store_any(target, offset, total);
}

template <class T, WideMode M>
void launch_correlate(Job job, const Context& context) {
  using Wide = WideTile<T, M>;
  const Pass& pass = job.pass;
  const int64_t channels = pass.wide.size.c;
  const int terms = pass.depth() + 1;
  job.slices = static_cast<int>(ceil_div(channels, Wide::kChannels));
  job.channel_groups = channels > kWarpChannels ? Wide::kChannels / kWarpChannels : 1;
  job.term_groups = ceil_div(terms, kWarpTerms);
  job.team_size = kTileWarps / (job.channel_groups * job.term_groups);

  job.tiles = tiles_of(pass, Wide::kRows);
  const int64_t tiles = job.tiles.places_per_image() * pass.wide.size.n;
  const int64_t wave = walkers_per_wave(job.slices, tiles, context.gpu);
  const int64_t walkers = wave * ceil_div(tiles, wave * kMostTilesPerBlock);
  job.tiles.step = job.tiles.at(walkers);
  job.partials =
      static_cast<float*>(context.workspace->take(walkers * terms * channels * sizeof(float)));

  const int shared_bytes = 2 * int{sizeof(Wide)} + CorrelateHalo<T, M>::bytes(pass);
  launch<thin_correlate_kernel<T, M>>(
      context, {dim3(walkers * job.slices), dim3(kTileThreads), shared_bytes}, job);
  constexpr int kFinishThreads = kFinishWarps * kLanes;
  launch<thin_finish_kernel>(context,
                             {dim3(terms * ceil_div(channels, kLanes)), dim3(kFinishThreads),
                              kFinishThreads * int{sizeof(float)}},
                             job, walkers);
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
      job.pass.wide.size.c = kMostThinChannels;  // Room for the bias's partial sums.
    }
  }
  const bool activated = pass.fusion.activation.kind != ActivationKind::kIdentity;
  with_element(pass.dtype, [&](auto tag) {
    using T = decltype(tag);
    if (pass.fusion.upsample) return launch_correlate<T, WideMode::kBoxed>(job, context);
    if (pass.fusion.pool) return launch_correlate<T, WideMode::kPooled>(job, context);
    if (activated) return launch_correlate<T, WideMode::kActivated>(job, context);
    return launch_correlate<T, WideMode::kPlain>(job, context);
  });
}

}  // namespace tno::conv2d::thin
