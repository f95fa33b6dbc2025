// Thin to wide: the forward pass of a thin-input layer, the input gradient of a thin-output one.
//
// The bottleneck is writing the wide tensor. A whole patch is one short sum on the tensor cores,
// and the filter's channels are dealt to their columns so that each lane ends up with 16
// neighbouring bytes of four pixels. It pools, activates and stores them from its registers.
#include "core/launch.cuh"
#include "ops/conv2d/thin/halo.cuh"

namespace tno::conv2d::thin {
namespace {

enum class Mode : uint8_t { kPlain, kPooled, kBoxed, kPlanar };

// Each warp takes two rows of a tile, for one slice of its block's channels at a time.
constexpr int kTileRows = 2 * kTileWarps;
constexpr int kSliceChannels = 64;
constexpr int kOctets = kSliceChannels / 8;  // One product makes 8 channels.
constexpr int kHalfChannels = kSliceChannels / 2;
constexpr int kStepTerms = 16;
constexpr int kMostSteps = ceil_div(kMostDepth, kStepTerms);
constexpr int kMostSlices = 4;
constexpr int kFilterSteps = 8;  // For all of a block's slices.
static_assert(kFilterSteps >= kMostSteps);

// A warp reads runs of up to 17 cells from two rows, which this pitch puts 17 banks apart.
template <class T, Mode M>
using ExpandHalo = Halo<T, kTileRows, 49, M == Mode::kBoxed>;

// float32 has the registers for a loop over slices only where a pool leaves fewer outputs.
template <class T, Mode M>
constexpr int kSliceLimit = kIsFloat32<T> && M != Mode::kPooled ? 1 : kMostSlices;

struct Job {
  Pass pass;
  uint8_t* positions;
  TileOdometer tiles;
  Divisor spans;  // A block keeps one span of the channels.
  int slices;     // In a span.
  int steps;
};

// Ready for each lane to read in one access. In each step, member m has terms m, m + 4, ...
template <class T>
struct Filter {
  Run<T, 4> weights[kFilterSteps][kOctets * kLanes];
  Run<int, 4> locations[kMostSteps][4];
  float bias[kMostSlices * kSliceChannels];
};

// The channel in the slice of a member's value number `value`; an octet gives it two values.
template <class T>
__device__ __forceinline__ int channel_of(int member, int value) {
  constexpr int kSize = Vector<T>::kSize;
  return (value / kSize * 4 + member) * kSize + value % kSize;
}

// The reverse: the octet and quad that hold a channel's weights, counted in lanes. It only moves
// bits about, so the place of a sum of disjoint bits is the sum of their places.
template <class T>
__device__ __forceinline__ int place_of(unsigned channel) {
  constexpr unsigned kSize = Vector<T>::kSize;
  const unsigned member = channel / kSize % 4;
  const unsigned value = channel / (4 * kSize) * kSize + channel % kSize;
  return static_cast<int>(value / 2 * kLanes + (2 * member + value % 2) * 4);
}

template <class T>
__device__ __forceinline__ void stage_filter(const Job& job, int first_channel, Filter<T>& filter) {
  const Seat seat = my_seat();
#pragma unroll 1
  for (int slice = 0; slice < job.slices; ++slice) {
    const int channel = slice * kSliceChannels;
#pragma unroll 1
    for (unsigned group = seat.warp; group < 4U * job.steps; group += kTileWarps) {
      Weights<T, kOctets> weights;
      weights.start(job.pass, first_channel + channel + seat.quad,
                    static_cast<int>(4 * group) + seat.member);
      // The bias comes along, so that there is one wait for both.
      if (group < kSliceChannels / kLanes) {
        const int mine = channel + static_cast<int>(threadIdx.x);
        filter.bias[mine] = load_bias<T>(job.pass.bias, first_channel + mine);
      }
      Run<T, 4>* first =
          filter.weights[slice * job.steps + group / 4] + place_of<T>(seat.quad) + seat.member;
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        first[place_of<T>(8 * i)].values[group % 4] = weights.value(job.pass, i);
      }
    }
  }
}

// One warp's two rows of a tile. A lane has two pixels in each, side by side for a pool or for
// NCHW.
template <class T, Mode M>
class RowPair {
  static constexpr bool kPooled = M == Mode::kPooled;
  static constexpr bool kPlanar = M == Mode::kPlanar;
  static constexpr int kQuadSpacing = kPooled || kPlanar ? 2 : 1;
  static constexpr int kPixelSpacing = kPooled || kPlanar ? 1 : kTileColumns / 2;
  static constexpr int kOutputs = kPooled ? 1 : 4;
  static constexpr int kSize = Vector<T>::kSize;
  static constexpr int kHalfValues = kHalfChannels / 4;  // A lane's share of half a slice.

