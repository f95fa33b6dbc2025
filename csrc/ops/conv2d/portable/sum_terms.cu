// Adds up the blocks' partial gradients in a fixed order.
//
// Bottleneck: latency, when few sums have many terms. Then several threads share each sum.
#include <algorithm>

#include "core/element.cuh"
#include "core/launch.cuh"
#include "ops/conv2d/portable/kernels.h"

namespace tno::conv2d::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kQuad = 4;
constexpr int kMostSharers = 64, kTermsInFlight = 8;

struct Job {
  Terms terms;
  Divisor quads_per_tap{1}, width{1}, height{1};
  uint32_t quads, blocks;
  int sharers;
};

struct Params {
  Job jobs[2];
  Ready ready;
};

__device__ __forceinline__ void add_to(float4& sum, const float4& term) {
  sum = make_float4(sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w);
}

__device__ __forceinline__ void store_quad(const Job& job, uint32_t quad, const float4& sum) {
  const View4& total = job.terms.total;
  const uint32_t c = job.quads_per_tap.split(quad) * kQuad;
  const uint32_t w = job.width.split(quad);
  const uint32_t h = job.height.split(quad);
  const float values[kQuad] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (c + i < total.size.c) store_any(total, total.offset(quad, c + i, h, w), values[i]);
  }
}

__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ Params p) {
  __shared__ float4 shares[kThreads];
  const bool first = blockIdx.x < p.jobs[0].blocks;
  const Job& job = p.jobs[first ? 0 : 1];
  const unsigned width = kThreads / job.sharers;
  const uint32_t quad = (blockIdx.x - (first ? 0 : p.jobs[0].blocks)) * width + threadIdx.x % width;
  await_data(p.ready);

  float4 sum{};
  const float4* const terms = reinterpret_cast<const float4*>(job.terms.data) + quad;
  const int count = quad < job.quads ? job.terms.count : 0;
  for (int term = static_cast<int>(threadIdx.x / width); term < count;) {
    float4 loaded[kTermsInFlight];
#pragma unroll
    for (float4& value : loaded) {
      value = term < count ? terms[int64_t{term} * job.quads] : float4{};
      term += job.sharers;
    }
#pragma unroll
    for (const float4& value : loaded) add_to(sum, value);
  }
  for (unsigned half = kThreads / 2; half >= width; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) shares[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) add_to(sum, shares[threadIdx.x + half]);
  }
  if (threadIdx.x < width && quad < job.quads) store_quad(job, quad, sum);
  // One block's wait keeps the stream's order; the others make room.
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
  release_next_kernel();
}

Job job_for(const Terms& terms) {
  if (!terms.total.present()) return {};
  int sharers = 1;
  while (sharers < kMostSharers && sharers * kTermsInFlight < terms.count) sharers *= 2;
  const auto quads = static_cast<uint32_t>(terms.size() / kQuad);
  return {terms,
          Divisor(terms.channels / kQuad),
          Divisor(terms.total.size.w),
          Divisor(terms.total.size.h),
          quads,
          ceil_div(quads, kThreads / sharers),
          sharers};
}

}  // namespace

Terms take_terms(const View4& total, int count, int channels, const Context& context) {
  if (!total.present()) return {};
  Terms terms{nullptr, count, channels, total};
  terms.data = static_cast<float*>(context.workspace->take(count * terms.size() * sizeof(float)));
  return terms;
}

void sum_terms(const Partials& partials, Ready ready, const Context& context) {
  const Params p{{job_for(partials.bias), job_for(partials.weight)}, ready};
  launch<sum_kernel>(context, {p.jobs[0].blocks + p.jobs[1].blocks, kThreads}, p);
}

}  // namespace tno::conv2d::portable
