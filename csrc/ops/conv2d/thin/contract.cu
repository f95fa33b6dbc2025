// Wide to thin: the forward pass of a thin-output layer, the input gradient of a thin-input one.
//
// The bottleneck is reading the wide tensor, so each wide pixel is loaded once and multiplied by
// all the filter's terms at once; an output is then a sum of its neighbours' products. The padded
// images are cut into strips and read as one long run of places. Each block streams its share of
// the run, and keeps the products of the last few rows in a ring, so that no row is read twice.
#include "core/launch.cuh"
#include "ops/conv2d/thin/contract_plan.h"
#include "ops/conv2d/thin/operand.cuh"

namespace tno::conv2d::thin {
namespace {

using Plan = ContractPlan;
using Place = Odometer<3>::Reading;

struct Job {
  Pass pass;
  Plan plan;
};

#if TNO_AMPERE_PASS

constexpr int kMostTermGroups = 7;
constexpr int kLineSteps = Plan::kLineBytes / 32;  // One product takes 32 bytes of channels.

template <class T>
constexpr int kLineChannels = Plan::kLineBytes / sizeof(T);

// Copies one warp's pixels, a line of channels at a time, some stages ahead of their use.
template <class T>
class PixelStream {
 public:
  __device__ __forceinline__ PixelStream(const Job& job, unsigned char* shared, int64_t begin,
                                         int64_t places)
      : job_(job), seat_(my_seat()), stages_(shared + seat_.warp * Plan::kWarpStreamBytes) {
    // Neighbouring quads copy pixels four apart, whose lines start in opposite banks.
    const int pixel = seat_.quad / 2 + seat_.quad % 2 * 4;
    const int first = seat_.warp * Plan::kWarpPlaces + pixel;
    target_ = pixel * Plan::kPixelPitch + seat_.member * kVectorBytes;
    places_left_ = places - first;
    places_[0] = job.plan.places.at(begin + first);
    places_[1] = job.plan.places.at(begin + first + 8);
    locate();
  }

  __device__ __forceinline__ void request() {
    constexpr int kHalfLine = kLineChannels<T> / 2;
    const auto channels = static_cast<int>(job_.pass.wide.size.c);
    const int channels_left = channels - channel_ - seat_.member * Vector<T>::kSize;
    unsigned char* target = stages_ + requested_ + target_;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half * kHalfLine >= channels - channel_) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        copy_async(target + 8 * i * Plan::kPixelPitch + half * Plan::kLineBytes / 2,
                   sources_[i] + channel_ + half * kHalfLine,
                   inside_[i] && half * kHalfLine < channels_left);
      }
    }
    commit_copies();
    requested_ = after(requested_);
    channel_ += kLineChannels<T>;
    if (channel_ < channels) return;
    channel_ = 0;
    places_left_ -= job_.plan.round_places;
    job_.plan.places.advance(places_[0]);
    job_.plan.places.advance(places_[1]);
    locate();
  }

  // The oldest line as B operands: for each step, two words of pixels 0 to 7 and two of 8 to 15.
  __device__ __forceinline__ void take(uint32_t (&pixels)[kLineSteps][4], int steps) {
    const unsigned char* row = stages_ + requested_ + seat_.lane / 8 % 2 * kVectorBytes +
                               (seat_.lane / 16 * 8 + seat_.lane % 8) * Plan::kPixelPitch;
    await_copies<Plan::kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kLineSteps; ++step) {
      if (step >= steps) break;
      load_matrices(pixels[step], row + 2 * step * kVectorBytes);
      if constexpr (kIsTf32<T>) {
#pragma unroll
        for (uint32_t& word : pixels[step]) word = round_to_tf32(bits_as<float>(word));
      }
    }
    __syncwarp();
    request();
  }

 private:
  static __device__ __forceinline__ int after(int stage) {
    return stage + Plan::kStageBytes == Plan::kWarpStreamBytes ? 0 : stage + Plan::kStageBytes;
  }

  __device__ __forceinline__ void locate() {
    const Plan& plan = job_.plan;
    const Dims4& size = job_.pass.wide.size;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Place& place = places_[i];
      const int x = place.digit[2] * plan.strip_width + place.digit[0] - plan.pad_left;
      const int y = place.digit[1] - plan.pad_top;
      inside_[i] = 8 * i < places_left_ && is_below(x, size.w) && is_below(y, size.h);
      sources_[i] = static_cast<const T*>(job_.pass.wide.data) + seat_.member * Vector<T>::kSize +
                    ((place.image * size.h + y) * size.w + x) * size.c;
    }
  }

  const Job& job_;
  Seat seat_;
  unsigned char* stages_;
  int target_;
  int requested_ = 0;  // The stage to fill next. Once all are in use, it is also the oldest.
  int channel_ = 0;
  int64_t places_left_;
  Place places_[2];
  const T* sources_[2];
  bool inside_[2];
};

