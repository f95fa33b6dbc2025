// Bottleneck: launches and idle multiprocessors for small models, memory for large ones. One launch
// carries a table of all the parameters in its arguments, and cuts them into chunks small enough
// to fill the GPU. A thread issues all its loads first; while they travel, one thread of the block
// works out the bias corrections. The last block to read a parameter's step count advances it.
#include <algorithm>

#include "core/counters.cuh"
#include "core/for_each.cuh"
#include "core/pack.cuh"
#include "ops/adam/formula.h"

namespace tno::adam {
namespace {

constexpr int kThreads = 256;

template <class T>
constexpr int kWidest = kVectorBytes / sizeof(Compute<T>);
template <class T>
constexpr int kElementsPerThread = 2 * kWidest<T>;
template <class T>
constexpr int kChunk = kThreads * kElementsPerThread<T>;

template <int kCapacity>
struct Table {
  int count;
  uint32_t first_block[kCapacity + 1];  // Ends with the number of blocks.
  Parameter parameters[kCapacity];

  __device__ int owner_of(uint32_t block) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_block[middle] <= block ? low : high) = middle;
    }
    return low;
  }
};

// A block's part of one parameter.
struct Chunk {
  int64_t begin;
  int length;
  uint32_t blocks;  // In the whole parameter.
  uint32_t* counter;
};

template <class T, int kLanes>
__device__ __forceinline__ void update_chunk(const Parameter& parameter, const Chunk& chunk,
                                             const Options& options, Rule<Compute<T>>& rule) {
  using F = Compute<T>;
  constexpr int kTurns = kElementsPerThread<T> / kLanes;
  const bool amsgrad = parameter.max_exp_avg_sq != nullptr;
  const int first = threadIdx.x * kLanes;
  T* values = static_cast<T*>(parameter.value) + chunk.begin + first;
  T* grads = static_cast<T*>(parameter.grad) + chunk.begin + first;
  F* exp_avgs = static_cast<F*>(parameter.exp_avg) + chunk.begin + first;
  F* exp_avg_sqs = static_cast<F*>(parameter.exp_avg_sq) + chunk.begin + first;
  F* maxima = static_cast<F*>(parameter.max_exp_avg_sq) + (amsgrad ? chunk.begin + first : 0);

  const float steps_taken = threadIdx.x == 0 ? *parameter.step : 0;
  Pack<T, kLanes> value[kTurns], grad[kTurns];
  Pack<F, kLanes> exp_avg[kTurns], exp_avg_sq[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int at = turn * kThreads * kLanes;
    if (first + at >= chunk.length) continue;
    value[turn].load(values + at);
    grad[turn].load(grads + at);
    exp_avg[turn].load(exp_avgs + at);
    exp_avg_sq[turn].load(exp_avg_sqs + at);
  }
  if (threadIdx.x == 0) rule = Rule<F>::at(steps_taken + 1, options);
  __syncthreads();
  // The rule was made from the step count, so that read is over before this block arrives.
  const bool counts_step =
      threadIdx.x == 0 && (chunk.blocks == 1 || arrives_last(chunk.counter, chunk.blocks));

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int at = turn * kThreads * kLanes;
    if (first + at >= chunk.length) continue;
    Pack<F, kLanes> maximum{};  // Loaded late, so that plain Adam holds no registers for it.
    if (amsgrad) maximum.load(maxima + at);
    F p[kLanes], g[kLanes], m[kLanes], v[kLanes], most[kLanes];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      p[lane] = widen(value[turn][lane]);
      g[lane] = widen(grad[turn][lane]);
      m[lane] = exp_avg[turn][lane];
      v[lane] = exp_avg_sq[turn][lane];
      most[lane] = maximum[lane];
      rule.update(p[lane], g[lane], m[lane], v[lane], most[lane], amsgrad);
    }
    const auto store = [at]<class Stored>(Stored* to, const F* results) {
      Pack<Stored, kLanes> pack;
      pack.fill([&](int lane) { return narrow<Stored>(results[lane]); });
      pack.store(to + at);
    };
    store(values, p);
    store(exp_avgs, m);
    store(exp_avg_sqs, v);
    if (amsgrad) store(maxima, most);
    if (options.unscale) store(grads, g);
  }
  if (counts_step) *parameter.step = steps_taken + 1;
}

template <class T>
__device__ __forceinline__ bool allows_vectors(const Parameter& parameter, const Chunk& chunk) {
  const auto bits = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const uintptr_t elements = bits(parameter.value) | bits(parameter.grad);
  const uintptr_t moments =
      bits(parameter.exp_avg) | bits(parameter.exp_avg_sq) | bits(parameter.max_exp_avg_sq);
  return elements % (kWidest<T> * sizeof(T)) == 0 && moments % kVectorBytes == 0 &&
         chunk.length % kWidest<T> == 0;
}

template <class T, int kCapacity>
__global__ void __launch_bounds__(kThreads, 3)
    step_kernel(const __grid_constant__ Options options, uint32_t* counters,
                const __grid_constant__ Table<kCapacity> table) {
  __shared__ Rule<Compute<T>> rule;
  const int owner = table.owner_of(blockIdx.x);
  const Parameter& parameter = table.parameters[owner];
  const uint32_t first_block = table.first_block[owner];
  const int64_t begin = int64_t{blockIdx.x - first_block} * kChunk<T>;
  const int64_t rest = parameter.count - begin;
  const Chunk chunk{begin, rest < kChunk<T> ? static_cast<int>(rest) : kChunk<T>,
                    table.first_block[owner + 1] - first_block, counters + owner};
  await_previous_kernel();
  release_next_kernel();
  if (options.skips()) return;
  if (allows_vectors<T>(parameter, chunk)) {
    update_chunk<T, kWidest<T>>(parameter, chunk, options, rule);
  } else {
    update_chunk<T, 1>(parameter, chunk, options, rule);
  }
}

template <class T, int kCapacity>
void launch_table(std::span<const Parameter> parameters, const Options& options,
                  const Context& context) {
  Table<kCapacity> table{};
  for (const Parameter& parameter : parameters) {
    // An empty parameter gets a block too, to count its step.
    const int64_t blocks = std::max<int64_t>(ceil_div(parameter.count, kChunk<T>), 1);
    table.parameters[table.count] = parameter;
    table.first_block[table.count + 1] =
        table.first_block[table.count] + static_cast<uint32_t>(blocks);
    ++table.count;
  }
  launch<step_kernel<T, kCapacity>>(context, {table.first_block[table.count], kThreads}, options,
                                    take_counters(kCapacity, context), table);
}

// Arguments may take 32 KB, but a launch copies all that its kernel declares. So tables come in
// sizes of about 1, 4, 11 and 30 KB.
constexpr int kSmall = 16, kMedium = 64, kLarge = 192, kLargest = 512;

}  // namespace

void tuned_step(std::span<const Parameter> parameters, DType dtype, const Options& options,
                const Context& context) {
  for (size_t done = 0; done < parameters.size(); done += kLargest) {
    const auto batch =
        parameters.subspan(done, std::min<size_t>(parameters.size() - done, kLargest));
    with_cuda_dtype(dtype, [&]<class T>(T) {
      if (batch.size() <= kSmall) return launch_table<T, kSmall>(batch, options, context);
      if (batch.size() <= kMedium) return launch_table<T, kMedium>(batch, options, context);
      if (batch.size() <= kLarge) return launch_table<T, kLarge>(batch, options, context);
      return launch_table<T, kLargest>(batch, options, context);
    });
  }
}

}  // namespace tno::adam
