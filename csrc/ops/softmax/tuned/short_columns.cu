// Bottleneck: instructions, where strided lines are too short to repay sharing them out and do not
// lie in whole vectors. Here a thread holds a few whole lines in its registers, and a warp reaches
// their rows an element each, side by side. Nothing passes between threads, except a transposed
// operand: a warp's lines are one run of that, which goes through shared memory.
#include "core/divisor.h"
#include "ops/softmax/tuned/share.cuh"

namespace tno::softmax {
namespace {

constexpr int kWarps = 4, kThreads = kWarps * kWarp;

struct Plan {
  Job job;
  Divisor by_strips;  // Of a slab. Each is a warp's.
  uint32_t strips;    // Of all slabs.
  int run_elements;   // Each warp's shared memory.
  bool is_aligned;
};

// Starts copying `count` elements, and returns where the first of them will be.
template <class T>
__device__ __forceinline__ const T* fetch_run(const Plan& plan, const T* array, int64_t first,
                                              int count) {
  constexpr int kSize = Vector<T>::kSize;
  T* const run =
      reinterpret_cast<T*>(dynamic_shared_memory()) + threadIdx.x / kWarp * plan.run_elements;
  const int lane = threadIdx.x % kWarp, shift = static_cast<int>(first & (kSize - 1));
  const int vectors = (shift + count + kSize - 1) / kSize;
  const int64_t start = first - shift;
  const int whole = vectors - (start + vectors * kSize > plan.job.count());
  fetch_vectors(array + start + lane * kSize, kWarp * kSize, run + lane * kSize, kWarp * kSize,
                (whole - lane + kWarp - 1) / kWarp, plan.is_aligned);
  if (whole < vectors && lane == 0)
    copy_last_vector(run + whole * kSize, array, start + whole * kSize, plan.job.count());
  return run + shift;
}

// The lines are longer than kLeast, and at most kMost.
template <class T, class Pass, int kLeast, int kMost, int kLines>
__global__ void __launch_bounds__(kThreads)
    short_columns_kernel(const __grid_constant__ Plan plan) {
  using Line = Held<Pass, Compute<T>, kMost>;
  constexpr int kLast = Pass::kOperands - 1, kStrip = kLines * kWarp;
  const Job& job = plan.job;
  const int length = static_cast<int>(job.length), inner = static_cast<int>(job.inner);
  const int lane = threadIdx.x % kWarp;
  // A warp that would reach past a slab or the array moves back, and repeats another's results.
  uint32_t slab =
      min(block_number(!Pass::kHasPeak) * kWarps + threadIdx.x / kWarp, plan.strips - 1);
  const int column = min(static_cast<int>(plan.by_strips.split(slab)) * kStrip, inner - kStrip);
  const int64_t first = int64_t{slab} * length * inner + column + lane;
  const auto operand = [&](int k) { return static_cast<const T*>(job.operands[k]); };
  await_previous_kernel();
  release_next_kernel();

  Line lines[kLines];
  const auto for_each_element = [&](const auto& visit) {
#pragma unroll
    for (int row = 0; row < kMost; ++row) {
#pragma unroll
      for (int line = 0; line < kLines; ++line) visit(row, line, row <= kLeast || row < length);
    }
  };
  const auto load = [&](int k, const T* from, int row_step, int line_step) {
    for_each_element([&](int row, int line, bool is_there) {
      const T value = is_there ? (from + row * row_step)[line * line_step] : T(Line::kAbsent);
      lines[line].values[row][k] = widen(value);
    });
  };
  if (job.is_transposed) {
    const T* const run =
        fetch_run(plan, operand(kLast), (int64_t{slab} * inner + column) * length, kStrip * length);
    if constexpr (kLast > 0) load(0, operand(0) + first, inner, kWarp);
    await_fetches();
    __syncwarp();
    load(kLast, run + lane * length, 1, kWarp * length);
  } else {
#pragma unroll
    for (int k = 0; k <= kLast; ++k) load(k, operand(k) + first, inner, kWarp);
  }

#pragma unroll
  for (Line& line : lines) line.finish(1, false, [](const auto& own) { return own; });
  // Neighbouring warps share sectors, whose parts should reach the L2 cache together.
  __syncthreads();
  T* const result = static_cast<T*>(job.result) + first;
  for_each_element([&](int row, int line, bool is_there) {
    if (is_there) (result + row * inner)[line * kWarp] = T(lines[line].values[row][0]);
  });
}

template <class T, class Pass, int kLeast, int kMost, int... kLarger>
void launch_strips(const Job& job, const Context& context) {
  if constexpr (sizeof...(kLarger) > 0) {
    if (job.length > kMost) return launch_strips<T, Pass, kMost, kLarger...>(job, context);
  }
  // Enough bytes in flight, within the registers of three blocks.
  constexpr int kLines = kMost <= 8 || sizeof(T) * Pass::kOperands == 2 ? 4 : 2;
  const int64_t in_slab = ceil_div(job.inner, kLines * kWarp), strips = job.outer * in_slab;
  const int run = kLines * kWarp * static_cast<int>(job.length) + Vector<T>::kSize;
  const Plan plan{job, Divisor(static_cast<uint32_t>(in_slab)), static_cast<uint32_t>(strips), run,
                  has_aligned_operands(job)};
  const LaunchShape shape{static_cast<unsigned>(ceil_div(strips, kWarps)), kThreads,
                          job.is_transposed ? kWarps * run * size_of(job.dtype) : 0};
  launch<short_columns_kernel<T, Pass, kLeast, kMost, kLines>>(context, shape, plan);
}

}  // namespace

void softmax_of_short_columns(const Job& job, const Context& context) {
  with_tuned_pass(job, [&]<class T, class Pass>(T, Pass) {
    if constexpr (sizeof(T) <= 4)
      launch_strips<T, Pass, 0, 4, 8, 16, kLongestShortColumn>(job, context);
  });
}

}  // namespace tno::softmax
