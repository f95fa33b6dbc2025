// Bottleneck: memory, as long as the lines of so few values cost little to find. Here a thread
// holds a vector of neighbouring lines whole, and nothing passes between threads.
#include "core/divisor.h"
#include "ops/softmax/tuned/share.cuh"

namespace tno::softmax {
namespace {

constexpr int kThreads = 128;

struct Plan {
  Job job;
  Divisor by_vectors;  // Of a row.
  uint32_t vectors;    // Of one row of all slabs.
  bool is_aligned;
};

template <class T, class Pass, int kRows>
__global__ void __launch_bounds__(kThreads) few_rows_kernel(const __grid_constant__ Plan plan) {
  constexpr int kLanes = Vector<T>::kSize;
  const Job& job = plan.job;
  const uint32_t vector = block_number(!Pass::kHasPeak) * kThreads + threadIdx.x;
  uint32_t slab = vector;
  const uint32_t column = plan.by_vectors.split(slab) * kLanes;
  const auto share =
      global_share<T, Pass, kLanes>(job, slab * job.length * job.inner + column,
                                    static_cast<int>(job.inner), static_cast<int>(job.length));
  await_previous_kernel();
  release_next_kernel();
  if (vector >= plan.vectors) return;

  constexpr int kLeast = kRows / 2 + 1;
  Held<Pass, Compute<T>, kRows * kLanes> rows;
  if (plan.is_aligned) {
    share.template load<Load::kOnce, kLeast, kRows>(rows);
  } else {
    share.template load<Load::kMisaligned, kLeast, kRows>(rows);
  }
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    Held<Pass, Compute<T>, kRows> line;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      memcpy(line.values[row], rows.values[row * kLanes + lane], sizeof line.values[row]);
    }
    line.finish(1, false, [](const auto& own) { return own; });
#pragma unroll
    for (int row = 0; row < kRows; ++row) rows.values[row * kLanes + lane][0] = line.values[row][0];
  }
  share.template store<kLeast, kRows>(rows);
}

template <class T, class Pass, int kRows = 1>
void launch_rows(const Plan& plan, const Context& context) {
  if constexpr (kRows < kFewRows) {
    if (plan.job.length > kRows) return launch_rows<T, Pass, 2 * kRows>(plan, context);
  }
  launch<few_rows_kernel<T, Pass, kRows>>(context, {ceil_div(plan.vectors, kThreads), kThreads},
                                          plan);
}

}  // namespace

void softmax_of_few_rows(const Job& job, const Context& context) {
  const auto in_row = static_cast<uint32_t>(job.inner / lanes_of(job));
  const Plan plan{job, Divisor(in_row), static_cast<uint32_t>(job.outer * in_row),
                  has_aligned_operands(job)};
  with_tuned_pass(job, [&]<class T, class Pass>(T, Pass) { launch_rows<T, Pass>(plan, context); });
}

}  // namespace tno::softmax
