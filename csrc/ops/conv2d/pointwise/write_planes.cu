// Few channels to many, or many to few, plane by plane.
//
// Bottleneck: memory. A thread takes four pixels, and makes their outputs four at a time. Few
// inputs stay in its registers meanwhile; with more, a block makes only four outputs.
#include <algorithm>

#include "core/launch.cuh"
#include "core/pack.cuh"
#include "ops/conv2d/pointwise/parameters.cuh"
#include "ops/conv2d/portable/kernels.h"

namespace tno::conv2d::pointwise {
namespace {

constexpr int kBlockPixels = kThreads * kQuad;
constexpr int kMostSlab = 32;  // Outputs of one block.

struct Params {
  Job job;
  portable::Raster pixels;
  Divisor slabs, groups, by_slab;
  int slab;
};

// The bias comes last.
using Parameters = float[kMostInputs + 1][kMostSlab];

// A thread's four pixels as neighbours, which move in one access.
// Every load or store moves on to the next plane.
template <class T>
class Neighbours {
 public:
  using Element = T;
  using Values = Pack<T, kQuad>;
  static constexpr int kInFlight = 8;

  __device__ __forceinline__ Neighbours(const Params& p, const View4& image, uint32_t run,
                                        uint32_t channel)
      : step_(image.stride.c) {
    const uint32_t pixel = run * kBlockPixels + threadIdx.x * kQuad;
    first_ = p.pixels.pixel_in<T>(image, pixel) + channel * step_;
    exists_ = pixel < p.pixels.size;
  }

  __device__ __forceinline__ void load(Values& values, bool wanted) {
    if (wanted && exists_) values.load(first_);
    first_ += step_;
  }

  __device__ __forceinline__ void store(const float (&sums)[kQuad], bool wanted) {
    Values values;
    values.fill([&](int j) { return sums[j]; });
    if (wanted && exists_) values.store_global(first_);
    first_ += step_;
  }

 private:
  T* first_;
  int64_t step_;
  bool exists_;
};

// Or else a block's width apart, so that a warp's single accesses are neighbours.
template <class T>
class Singles {
 public:
  using Element = T;
  using Values = T[kQuad];
  static constexpr int kInFlight = 4;

  __device__ __forceinline__ Singles(const Params& p, const View4& image, uint32_t run,
                                     uint32_t channel)
      : step_(image.stride.c) {
    const uint32_t pixel = run * kBlockPixels + threadIdx.x;
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      each_[j] = p.pixels.pixel_in<T>(image, pixel + j * kThreads) + channel * step_;
    }
    left_ = static_cast<int>(p.pixels.size - pixel);
  }

  __device__ __forceinline__ void load(Values& values, bool wanted) {
#pragma unroll
    for (int j = 0; j < kQuad; each_[j++] += step_) {
      if (wanted & (j * kThreads < left_)) values[j] = *each_[j];
    }
  }

  __device__ __forceinline__ void store(const float (&sums)[kQuad], bool wanted) {
#pragma unroll
    for (int j = 0; j < kQuad; each_[j++] += step_) {
      if (wanted & (j * kThreads < left_)) *each_[j] = static_cast<T>(sums[j]);
    }
  }