 public:
  __device__ __forceinline__ RowPair(const Job& job, const Filter<T>& filter, const Tile& tile,
                                     int first_channel)
      : job_(job), filter_(filter), seat_(my_seat()) {
    constexpr int kWindow = kPooled ? 2 : 1;
    const Dims4& size = job.pass.wide.size;
    const int y = (tile.digit[1] * kTileRows + 2 * seat_.warp) / kWindow;
    const int x = tile.digit[0] * kTileColumns / kWindow + seat_.quad * (kPlanar ? 2 : 1);
    origin_ = kPlanar ? job.pass.wide.offset(tile.image, first_channel, y, x)
                      : pixel_offset(size, tile.image, y, x) + first_channel;
    rows_left_ = static_cast<int>(size.h) - y;
    columns_left_ = static_cast<int>(size.w) - x;
    channels_left_ = static_cast<int>(size.c) - first_channel;
  }

  __device__ __forceinline__ void run(const ExpandHalo<T, M>& halo) {
    if (rows_left_ <= 0) return;
#pragma unroll 1
    for (slice_ = 0;; ++slice_) {
      memset(sums_, 0, sizeof sums_);
      add_step(halo, 0);
#pragma unroll 1
      for (int step = 1; step < job_.steps; ++step) add_step(halo, step);
      finish_half(0);
      if (channels_left_ > kHalfChannels) finish_half(1);
      if (kSliceLimit<T, M> == 1 || slice_ + 1 == job_.slices || channels_left_ <= kSliceChannels) {
        return;
      }
      origin_ += kSliceChannels * (kPlanar ? job_.pass.wide.stride.c : 1);
      channels_left_ -= kSliceChannels;
    }
  }

 private:
  __device__ __forceinline__ void add_step(const ExpandHalo<T, M>& halo, int step) {
    const Run<int, 4> locations = filter_.locations[step][seat_.member];
    const float* terms[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      terms[i] = halo.term_at(locations.values[i], 2 * seat_.warp, kQuadSpacing * seat_.quad);
    }
    Operand<T> patches[4];
#pragma unroll
    for (int pixel = 0; pixel < 4; ++pixel) {
      const int at = halo.offset(pixel / 2, pixel % 2 * kPixelSpacing);
      patches[pixel] = pack<T>(terms[0][at], terms[1][at], terms[2][at], terms[3][at]);
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (octet == kOctets / 2 && channels_left_ <= kHalfChannels) break;
      const auto weights =
          load_words<T>(&filter_.weights[slice_ * job_.steps + step][octet * kLanes + seat_.lane]);
      multiply<T>(sums_[0][octet], patches[0], patches[1], weights);
      multiply<T>(sums_[1][octet], patches[2], patches[3], weights);
    }
  }

  __device__ __forceinline__ float sum(int pixel, int value) const {
    return sums_[pixel / 2][value / 2][pixel % 2 * 2 + value % 2];
  }

  __device__ __forceinline__ void finish_half(int half) {
    const int first = half * kHalfValues;
    float outputs[kOutputs][kHalfValues];
    Run<uint32_t, 2> winners{};  // A byte for each value.
#pragma unroll
    for (int i = 0; i < kHalfValues; ++i) {
      const float bias =
          filter_.bias[slice_ * kSliceChannels + channel_of<T>(seat_.member, first + i)];
      if constexpr (kPooled) {
        float leader = sum(0, first + i) + bias;  // The bias can make ties.
        uint32_t winner = 0;
#pragma unroll
        for (int pixel = 1; pixel < 4; ++pixel) {
          const float candidate = sum(pixel, first + i) + bias;
          const bool takes_lead = takes_pool_lead(candidate, leader);
          leader = takes_lead ? candidate : leader;
          winner = takes_lead ? pixel << (i % 4 * 8) : winner;
        }
        outputs[0][i] = leader;
        winners.values[i / 4] |= winner;
      } else {
#pragma unroll
        for (int pixel = 0; pixel < 4; ++pixel) outputs[pixel][i] = sum(pixel, first + i) + bias;
      }
    }
    if constexpr (M != Mode::kBoxed) {
      with_formula(job_.pass.fusion.activation, [&](auto formula) {
#pragma unroll
        for (auto& pixel : outputs) {
#pragma unroll
          for (float& value : pixel) value = formula.value(value);
        }
      });
    }
#pragma unroll
    for (int pixel = 0; pixel < (kPlanar ? 1 : kOutputs); ++pixel) {
#pragma unroll
      for (int i = 0; i < kHalfValues; i += kSize) {
        const int channel = channel_of<T>(seat_.member, first + i);
        if constexpr (kPlanar) {
          store_planes(channel, outputs, i);
        } else {
          store(pixel, channel, outputs[pixel] + i);
        }
      }
    }
    if (kPooled && job_.positions != nullptr) store_winners(half, winners);
  }

  __device__ __forceinline__ void store(int pixel, int channel, const float* values) const {
    const View4& wide = job_.pass.wide;
    const int row = pixel / 2;
    const int column = pixel % 2 * kPixelSpacing;
    T* target = static_cast<T*>(wide.data) + origin_ + pixel_offset(wide.size, 0, row, column);
    if (row < rows_left_ && column < columns_left_ && channel < channels_left_) {
      store_vector(target + channel, pack_vector<T>(values));
    }
  }

