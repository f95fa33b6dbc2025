// Wide to thin: the forward pass of a thin-output layer, the input gradient of a thin-input one.
//
// The bottleneck is reading the wide tensor, as long as each pixel costs few instructions. A warp
// holds a band of rows in registers, so the tensor cores sum over tap rows as well as channels.
// Only the tap columns are left to add, through shared memory.
#include "core/launch.cuh"
#include "ops/conv2d/thin/column_sums.cuh"
#include "ops/conv2d/thin/pixel_stream.cuh"

namespace tno::conv2d::thin {
namespace {

using Plan = ContractPlan;

struct Job {
  Pass pass;
  SavedOutput saved;
  Plan plan;
};

// The weights of as many chunks as fit, indexed (chunk, term, tap row, channel).
template <class T, class B>
class Filter {
  static constexpr int kKernel = B::kKernel;
  static constexpr int kChunk = kChunkChannels<T>;
  static constexpr int kBatch = kKernel == 3 ? 4 : 1;  // What registers allow in flight at once.

 public:
  __device__ __forceinline__ Filter(const Job& job, unsigned char* shared)
      : job_(job), weights_(shared) {
    // A product's spare rows repeat the last term, and their sums are dropped.
    const int lane = my_seat().lane;
    const int term = min(first_thin_channel<B>() * kKernel + lane % 16, terms() - 1);
    operand_ = shared + term * B::kTermBytes + lane / 16 * kVectorBytes;
  }

  // A thread keeps to one thin channel. It loads all taps for a batch of wide channels, and calls
  // meanwhile() before it waits for them.
  template <class Meanwhile>
  __device__ __forceinline__ void stage(int first_step, const Meanwhile& meanwhile) const {
    const Plan& plan = job_.plan;
    const View4& filter = job_.pass.filter;
    const int first = first_step * plan.teams * kChunk;
    const int left = static_cast<int>(filter.size.n) - first;
    const int channels = min(plan.resident_steps * plan.teams * kChunk, round_up(left, kChunk));
    const Divisor::Result thread = plan.thin_channels.divide(threadIdx.x);
    const auto rank = static_cast<int>(thread.quotient);
    const auto thin = static_cast<uint32_t>(thread.remainder);
#pragma unroll 1
    for (int turn = 0; turn < channels; turn += kBatch * plan.loaders) {
      const int mine = rank < plan.loaders ? turn + rank : channels;
      Taps taps[kBatch];
      with_raw_data(filter, [&](const auto* data) {
        data += filter.offset(static_cast<uint32_t>(first + mine), thin, 0, 0);
#pragma unroll
        for (int i = 0; i < kBatch; ++i, data += plan.loaders * filter.stride.n) {
          if (mine + i * plan.loaders >= min(channels, left)) break;
          request(data, taps[i]);
        }
      });
      meanwhile();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (mine + i * plan.loaders >= channels) break;
        deposit(mine + i * plan.loaders, thin, taps[i]);
      }
    }
  }

  __device__ __forceinline__ void multiply(int chunk, const BandPixels<B>& pixels,
                                           BandSums<B>& sums) const {
    const unsigned char* operand = operand_ + chunk * terms() * B::kTermBytes;
#pragma unroll
    for (int tap = 0; tap < kKernel; ++tap, operand += kChunkBytes) {
      uint32_t weights[2][4];
      load_matrices(weights[0], operand);
      load_matrices(weights[1], operand + 2 * kVectorBytes);
#pragma unroll
      for (int row = 0; row < B::kOutputRows; ++row) {
        const auto& words = pixels[B::source(row, tap)];
        const uint32_t columns[2][2] = {{words[0], words[1]}, {words[2], words[3]}};
        add_products<T>(sums[row], weights, columns);
      }
    }
  }

 private:
  // As a plain array type, nvcc 13 leaves part of an array of these uninitialised.
  struct Taps {
    Fetch<kKernel> rows[kKernel];
  };

  __device__ __forceinline__ int terms() const { return job_.plan.thin_channels.value() * kKernel; }

