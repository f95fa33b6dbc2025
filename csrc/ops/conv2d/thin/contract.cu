// Wide to thin: the forward pass of a thin-output layer, the input gradient of a thin-input one.
//
// The bottleneck is reading the wide tensor, so each wide pixel is loaded once and multiplied by
// all the filter's terms at once; an output is then a sum of its neighbours' products. The padded
// images are cut into strips and read as one long run of places. Each block streams its share of
// the run, and keeps the products of the last few rows in a ring instead of reading them again.
#include "core/launch.cuh"
#include "ops/conv2d/thin/pixel_stream.cuh"
#include "ops/conv2d/thin/product_ring.cuh"

namespace tno::conv2d::thin {
namespace {

using Plan = ContractPlan;

struct Job {
  Pass pass;
  Plan plan;
};

// The filter as a matrix of terms by channels, or as many lines of channels as fit.
template <class T>
class Filter {
  static constexpr int kLineChannels = PixelStream<T>::kLineChannels;
  static constexpr int kBatch = 16;
  using Batch = Weights<T, kBatch>;

 public:
  __device__ __forceinline__ Filter(const Job& job, unsigned char* shared)
      : job_(job), seat_(my_seat()), matrix_(shared) {}

  // Warps load in turns of four terms by 128 channels, and call meanwhile() before they wait.
  template <class Meanwhile>
  __device__ __forceinline__ void stage(int first_line, const Meanwhile& meanwhile) const {
    const Plan& plan = job_.plan;
    const int channels = plan.resident_lines * kLineChannels;
#pragma unroll 1
    for (int turn = seat_.warp;; turn += plan.warps) {
      const Divisor::Result spot = plan.term_quads.divide(static_cast<uint32_t>(turn));
      const int term = 4 * spot.remainder + seat_.member;
      const int channel = static_cast<int>(spot.quotient) * kBatch * Batch::kSpacing;
      Batch batch;
      if (channel < channels) {
        batch.start(job_.pass, first_line * kLineChannels + channel + seat_.quad, term);
      }
      meanwhile();
      if (channel >= channels) return;
      T* row = reinterpret_cast<T*>(matrix_ + term * plan.filter_pitch) + channel + seat_.quad;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int step = i * Batch::kSpacing;
        if (step % kLineChannels == 0 && channel + step >= channels) break;
        row[step] = batch.value(job_.pass, i);
      }
    }
  }

  __device__ __forceinline__ void multiply(int index, const PixelLine& line,
                                           Products& products) const {
    const unsigned char* row = matrix_ + seat_.lane % 16 * job_.plan.filter_pitch +
                               seat_.lane / 16 * kVectorBytes + index * Plan::kLineBytes;
#pragma unroll
    for (int group = 0; group < Plan::kMostTermGroups; ++group) {
      if (group >= job_.plan.term_groups) break;
#pragma unroll
      for (int step = 0; step < PixelLine::kSteps; ++step) {
        if (step == PixelLine::kSteps / 2 && !line.full) break;
        uint32_t weights[4];
        load_matrices(weights, row + 2 * step * kVectorBytes);
        mma_sync<T>(products[group][0], weights, line.words[step][0], line.words[step][1]);
        mma_sync<T>(products[group][1], weights, line.words[step][2], line.words[step][3]);
      }
      row += Plan::kGroupTerms * job_.plan.filter_pitch;
    }
  }

 private:
  const Job& job_;
  Seat seat_;
  unsigned char* matrix_;
};

template <class T>
__device__ __forceinline__ void contract_share(const Job& job) {
  const Plan& plan = job.plan;
  const int64_t begin = blockIdx.x * plan.share;
  const int64_t left = plan.total - begin;
  const int64_t outputs = left < plan.share ? left : plan.share;
  const int64_t places = left < plan.share + plan.reach ? left : plan.share + plan.reach;
  unsigned char* shared = dynamic_shared_memory();
  PixelStream<T> stream(job.pass, plan, shared, begin, places);

  await_previous_kernel();
  release_next_kernel();
  // The weights are wanted with the first stage, so they must not queue behind the others.
  stream.request();
  int requests = 1;
  auto& bias = *reinterpret_cast<Run<float, kMaxThinChannels>*>(shared + plan.bias_start);
  const auto finish_starting = [&] {
    if (requests == Plan::kStages) return;
#pragma unroll 1
    for (; requests < Plan::kStages; ++requests) stream.request();
    if (threadIdx.x < kMaxThinChannels) {
      bias.values[threadIdx.x] = load_bias<T>(job.pass.bias, threadIdx.x);
    }
  };

  const Filter<T> filter(job, shared + plan.filter_start);
  ProductRing ring(job.pass, plan, shared + plan.ring_start, begin);
  for (int64_t done = 0; done < places; done += plan.round_places) {
    const bool busy = done + my_seat().warp * Plan::kWarpPlaces < places;
    Products products = {};
    for (int first = 0; first < plan.lines; first += plan.resident_lines) {
      if (done == 0 || plan.resident_lines < plan.lines) {
        if (first > 0) __syncthreads();
        filter.stage(first, finish_starting);
        __syncthreads();
      }
#pragma unroll 1
      for (int i = 0; busy && i < plan.resident_lines && first + i < plan.lines; ++i) {
        PixelLine line;
        stream.take(first + i, line);
        filter.multiply(i, line, products);
      }
    }
    __syncthreads();
    ring.put(products);
    __syncthreads();
    ring.finish_round(done, outputs, bias);
  }
  await_copies<0>();
}

template <class T>
__global__ void __launch_bounds__(Plan::kMostWarps* kLanes, 1)
    thin_contract_kernel(const __grid_constant__ Job job) {
  if constexpr (kAmperePass) contract_share<T>(job);
}

}  // namespace

void contract(const Pass& pass, const Context& context) {
  const Job job{pass, plan_contract(pass, context.gpu)};
  const Plan& plan = job.plan;
  const LaunchShape shape{dim3(ceil_div(plan.total, plan.share)), dim3(plan.warps * kLanes),
                          plan.shared_bytes};
  with_element(pass.dtype,
               [&](auto tag) { launch<thin_contract_kernel<decltype(tag)>>(context, shape, job); });
}

}  // namespace tno::conv2d::thin