// The filter as a matrix of terms by channels, or as many lines of channels as fit.
template <class T>
class Filter {
 public:
  static constexpr int kBatch = 16;
  using Batch = Weights<T, kBatch>;

  __device__ __forceinline__ Filter(const Job& job, unsigned char* shared)
      : job_(job), seat_(my_seat()), matrix_(shared) {}

  // A warp loads in turns; each covers four terms and kBatch * 8 channels.
  __device__ __forceinline__ void start(Batch& batch, int first_line, int turn) const {
    const Spot spot = spot_of(turn);
    batch.start(job_.pass, first_line * kLineChannels<T> + spot.channel, spot.term);
  }

  // Stores the batch that was started for this warp's first turn, then does the other turns.
  __device__ __forceinline__ void stage(Batch& batch, int first_line) const {
    const int channels = job_.plan.resident_lines * kLineChannels<T>;
    int turn = seat_.warp;
    for (Spot spot = spot_of(turn); spot.channel < channels;) {
      T* row = reinterpret_cast<T*>(matrix_ + spot.term * job_.plan.filter_pitch) + spot.channel;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (i % 4 == 0 && spot.channel + i * Batch::kSpacing >= channels) break;
        row[i * Batch::kSpacing] = batch.value(job_.pass, i);
      }
      turn += job_.plan.warps;
      spot = spot_of(turn);
      if (spot.channel < channels) start(batch, first_line, turn);
    }
  }

  __device__ __forceinline__ void multiply(float (&sums)[kMostTermGroups][2][4], int line,
                                           const uint32_t (&pixels)[kLineSteps][4],
                                           int steps) const {
    const unsigned char* row = matrix_ + seat_.lane % 16 * job_.plan.filter_pitch +
                               seat_.lane / 16 * kVectorBytes + line * Plan::kLineBytes;
#pragma unroll
    for (int group = 0; group < kMostTermGroups; ++group) {
      if (group >= job_.plan.term_groups) break;
      const auto add = [&](int step) {
        uint32_t weights[4];
        load_matrices(weights, row + 2 * step * kVectorBytes);
        mma_sync<T>(sums[group][0], weights, pixels[step][0], pixels[step][1]);
        mma_sync<T>(sums[group][1], weights, pixels[step][2], pixels[step][3]);
      };
      add(0);
      add(1);
      if (steps == kLineSteps) {
        add(2);
        add(3);
      }
      row += Plan::kGroupTerms * job_.plan.filter_pitch;
    }
  }

 private:
  struct Spot {
    int term, channel;
  };

  __device__ __forceinline__ Spot spot_of(unsigned turn) const {
    const unsigned turns_across = job_.plan.term_groups * Plan::kGroupTerms / 4;
    return {static_cast<int>(turn % turns_across) * 4 + seat_.member,
            static_cast<int>(turn / turns_across) * kBatch * Batch::kSpacing + seat_.quad};
  }

  const Job& job_;
  Seat seat_;
  unsigned char* matrix_;
};

