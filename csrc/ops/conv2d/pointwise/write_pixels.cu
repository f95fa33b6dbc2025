// Up to four channels to any number, channels-last.
//
// Bottleneck: writing whole sectors, though a pixel may end anywhere. So the target is one flat run
// of quads. Every few pixels a quad starts on a pixel's first channel again; a thread keeps one
// quad of each such period, and therefore the same weights.
#include <algorithm>
#include <numeric>

#include "core/launch.cuh"
#include "core/pack.cuh"
#include "ops/conv2d/pointwise/parameters.cuh"
#include "ops/conv2d/portable/sweep.h"

namespace tno::conv2d::pointwise {
namespace {

constexpr int kInputs = kMaxThinChannels;
constexpr int kPixelsPerThread = 4;
constexpr int kMostPixels = kThreads * kPixelsPerThread;

// A block takes one span of a period's quads, for a run of pixels.
struct Params {
  Job job;
  portable::Raster pixels;
  Divisor outputs, spans, by_span_quads;
  int span_quads, period_pixels, periods_at_once, block_pixels;
};

struct Shared {
  float4 pixels[kMostPixels];
  float parameters[kInputs + 1][kThreads * kQuad];  // For each value of the span; the bias is last.
};

template <class T>
__device__ __forceinline__ void stage_parameters(const Params& p, uint32_t first_quad,
                                                 Shared& shared) {
#pragma unroll 1
  for (uint32_t at = threadIdx.x; static_cast<int>(at) < p.span_quads * kQuad; at += kThreads) {
    uint32_t value = first_quad * kQuad + at;
    const uint32_t channel = p.outputs.split(value);
    float weights[kInputs];
    const float bias = load_bias<T>(p.job, channel);
    load_weights<T>(weights, p.job, 0, channel, 0);
#pragma unroll
    for (int i = 0; i < kInputs; ++i) shared.parameters[i][at] = weights[i];
    shared.parameters[kInputs][at] = bias;
  }
}

template <class T>
__device__ __forceinline__ void stage(const Params& p, uint32_t first_quad, uint32_t first_pixel,
                                      uint32_t pixels, Shared& shared) {
  const View4& source = p.job.source;
  T values[kPixelsPerThread][kInputs] = {};
#pragma unroll
  for (int j = 0; j < kPixelsPerThread; ++j) {
    if (threadIdx.x + j * kThreads >= pixels) break;
    const T* from = p.pixels.pixel_in<T>(source, first_pixel + threadIdx.x + j * kThreads);
#pragma unroll
    for (int i = 0; i < kInputs; ++i, from += source.stride.c) {
      if (i < p.job.inputs()) values[j][i] = *from;
    }
  }
  stage_parameters<T>(p, first_quad, shared);
#pragma unroll
  for (int j = 0; j < kPixelsPerThread; ++j) {
    if (threadIdx.x + j * kThreads >= round_up(pixels, kQuad)) break;
    shared.pixels[threadIdx.x + j * kThreads] =
        make_float4(values[j][0], values[j][1], values[j][2], values[j][3]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) write_pixels_kernel(const __grid_constant__ Params p) {
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared_memory());
  uint32_t run = blockIdx.x, period = threadIdx.x;
  const uint32_t first_quad = p.spans.split(run) * p.span_quads;
  const uint32_t quad = p.by_span_quads.split(period), first_pixel = run * p.block_pixels;
  const uint32_t pixels = min(p.pixels.size - first_pixel, static_cast<uint32_t>(p.block_pixels));
  await_previous_kernel();
  release_next_kernel();
  stage<T>(p, first_quad, first_pixel, pixels, shared);
  __syncthreads();

  const int outputs = p.job.outputs(), period_values = p.period_pixels * outputs;
  const auto first = static_cast<int>((first_quad + quad) * kQuad);
  if (static_cast<int>(period) >= p.periods_at_once || first >= period_values) return;
  Pack<float, kQuad> parameters[kInputs + 1];
#pragma unroll
  for (int i = 0; i <= kInputs; ++i) parameters[i].load(shared.parameters[i] + quad * kQuad);
  uint32_t own_pixel = first;
  const auto channel = static_cast<int>(p.outputs.split(own_pixel));
  bool starts_pixel[kQuad];
#pragma unroll
  for (int j = 1; j < kQuad; ++j) {
    starts_pixel[j] = channel + j == outputs || channel + j == 2 * outputs || outputs == 1;
  }

  T* const target = static_cast<T*>(p.job.target.data) + int64_t{first_pixel} * outputs;
  const int end = static_cast<int>(pixels) * outputs;
  const float4* inputs = shared.pixels + period * p.period_pixels + own_pixel;
#pragma unroll 1
  for (int at = static_cast<int>(period) * period_values + first; at < end;
       at += p.periods_at_once * period_values, inputs += p.periods_at_once * p.period_pixels) {
    const float4* next = inputs;
    float4 pixel{};
    Pack<T, kQuad> results;
    results.fill([&](int j) {
      if (j == 0 || starts_pixel[j]) pixel = *next++;
      return parameters[kInputs][j] + parameters[0][j] * pixel.x + parameters[1][j] * pixel.y +
             parameters[2][j] * pixel.z + parameters[3][j] * pixel.w;
    });
    if (at + kQuad <= end) {
      results.store_global(target + at);
      continue;
    }
#pragma unroll
    for (int j = 0; j < kQuad - 1; ++j) {
      if (at + j < end) target[at + j] = results[j];
    }
  }
}

}  // namespace

void write_pixels(const Job& job, const Context& context) {
  constexpr int kMostTurns = 24, kBlocksPerMultiprocessor = 4;
  constexpr int kAlignedPixels = 16;  // So many end on a sector.
  const Dims4& size = job.target.size;
  const portable::Raster pixels(size.n, static_cast<int>(size.h), static_cast<int>(size.w));
  const int period_pixels = kQuad / std::gcd(job.outputs(), kQuad);
  const int quads = period_pixels * job.outputs() / kQuad;
  const int spans = ceil_div(quads, kThreads), span_quads = ceil_div(quads, spans);
  const int periods_at_once = kThreads / span_quads, turn_pixels = periods_at_once * period_pixels;
  const int64_t turns =
      ceil_div(int64_t{pixels.size} * spans,
               context.gpu.multiprocessors * kBlocksPerMultiprocessor * turn_pixels);
  const int block_pixels =
      std::min(round_up(turn_pixels * static_cast<int>(std::min<int64_t>(turns, kMostTurns)),
                        kAlignedPixels),
               kMostPixels);
  const Params p{
      job,        pixels,        Divisor(job.outputs()), Divisor(spans), Divisor(span_quads),
      span_quads, period_pixels, periods_at_once,        block_pixels};
  const unsigned blocks = ceil_div(pixels.size, block_pixels) * spans;
  with_element(job.target.dtype, [&]<class T>(T) {
    launch<write_pixels_kernel<T>>(context, {blocks, kThreads, sizeof(Shared)}, p);
  });
}

}  // namespace tno::conv2d::pointwise