  template <class Raw>
  __device__ __forceinline__ void request(const Raw* source, Taps& taps) const {
    const Dims4& stride = job_.pass.filter.stride;
#pragma unroll
    for (int row = 0; row < kKernel; ++row, source += stride.h) {
      taps.rows[row].start(source, stride.w, [](int) { return true; });
    }
  }

  __device__ __forceinline__ void deposit(uint32_t wide, uint32_t thin, const Taps& taps) const {
    unsigned char* first = weights_ + (wide / kChunk * terms() + thin * kKernel) * B::kTermBytes;
#pragma unroll
    for (int tap = 0; tap < kKernel * kKernel; ++tap) {
      const int row = tap / kKernel;
      const int column = tap % kKernel;
      auto* target = reinterpret_cast<T*>(first + column * B::kTermBytes + row * kChunkBytes);
      target[wide % kChunk] =
          static_cast<T>(staged<T>(taps.rows[row].value(job_.pass.filter.dtype, column)));
    }
  }

  const Job& job_;
  unsigned char* weights_;
  const unsigned char* operand_;  // This lane's row of A, for the first chunk and tap row.
};

template <class T, class B>
__global__ void __launch_bounds__(B::kMostWarps* kLanes, kIsStrict<T> ? 1 : B::kMostBlocks)
    thin_contract_kernel(const __grid_constant__ Job job) {
  const Plan& plan = job.plan;
  const Post post = my_post(plan);
  unsigned char* shared = dynamic_shared_memory();
  PixelStream<T, B> stream(job.pass, job.saved, plan, post, shared);
  const Filter<T, B> filter(job, shared + plan.filter_start);
  ColumnSums<T, B> columns(job.pass, plan, post, shared + plan.sums_start);

  // The weights are wanted first, so they must not queue behind the pixels.
  int requests = 0;
  const auto fill_stream = [&] {
#pragma unroll 1
    for (; requests < Plan::kStages; ++requests) stream.request();
  };

#pragma unroll 1
  for (int round = 0; round < plan.rounds; ++round) {
    BandSums<B> sums = {};
#pragma unroll 1
    for (int first = 0; first < plan.steps; first += plan.resident_steps) {
      if (round == 0 || plan.resident_steps < plan.steps) {
        if (first > 0) __syncthreads();
        // Outside the loops, ptxas lifts the wait above the set-up, which then overlaps nothing.
        await_data(job.pass.ready);
        release_next_kernel();
        columns.request_bias();
        filter.stage(first, fill_stream);
        __syncthreads();
      }
#pragma unroll 1
      for (int step = 0; step < plan.resident_steps && first + step < plan.steps; ++step) {
        BandPixels<B> pixels;
        stream.take(pixels);
        if (is_below(((first + step) * plan.teams + post.team) * kChunkChannels<T>,
                     job.pass.wide.size.c)) {
          filter.multiply(step * plan.teams + post.team, pixels, sums);
        }
      }
    }
    if (round > 0) __syncthreads();
    columns.put(sums);
    __syncthreads();
    columns.finish_round();
  }
  await_copies<0>();
  await_previous_kernel();
}

template <class B>
void launch_contract(const Pass& pass, const SavedOutput& saved, const Context& context) {
  const Job job{pass, saved, plan_contract<B>(pass, context.gpu)};
  const Plan& plan = job.plan;
  const LaunchShape shape{dim3(plan.blocks, plan.slices), dim3(plan.threads()), plan.shared_bytes};
  with_product_type(pass.dtype, pass.strict, [&](auto tag) {
    launch<thin_contract_kernel<decltype(tag), B>>(context, shape, job);
  });
}

}  // namespace

void contract(const Pass& pass, const SavedOutput& saved, const Context& context) {
  if (pass.fusion.upsample) {
    if (pass.kernel == 3) return launch_contract<Band<3, true>>(pass, saved, context);
    return launch_contract<Band<5, true>>(pass, saved, context);
  }
  if (pass.fusion.pool) {
    if (pass.kernel == 3) return launch_contract<Band<3, false, true>>(pass, saved, context);
    return launch_contract<Band<5, false, true>>(pass, saved, context);
  }
  if (pass.kernel == 3) return launch_contract<Band<3, false>>(pass, saved, context);
  return launch_contract<Band<5, false>>(pass, saved, context);
}

}  // namespace tno::conv2d::thin
