// Adds up the blocks' partial gradients in a fixed order.
//
// Bottleneck: latency, when few sums have many terms. Then several threads share each sum.
#include <algorithm>
#include <numeric>

#include "core/element.cuh"
#include "core/launch.cuh"
#include "ops/conv2d/portable/kernels.h"

namespace tno::conv2d::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kQuad = 4, kSectorQuads = 2;
constexpr int kMostSharers = 64, kTermsInFlight = 8;

struct Job {
  Terms terms;
  // The digits of a thread's position: a run of quads, the tap, and the tap's runs.
  Divisor run{1}, width{1}, height{1}, runs{1};
  int run_quads;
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

struct Quad {
  uint32_t n, c, h, w;
};

__device__ __forceinline__ Quad quad_at(const Job& job, uint32_t position) {
  const uint32_t own = job.run.split(position);
  const uint32_t w = job.width.split(position), h = job.height.split(position);
  const uint32_t c = (job.runs.split(position) * job.run_quads + own) * kQuad;
  return {position, c, h, w};
}

__device__ __forceinline__ void store_quad(const View4& total, const Quad& quad,
                                           const float4& sum) {
  const auto [n, c, h, w] = quad;
  const float values[kQuad] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (c + i < total.size.c) store_any(total, total.offset(n, c + i, h, w), values[i]);
  }
}

__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ Params p) {
  __shared__ float4 shares[kThreads];
  const bool first = blockIdx.x < p.jobs[0].blocks;
  const Job& job = p.jobs[first ? 0 : 1];
  const unsigned width = kThreads / job.sharers;
  const uint32_t position =
      (blockIdx.x - (first ? 0 : p.jobs[0].blocks)) * width + threadIdx.x % width;
  const Quad quad = quad_at(job, position);
  const View4& total = job.terms.total;
  const int64_t tap = (quad.n * total.size.h + quad.h) * total.size.w + quad.w;
  await_data(p.ready);

  float4 sum{};
  const float4* const terms =
      reinterpret_cast<const float4*>(job.terms.data + tap * job.terms.channels + quad.c);
  const int count = position < job.quads ? job.terms.count : 0;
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
  if (threadIdx.x < width && position < job.quads) store_quad(total, quad, sum);
  // One block's wait keeps the stream's order; the others make room.
  if (blockIdx.x == gridDim.x - 1) await_previous_kernel();
  release_next_kernel();
}

Job job_for(const Terms& terms) {
  if (!terms.total.present()) return {};
  int sharers = 1;
  while (sharers < kMostSharers && sharers * kTermsInFlight < terms.count) sharers *= 2;
  const auto quads = static_cast<uint32_t>(terms.size() / kQuad);
  // With few terms the stores matter most, and in NCHW they run along the taps.
  const int per_tap = terms.channels / kQuad;
  const bool by_taps = sharers == 1 && is_planar(terms.total);
  const int run = by_taps ? std::gcd(per_tap, kSectorQuads) : per_tap;
  return {terms,
          Divisor(run),
          Divisor(terms.total.size.w),
          Divisor(terms.total.size.h),
          Divisor(per_tap / run),
          run,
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