// The products of the latest places, one row for each term, and the outputs made from them.
template <class T>
class ProductRing {
 public:
  // Half of the threads take output channels 0 and 1 of a round's places, half take 2 and 3.
  __device__ __forceinline__ ProductRing(const Job& job, unsigned char* shared, int64_t begin)
      : job_(job), products_(reinterpret_cast<float*>(shared)) {
    const Plan& plan = job.plan;
    const auto thread = static_cast<int>(threadIdx.x);
    channel_ = thread < plan.round_places ? 0 : 2;
    index_ = thread < plan.round_places ? thread : thread - plan.round_places;
    // Outputs trail the products by the reach, so the first ones may lie before the first image.
    place_ = plan.places.at(begin + index_ - plan.reach + plan.places.places_per_image());
    --place_.image;
  }

  __device__ __forceinline__ void load_biases() {
    bias_[0] = load_bias<T>(job_.pass.bias, channel_);
    bias_[1] = load_bias<T>(job_.pass.bias, channel_ + 1);
  }

  __device__ __forceinline__ void put(const float (&sums)[kMostTermGroups][2][4]) const {
    const Seat seat = my_seat();
    const int length = job_.plan.ring_places;
    float* targets[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int place = wrap(head_ + seat.warp * Plan::kWarpPlaces + 8 * i + 2 * seat.member);
      targets[i] = products_ + seat.quad * length + place;
    }
#pragma unroll
    for (int octet = 0; octet < 2 * kMostTermGroups; ++octet) {
      if (octet % 2 == 0 && octet / 2 >= job_.plan.term_groups) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float* pair = sums[octet / 2][i] + octet % 2 * 2;
        *reinterpret_cast<Run<float, 2>*>(targets[i] + 8 * octet * length) = {{pair[0], pair[1]}};
      }
    }
  }

  // Writes those outputs, of the block's `count`, that the products up to `done` complete.
  __device__ __forceinline__ void finish_round(int64_t done, int64_t count) {
    const Plan& plan = job_.plan;
    const int64_t output = done + index_ - plan.reach;
    const int x = place_.digit[2] * plan.strip_width + place_.digit[0];
    const int y = place_.digit[1];
    if (output >= 0 && output < count && place_.digit[0] < plan.strip_width && x < plan.width &&
        y < plan.height && channel_ < static_cast<int>(job_.pass.thin.size.c)) {
      const int first = wrap(wrap(head_ + index_) + plan.ring_places - plan.reach);
      const int scale = job_.pass.fusion.upsample ? 2 : 1;
#pragma unroll 1
      for (int phase = 0; phase < scale * scale; ++phase) {
        float values[2] = {bias_[0], bias_[1]};
        if (job_.pass.kernel == 3) {
          gather<3>(first, phase, values);
        } else {
          gather<5>(first, phase, values);
        }
        store(scale * y + phase / 2, scale * x + phase % 2, values);
      }
    }
    plan.places.advance(place_);
    head_ = wrap(head_ + plan.round_places);
  }

 private:
  __device__ __forceinline__ int wrap(int place) const {
    const auto inside = static_cast<unsigned>(place);
    const auto past = static_cast<unsigned>(place - job_.plan.ring_places);
    return static_cast<int>(past < inside ? past : inside);
  }

  // With an upsample, a place has four outputs, and their taps fall on its 3 x 3 neighbours.
  template <int Kernel>
  __device__ __forceinline__ void gather(int first, int phase, float (&values)[2]) const {
    const Plan& plan = job_.plan;
    const int halve = job_.pass.fusion.upsample ? 1 : 0;
    const int lead = Kernel == 3 ? halve : 0;
    const bool has_second = channel_ + 1 < static_cast<int>(job_.pass.thin.size.c);
    const int second = has_second ? Kernel * Kernel * plan.ring_places : 0;
    const float* term = products_ + channel_ * Kernel * Kernel * plan.ring_places;
#pragma unroll
    for (int row = 0; row < Kernel; ++row) {
      const int start = first + ((phase / 2 + lead + row) >> halve) * plan.places.radix[0];
#pragma unroll
      for (int column = 0; column < Kernel; ++column, term += plan.ring_places) {
        const int place = wrap(start + ((phase % 2 + lead + column) >> halve));
        values[0] += term[place];
        values[1] += term[second + place];
      }
    }
  }

  __device__ __forceinline__ void store(int y, int x, float (&values)[2]) const {
    const View4& thin = job_.pass.thin;
    with_formula(job_.pass.fusion.activation, [&](auto formula) {
      for (float& value : values) value = formula.value(value);
    });
    const int64_t offset = thin.offset(place_.image, channel_, y, x);
    with_element(thin.dtype, [&](auto tag) {
      using Stored = decltype(tag);
      Stored* target = static_cast<Stored*>(thin.data) + offset;
      *target = static_cast<Stored>(values[0]);
      if (channel_ + 1 < thin.size.c) target[thin.stride.c] = static_cast<Stored>(values[1]);
    });
  }

  const Job& job_;
  float* products_;
  int channel_, index_;
  int head_ = 0;  // Where this round's first product goes.
  Place place_;
  float bias_[2] = {};
};