 private:
  T* each_[kQuad];
  int64_t step_;
  int left_;
};

template <class T>
__device__ __forceinline__ void stage_parameters(const Params& p, uint32_t group, int first_output,
                                                 Parameters& parameters) {
  uint32_t input = threadIdx.x;
  const uint32_t own = p.by_slab.split(input);
  const uint32_t output = min(first_output + static_cast<int>(own), p.job.outputs() - 1);
  constexpr int kInputsEach = kMostInputs * kMostSlab / kThreads;
  input *= kInputsEach;
  if (static_cast<int>(input) >= p.job.inputs()) return;
  float weights[kInputsEach];
  const float bias = load_bias<T>(p.job, group * p.job.outputs() + output);
  load_weights<T>(weights, p.job, group, output, input);
#pragma unroll
  for (int i = 0; i < kInputsEach; ++i) parameters[input + i][own] = weights[i];
  if (input == 0) parameters[kMostInputs][own] = bias;
}

template <class Pixels>
__global__ void __launch_bounds__(kThreads, 3)
    write_planes_kernel(const __grid_constant__ Params p) {
  constexpr int kInFlight = Pixels::kInFlight;
  const Job& job = p.job;
  auto& parameters = *reinterpret_cast<Parameters*>(dynamic_shared_memory());
  uint32_t run = blockIdx.x;
  const auto first_output = static_cast<int>(p.slabs.split(run) * p.slab);
  const uint32_t group = p.groups.split(run);
  const int inputs = job.inputs();
  const int outputs = min(job.outputs() - first_output, p.slab);
  Pixels source(p, job.source, run, group * inputs);
  Pixels target(p, job.target, run, group * job.outputs() + first_output);
  typename Pixels::Values values[kInFlight] = {};
  const auto load = [&](int first) {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) source.load(values[i], first + i < inputs);
  };
  await_previous_kernel();
  release_next_kernel();
  load(0);
  stage_parameters<typename Pixels::Element>(p, group, first_output, parameters);
  __syncthreads();

#pragma unroll 1
  for (int output = 0; output < outputs; output += kQuad) {
    Pack<float, kQuad> quad;
    quad.load(parameters[kMostInputs] + output);
    float sums[kQuad][kQuad];
#pragma unroll
    for (int i = 0; i < kQuad * kQuad; ++i) sums[i / kQuad][i % kQuad] = quad[i / kQuad];
#pragma unroll 1
    for (int first = 0; first < inputs; first += kInFlight) {
      if (first > 0) load(first);
#pragma unroll
      for (int input = 0; input < kInFlight; ++input) {
        if (first + input >= inputs) break;
        quad.load(parameters[first + input] + output);
#pragma unroll
        for (int i = 0; i < kQuad * kQuad; ++i) {
          sums[i / kQuad][i % kQuad] +=
              quad[i / kQuad] * static_cast<float>(values[input][i % kQuad]);
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kQuad; ++i) target.store(sums[i], output + i < outputs);
  }
}

template <class Pixels>
void launch_for(const Job& job, const Context& context) {
  constexpr int kBlocksPerMultiprocessor = 4;
  const Dims4& size = job.target.size;
  const portable::Raster pixels(size.n, static_cast<int>(size.h), static_cast<int>(size.w));
  const auto groups = static_cast<int>(job.weight.size.n);
  const int64_t runs = ceil_div(pixels.size, kBlockPixels) * int64_t{groups};
  const int64_t wanted = ceil_div(context.gpu.multiprocessors * kBlocksPerMultiprocessor, runs);
  const int most = job.inputs() <= Pixels::kInFlight ? kMostSlab : kQuad;
  const int cuts = std::max(static_cast<int>(wanted), ceil_div(job.outputs(), most));
  const int slab = round_up(ceil_div(job.outputs(), cuts), kQuad);
  const int slabs = ceil_div(job.outputs(), slab);
  const Params p{job, pixels, Divisor(slabs), Divisor(groups), Divisor(slab), slab};
  const auto blocks = static_cast<unsigned>(runs * slabs);
  launch<write_planes_kernel<Pixels>>(context, {blocks, kThreads, sizeof(Parameters)}, p);
}

}  // namespace

void write_planes(const Job& job, const Context& context) {
  const bool in_quads =
      std::min(portable::pixels_at_once(job.source), portable::pixels_at_once(job.target)) >= kQuad;
  with_element(job.target.dtype, [&]<class T>(T) {
    (in_quads ? launch_for<Neighbours<T>> : launch_for<Singles<T>>)(job, context);
  });
}

}  // namespace tno::conv2d::pointwise
