// Launches the wide weight and bias gradients. correlator.cuh is the kernel.
#include <algorithm>

#include "core/tensor_map.h"
#include "ops/conv2d/wide/correlator.cuh"

namespace tno::conv2d::wide {
namespace {

template <class T, int Window, int Width, bool Split>
__global__ void __launch_bounds__(Correlator<T, Window, Width, Split>::kThreads, 1)
    correlate_patches(const __grid_constant__ CorrelatorParams p) {
#if TNO_HOPPER_PASS
  Correlator<T, Window, Width, Split>(p).run();
#endif
}

// The box is [row][image][column][channel].
CUtensorMap map_patches(const View4& image, int groups, const Dims4& box, const Steps& step,
                        const BoxFormat& format) {
  const int64_t channels = image.size.c / groups;
  return make_tensor_map(image.data, image.dtype,
                         {{channels, 1, static_cast<int>(box.c)},
                          {image.size.w, image.stride.w, static_cast<int>(box.w), step.x},
                          {image.size.n, image.stride.n, static_cast<int>(box.n)},
                          {image.size.h, image.stride.h, static_cast<int>(box.h), step.y},
                          {groups, channels, 1}},
                         format);
}

template <class T, int Window, int Width, bool Split = false>
void launch_correlator(CorrelatorParams& p, const Correlation& job, const Context& context) {
  using Patch = GradientPatch<T, Width>;
  const GradientTiling& tiling = p.tiling;
  const int groups = job.filter.groups;
  for (int plane = 0; plane < job.filter.planes(); ++plane) {
    p.input[plane] = map_patches(
        plane_of(job.input, plane), groups,
        {tiling.images, kSliceBytes / sizeof(T), tiling.rows, tiling.columns + Window - 1},
        {tiling.y.input_step, tiling.x.input_step}, {kSliceBytes, !Split});
    // Not rounded on the way in: the bias gradient sums the exact values.
    p.gradient[plane] =
        map_patches(plane_of(job.gradient, plane), groups,
                    {tiling.images, Patch::kBoxWidth, tiling.rows + Window - 1, tiling.columns},
                    {tiling.y.gradient_step, tiling.x.gradient_step},
                    {.swizzle_bytes = Patch::kSwizzleBytes, .round_to_tf32 = false});
  }
  launch<correlate_patches<T, Window, Width, Split>>(
      context,
      {static_cast<unsigned>(tiling.tiles * tiling.splits),
       Correlator<T, Window, Width, Split>::kThreads, tiling.shared_bytes},
      p);
}

Partials take_partials(const GradientShape& shape, const GradientTiling& tiling, bool with_bias,
                       const Context& context) {
  Partials partials{.filter = shape.filter, .tf32 = shape.dtype == DType::kFloat32};
  partials.width = std::min(tiling.width, kTileChannels);
  partials.in_blocks = static_cast<int>(ceil_div(shape.input.c, kTileChannels));
  partials.out_blocks = static_cast<int>(ceil_div(shape.gradient.c, partials.width));
  partials.terms = tiling.splits * shape.filter.planes();
  partials.bias_terms = partials.terms * shape.filter.parities() * Partials::kBiasWarps;
  const int64_t weights = partials.offset_of(partials.terms, 0, 0, 0);
  const int64_t bias = int64_t{partials.bias_terms} * partials.all_out_blocks() * partials.width;
  partials.weights = static_cast<float*>(context.workspace->take((weights + bias) * sizeof(float)));
  partials.bias = with_bias ? partials.weights + weights : nullptr;
  return partials;
}

}  // namespace

GradientShape shape_of(const Correlation& job) {
  GradientShape shape{job.input.dtype, job.input.size, job.gradient.size, job.filter};
  // The bias gradient rides along with the first block of input channels, and needs no other.
  shape.input.c = job.for_weight ? shape.input.c / job.filter.groups : 1;
  shape.gradient.c /= job.filter.groups;
  return shape;
}

Partials correlate(const Correlation& job, const Context& context) {
  const GradientShape shape = shape_of(job);
  const GradientTiling tiling = tile_weight_gradient(shape, context.gpu);
  CorrelatorParams p{.tiling = tiling,
                     .digits = digits_of(tiling, job.filter),
                     .partials = take_partials(shape, tiling, job.for_bias, context),
                     .in_channels = static_cast<int>(shape.input.c),
                     .least_patches = tiling.patches / tiling.splits,
                     .longer_splits = tiling.patches % tiling.splits,
                     .ready = job.ready};
  const int window = p.tiling.window, width = p.tiling.width;
  with_element(shape.dtype, [&]<class T>(T) {
    if (job.filter.split) return launch_correlator<float, 3, 32, true>(p, job, context);
    if (window == 3 && width == 32) return launch_correlator<T, 3, 32>(p, job, context);
    if (window == 3) return launch_correlator<T, 3, 64>(p, job, context);
    if (window == 2) return launch_correlator<T, 2, 64>(p, job, context);
    if (width == 64) return launch_correlator<T, 1, 64>(p, job, context);
    return launch_correlator<T, 1, 128>(p, job, context);
  });
  return p.partials;
}

}  // namespace tno::conv2d::wide