#endif

template <class T>
__global__ void __launch_bounds__(Plan::kMostWarps* kLanes, 1)
    thin_contract_kernel(const __grid_constant__ Job job) {
#if TNO_AMPERE_PASS
  const Plan& plan = job.plan;
  const int64_t begin = blockIdx.x * plan.share;
  const int64_t left = plan.total - begin;
  const int64_t outputs = left < plan.share ? left : plan.share;
  const int64_t places = left < plan.share + plan.reach ? left : plan.share + plan.reach;
  PixelStream<T> stream(job, dynamic_shared_memory(), begin, places);
  const Filter<T> filter(job, dynamic_shared_memory() + plan.filter_start());
  ProductRing<T> ring(job, dynamic_shared_memory() + plan.ring_start(), begin);
  const int warp = my_seat().warp;

  await_previous_kernel();
  release_next_kernel();
  {
    // The weights go first, so that they do not queue behind the pixels.
    typename Filter<T>::Batch batch;
    filter.start(batch, 0, warp);
#pragma unroll 1
    for (int stage = 0; stage < Plan::kStages; ++stage) stream.request();
    filter.stage(batch, 0);
    ring.load_biases();
    __syncthreads();
  }

  for (int64_t done = 0; done < places; done += plan.round_places) {
    const bool busy = done + warp * Plan::kWarpPlaces < places;
    float sums[kMostTermGroups][2][4] = {};
    for (int first = 0; first < plan.lines; first += plan.resident_lines) {
      if (plan.resident_lines < plan.lines && (first > 0 || done > 0)) {
        typename Filter<T>::Batch batch;
        filter.start(batch, first, warp);
        __syncthreads();
        filter.stage(batch, first);
        __syncthreads();
      }
#pragma unroll 1
      for (int line = 0; busy && line < plan.resident_lines && first + line < plan.lines; ++line) {
        const auto rest =
            static_cast<int>(job.pass.wide.size.c) - (first + line) * kLineChannels<T>;
        const int steps = rest > kLineChannels<T> / 2 ? kLineSteps : kLineSteps / 2;
        uint32_t pixels[kLineSteps][4];
        stream.take(pixels, steps);
        filter.multiply(sums, line, pixels, steps);
      }
    }
    __syncthreads();
    ring.put(sums);
    __syncthreads();
    ring.finish_round(done, outputs);
  }
  await_copies<0>();
#endif
}

}  // namespace

void contract(const Pass& pass, const Context& context) {
  const Job job{pass, plan_contract(pass, context.gpu)};
  const LaunchShape shape{dim3(job.plan.blocks()), dim3(job.plan.warps * kLanes),
                          job.plan.shared_bytes()};
  with_element(pass.dtype,
               [&](auto tag) { launch<thin_contract_kernel<decltype(tag)>>(context, shape, job); });
}

}  // namespace tno::conv2d::thin
