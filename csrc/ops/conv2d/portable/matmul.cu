// On Hopper, hands a 1x1 kernel on NCHW to matmul, whose wgmma kernels take planes as they lie.
#include "core/for_each.cuh"
#include "core/pack.cuh"
#include "ops/conv2d/portable/kernels.h"
#include "ops/matmul/tuned.h"

namespace tno::conv2d::portable {
namespace {

constexpr int kFloats = Vector<float>::kSize;

// A thread takes one vector of a dense NCHW batch.
struct AddBias {
  float* data;
  View4 bias;
  Divisor plane_vectors, channels;

  __device__ void operator()(int64_t thread) const {
    auto index = static_cast<uint32_t>(thread);
    plane_vectors.split(index);
    Pack<float, kFloats> before, after;
    before.load(data + thread * kFloats);
    const float own = load_any(bias, channels.split(index) * bias.stride.c);
    after.fill([&](int i) { return before[i] + own; });
    after.store(data + thread * kFloats);
  }
};

void add_bias(const View4& target, const View4& bias, const Context& context) {
  const Divisor plane_vectors(target.size.h * target.size.w / kFloats), channels(target.size.c);
  cuda_for_each(context, target.numel() / kFloats,
                AddBias{static_cast<float*>(target.data), bias, plane_vectors, channels});
}

// A matrix of channels by pixels for each image and group.
View4 as_matrices(const View4& image, int groups) {
  const int64_t channels = image.size.c / groups;
  return {image.data,
          image.dtype,
          {image.size.n, groups, channels, image.size.h * image.size.w},
          {image.stride.n, channels * image.stride.c, image.stride.c, 1}};
}

bool suits_matmul(const Convolution& job, const GpuInfo& gpu) {
  const View4& target = job.target;
  const int64_t pixels = target.size.h * target.size.w;
  const int whole = kVectorBytes / size_of(target.dtype);
  if (gpu.capability != kHopper || job.planes.piece != whole || pixels_at_once(target) != whole ||
      target.stride.c != pixels || target.stride.n != target.size.c * pixels ||
      job.activation.kind != ActivationKind::kIdentity) {
    return false;
  }
  // Adding a bias afterwards would round a 16-bit result twice.
  if (job.bias.present() && target.dtype != DType::kFloat32) return false;
  // Measured on an H100. A bias takes a pass of its own, which only long products repay.
  constexpr int64_t kFewestInputs = 16, kFewestOutputs = 48, kFewestWithBias = 256;
  const int64_t inputs = job.planes.channels, outputs = target.size.c / job.groups;
  if (job.bias.present()) return 2 * inputs * outputs >= kFewestWithBias * (inputs + outputs);
  return inputs >= kFewestInputs && outputs >= kFewestOutputs;
}

}  // namespace

bool try_matmul(const Convolution& job, const Context& context) {
  if (!suits_matmul(job, context.gpu)) return false;
  const View4 source = as_matrices(job.planes.image, job.groups);
  const View4 target = as_matrices(job.target, job.groups);
  const int64_t pitch = job.weights.per_group * kVectorBytes / size_of(target.dtype);
  const View4 weights{const_cast<void*>(job.weights.data),
                      target.dtype,
                      {target.size.n, job.groups, target.size.h, source.size.h},
                      {0, target.size.h * pitch, pitch, 1}};
  const matmul::Product product{weights, source, target};
  const matmul::Choice choice = matmul::choose(product, !job.strict, context.gpu);
  if (choice.family == matmul::Family::kNone) return false;
  matmul::tuned(product, choice, !job.strict, context);
  if (job.bias.present()) add_bias(job.target, job.bias, context);
  return true;
}

}  // namespace tno::conv2d::portable