  // One vector's worth of channels, from the `first` of each pixel's outputs on.
  __device__ __forceinline__ void store_planes(int channel, const float (&outputs)[4][kHalfValues],
                                               int first) const {
    using Stored = std::conditional_t<kIsFloat32<T>, float, T>;
    const View4& wide = job_.pass.wide;
    if (columns_left_ <= 0) return;
    Stored* target = static_cast<Stored*>(wide.data) + origin_ + channel * wide.stride.c;
#pragma unroll
    for (int i = first; i < first + kSize; ++i, target += wide.stride.c) {
      if (channel + i - first >= channels_left_) break;
      store_pair(target, outputs[0][i], outputs[1][i]);
      if (rows_left_ > 1) store_pair(target + wide.stride.h, outputs[2][i], outputs[3][i]);
    }
  }

  __device__ __forceinline__ void store_winners(int half, Run<uint32_t, 2> winners) const {
    int octet = seat_.member;
    if constexpr (kIsFloat32<T>) {
      // A lane has two runs of four. Neighbours trade, so that a quad writes one whole sector.
      const bool odd = seat_.member % 2 != 0;
      const uint32_t got = __shfl_xor_sync(kAllLanes, winners.values[odd ? 0 : 1], 1);
      winners = {{odd ? got : winners.values[0], odd ? winners.values[1] : got}};
      octet = seat_.member / 2 + (odd ? 2 : 0);
    }
    const int channel = half * kHalfChannels + 8 * octet;
    if (columns_left_ > 0 && channel < channels_left_) {
      *reinterpret_cast<Run<uint32_t, 2>*>(job_.positions + origin_ + channel) = winners;
    }
  }

  const Job& job_;
  const Filter<T>& filter_;
  Seat seat_;
  int64_t origin_;
  int rows_left_, columns_left_, channels_left_;
  int slice_ = 0;
  float sums_[2][kOctets][4] = {};
};

template <class T, Mode M>
__global__ void __launch_bounds__(kTileThreads, kTileBlocksPerMultiprocessor)
    thin_expand_kernel(const __grid_constant__ Job job) {
  auto& filter = *reinterpret_cast<Filter<T>*>(dynamic_shared_memory());
  ExpandHalo<T, M> halo(job.pass, dynamic_shared_memory() + sizeof filter, 0.0F);
  const auto [walker, span] = job.spans.divide(blockIdx.x);
  const int first_channel = span * job.slices * kSliceChannels;
  const int64_t images = job.pass.wide.size.n;
  Tile tile = job.tiles.at(static_cast<uint32_t>(walker));
  const int term = static_cast<int>(threadIdx.x);
  if (term < job.steps * kStepTerms) {
    filter.locations[term / kStepTerms][term % 4].values[term / 4 % 4] = halo.locate(term);
  }

  await_data(job.pass.ready);
  release_next_kernel();
  halo.request(tile);
  stage_filter<T>(job, first_channel, filter);
  while (tile.image < images) {
    halo.deposit();
    RowPair<T, M> rows(job, filter, tile, first_channel);
    job.tiles.advance(tile);
    if (tile.image < images) halo.request(tile);
    __syncthreads();
    rows.run(halo);
    __syncthreads();
  }
  await_previous_kernel();
}

template <class T, Mode M>
void launch_expand(const Pass& pass, uint8_t* positions, const Context& context) {
  Job job{pass, positions, tiles_of(pass, kTileRows), {}, 0, ceil_div(pass.depth(), kStepTerms)};
  const int64_t tiles = job.tiles.places_per_image() * pass.wide.size.n;
  // Slices share a tile's halo, so a block takes as many as still leave a whole wave of blocks.
  const int64_t slices = ceil_div(pass.wide.size.c, kSliceChannels);
  const int64_t affordable = tiles * slices / blocks_per_wave(context.gpu);
  const int most = std::min(kSliceLimit<T, M>, kFilterSteps / job.steps);
  job.spans = Divisor(ceil_div(slices, std::clamp<int64_t>(affordable, 1, most)));
  job.slices = static_cast<int>(ceil_div(slices, job.spans.value()));
  const int64_t walkers = walkers_per_wave(job.spans.value(), tiles, context.gpu);
  job.tiles.step = job.tiles.at(walkers);
  const int shared_bytes = int{sizeof(Filter<T>)} + ExpandHalo<T, M>::bytes(pass);
  launch<thin_expand_kernel<T, M>>(
      context, {dim3(walkers * job.spans.value()), dim3(kTileThreads), shared_bytes}, job);
}

}  // namespace

void expand(const Pass& pass, uint8_t* positions, const Context& context) {
  with_product_type(pass.dtype, pass.strict, [&](auto tag) {
    using T = decltype(tag);
    if (pass.fusion.pool) return launch_expand<T, Mode::kPooled>(pass, positions, context);
    if (pass.fusion.upsample) return launch_expand<T, Mode::kBoxed>(pass, positions, context);
    if (pass.is_planar()) return launch_expand<T, Mode::kPlanar>(pass, positions, context);
    return launch_expand<T, Mode::kPlain>(pass, positions, context);
  });
}

}  // namespace tno::conv2d::thin
