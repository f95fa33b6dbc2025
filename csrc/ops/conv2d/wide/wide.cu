// The order of the wide kernels, chosen so that the small ones hide behind the large ones.
#include "ops/conv2d/wide/wide.h"

#include <algorithm>

#include "ops/conv2d/portable/kernels.h"
#include "ops/conv2d/recount.cuh"
#include "ops/conv2d/stager.h"
#include "ops/conv2d/wide/kernels.h"

namespace tno::conv2d {
namespace {

using wide::Direction;

// The copy engine is several times slower on rows that end in the middle of a sector.
bool needs_packing(const Problem& problem, const View4& weight) {
  const int row_multiple = weight.size.h * weight.size.w == 1 ? kVectorBytes : kSectorBytes;
  return problem.fusion.upsample || problem.strict || !is_dense(weight, problem.dtype) ||
         weight.size.c * size_of(weight.dtype) % row_multiple != 0 ||
         weight.size.n / problem.groups % wide::TapMatrices::kRowMultiple != 0;
}

wide::TapMatrices matrices_of(const View4& weight) {
  return {weight.data, weight.size.c, weight.stride.n, weight.size.c};
}

// Whether the kernel should store to `output` itself, rather than to scratch that is then copied.
bool writes_in_place(const Problem& problem, const wide::Convolution& job, const View4& output) {
  if (output.dtype != problem.dtype) return false;
  if (job.pool) return is_dense(output, problem.dtype);
  if (has_channel_pairs(output)) return true;
  const wide::Filter& filter = job.filter;
  const bool forward = job.direction == Direction::kForward;
  const bool skips_columns =
      filter.x.dilation > 1 || (forward ? filter.folded : filter.x.stride > 1);
  const bool pairs = has_pixel_pairs(output) && !skips_columns;
  if (!pairs && job.activation.kind != ActivationKind::kIdentity) return false;
  if (output.stride.c == 1) return true;

  // In NCHW a strip mostly fills only part of a sector. L2 takes such writes slowly, so they need
  // long sums to hide behind, or an output too small to repay a copy.
  constexpr int64_t kMegabyte = 1 << 20, kTermsForPairs = 1024, kTermsForSingles = 2304;
  const int64_t bytes = output.numel() * size_of(output.dtype);
  if (skips_columns) return bytes <= kMegabyte;
  const int64_t run = output.size.w * (filter.taps() == 1 ? output.size.h : 1);
  const bool fills_sectors =
      pairs && output.dtype == DType::kFloat32 && run % wide::kStripWidth == 0;
  const int64_t terms = job.input.size.c / filter.groups * filter.taps() * filter.planes();
  return fills_sectors || bytes <= 4 * kMegabyte ||
         terms >= (pairs ? kTermsForPairs : kTermsForSingles);
}

// Sets the job's output: `output` if it may and should write there, or else scratch.
View4 direct_output(const Problem& problem, wide::Convolution& job, const View4& output,
                    bool may_write_there, const Context& context) {
  job.pads_channels = !may_write_there || !writes_in_place(problem, job, output);
  if (!job.pads_channels) return job.output = output;
  Dims4 padded = output.size;
  padded.c = round_up(padded.c, kWideMultiple);
  job.output = Stager(problem.dtype, context).scratch(padded);
  job.output.size = output.size;
  return job.output;
}

// The result may have more channels, which are zero.
View4 loadable(const Problem& problem, const View4& image, const Context& context) {
  const DType dtype = problem.dtype;
  if (!problem.strict && image.dtype == dtype && has_aligned_pixels(image)) return image;
  if (image.size.c * size_of(dtype) % kVectorBytes == 0) return Stager(dtype, context).dense(image);
  const int64_t channels = round_up(image.size.c, kSectorBytes / size_of(dtype));
  return portable::with_channels_filled(image, channels, dtype, context);
}

View4 operand(const Problem& problem, const View4& values, Direction direction,
              const Context& context) {
  return problem.strict ? split_values(values, direction, context) : values;
}

// A 1x1 kernel has no neighbours to keep together. So where the layouts allow, the pixels of an
// image, or of the whole batch, are cut into full rows of a single strip, and fill every tile.
void straighten(const Problem& problem, View4& first, View4& second) {
  const Dims4 size = first.size;
  const auto has_even_rows = [&](const View4& v) { return v.stride.h == size.w * v.stride.w; };
  const auto has_even_images = [&](const View4& v) { return v.stride.n == size.h * v.stride.h; };
  if (std::max({problem.kernel, problem.kernel_width, problem.stride.y, problem.stride.x}) > 1 ||
      problem.conv_height != problem.input.h || problem.conv_width != problem.input.w ||
      problem.fusion.pool || !has_even_rows(first) || !has_even_rows(second)) {
    return;
  }
  const int64_t images = has_even_images(first) && has_even_images(second) ? 1 : size.n;
  const int64_t pixels = size.n / images * size.h * size.w;
  if (pixels % wide::kStripWidth != 0) return;
  for (View4* image : {&first, &second}) {
    image->size = {images, image->size.c, pixels / wide::kStripWidth, wide::kStripWidth};
    image->stride.h = wide::kStripWidth * image->stride.w;
    if (images == 1) image->stride.n = pixels * image->stride.w;  // Where a split plane ends.
  }
}

Ready ready_if(bool condition) { return condition ? Ready::kAlready : Ready::kAfterPrevious; }

}  // namespace

void wide_forward(const Problem& problem, const Forward& tensors, const Context& context) {
  const Stager stager(problem.dtype, context);
  const View4& weight = tensors.weight;
  const bool pack = needs_packing(problem, weight);
  const View4 input = loadable(problem, tensors.input, context);
  wide::Convolution job{.input = operand(problem, input, Direction::kForward, context),
                        .filter = wide::filter_of(problem),
                        .direction = Direction::kForward,
                        .weights = matrices_of(weight),
                        .bias = tensors.bias,
                        .activation = problem.fusion.activation,
                        .pool = problem.fusion.pool,
                        .positions = tensors.positions,
                        .input_ready = ready_if(pack),
                        .weights_ready = Ready::kAfterPrevious};
  if (pack)
    job.weights = pack_weights(weight, problem.dtype, job.filter, job.direction,
                               Ready::kAfterPrevious, context);
  const View4 output = direct_output(problem, job, tensors.output, true, context);
  straighten(problem, job.input, job.output);
  wide::convolve(job, tile_convolution(shape_of(job), context.gpu), context);
  stager.deliver(output, tensors.output);
}

// Pack (where needed), correlate, convolve, sum: none of them needs the one just before it, so the
// two large ones can share the GPU.
void wide_backward(const Problem& problem, const Backward& tensors, Ready weights,
                   const Context& context) {
  const Stager stager(problem.dtype, context);
  const wide::Filter filter = wide::filter_of(problem);
  const bool for_input = tensors.grad_input.present();
  const bool for_parameters = tensors.grad_weight.present() || tensors.grad_bias.present();
  const View4 arriving = loadable(problem, tensors.grad_output, context);
  const View4 input = for_parameters ? loadable(problem, tensors.input, context) : View4{};
  const View4 gradient = operand(problem, arriving, Direction::kBackward, context);

  wide::Correlation to_parameters{.gradient = gradient,
                                  .filter = filter,
                                  .for_weight = tensors.grad_weight.present(),
                                  .for_bias = tensors.grad_bias.present()};
  if (for_parameters) {
    to_parameters.input = operand(problem, input, Direction::kForward, context);
    straighten(problem, to_parameters.input, to_parameters.gradient);
  }

  View4 grad_input = tensors.grad_input;
  wide::Convolution to_input{.input = gradient,
                             .filter = filter,
                             .direction = Direction::kBackward,
                             .weights = matrices_of(tensors.weight),
                             .weights_ready = ready_if(for_parameters)};
  if (for_input) {
    const bool can_clear =
        is_dense(grad_input, problem.dtype) && grad_input.size.c % kWideMultiple == 0;
    grad_input =
        direct_output(problem, to_input, grad_input, can_clear || !filter.leaves_gaps(), context);
    if (filter.leaves_gaps()) clear_gaps(grad_input, filter, context);
    straighten(problem, to_input.input, to_input.output);
  }

  Context weight_context = context;
  Context input_context = context;
  if (for_input && for_parameters) {
    const wide::Shares shares = share_gpu(shape_of(to_parameters), shape_of(to_input), context.gpu);
    weight_context.gpu.multiprocessors = shares.weight_gradient;
    input_context.gpu.multiprocessors = shares.input_gradient;
  }
  wide::ConvolveTiling tiling{};
  if (for_input) tiling = tile_convolution(shape_of(to_input), input_context.gpu);
  const bool pack = for_input && (!tiling.stores_boxes || needs_packing(problem, tensors.weight));
  to_input.weights.transposed = true;
  if (pack) {
    to_input.weights =
        pack_weights(tensors.weight, problem.dtype, filter, Direction::kBackward, weights, context);
  }
  const bool has_awaited = pack && weights == Ready::kAfterPrevious;
  to_parameters.ready = ready_if(has_awaited);
  to_input.input_ready = ready_if(has_awaited || for_parameters);
  wide::Partials partials{};
  if (for_parameters) partials = correlate(to_parameters, weight_context);
  if (for_input) wide::convolve(to_input, tiling, input_context);
  if (for_parameters) {
    sum_partials(partials, tensors.grad_weight, tensors.grad_bias,
                 Recount(problem, input, arriving), ready_if(for_input), context);
  }
  stager.deliver(grad_input, tensors.grad_input);
}

}  // namespace tno::conv2d
