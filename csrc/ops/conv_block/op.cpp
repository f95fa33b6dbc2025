// conv_block: upsample, convolution, activation and pool as one op, which keeps only its input, its
// output and the pool's winners for the backward pass. Where a tuned kernel fuses the block, each
// direction is one call to it. Elsewhere, and for second derivatives, our other ops are composed.
#include "ops/activation/op.h"
#include "ops/conv2d/op.h"
#include "ops/max_pool2d/op.h"
#include "ops/upsample_nearest2d/op.h"

namespace tno::conv2d {
namespace {

using at::MemoryFormat;
using at::ScalarType;
using std::optional;
using std::string_view;
using Pair = std::tuple<Tensor, Tensor>;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

constexpr const char* kOp = "conv_block";
constexpr int64_t kTwoByTwo[] = {2, 2};

struct Block {
  Fusion fusion;
  Options options;

  bool is_activated() const { return fusion.activation.kind != ActivationKind::kIdentity; }
};

Block make_block(const Tensor& weight, bool upsample, string_view activation, double slope,
                 bool pool, const Precision& precision, string_view backend) {
  TNO_EXPECT(weight.dim() == 4, kOp, "weight to have 4 dimensions, got ", weight.sym_sizes());
  return {{upsample, {activation::kind_named(kOp, activation), slope}, pool},
          {with_named_padding(kOp, {}, "same", weight.sym_sizes()), precision, backend}};
}

// Composed from differentiable ops

Tensor enlarged(const Block& block, const Tensor& input) {
  return block.fusion.upsample ? upsample::apply(input, kTwoByTwo, block.options.backend) : input;
}

Pair composed_forward(const Block& block, const Tensor& input, const Tensor& weight,
                      const optional<Tensor>& bias, MemoryFormat format, bool keep_positions) {
  const string_view backend = block.options.backend;
  Tensor image = convolve(enlarged(block, input), weight, bias, block.options, format);
  if (block.is_activated()) image = activation::apply(image, block.fusion.activation, backend);
  if (!block.fusion.pool) return {image, {}};
  if (!keep_positions) return {pool::apply(image, kTwoByTwo, backend), {}};
  return pool::with_positions(image, kTwoByTwo, backend);
}

// The activation's derivative matters only at the pool's winners, so it is taken on the small
// image.
Gradients composed_backward(const Block& block, Tensor grad, const Tensor& input,
                            const Tensor& weight, const Tensor& output, const Tensor& positions,
                            bool for_input, bool for_weight, optional<ScalarType> bias_dtype) {
  const string_view backend = block.options.backend;
  const Tensor image = enlarged(block, input);
  if (block.is_activated()) {
    grad = activation::apply_backward(grad, output, block.fusion.activation, backend);
  }
  if (block.fusion.pool) {
    grad = pool::route(grad, positions, kTwoByTwo, image.sym_size(2), image.sym_size(3),
                       /*channels_last=*/true, backend);
  }
  Gradients grads =
      convolve_backward(grad, image, weight, block.options, for_input, for_weight, bias_dtype);
  if (block.fusion.upsample && for_input) {
    const bool channels_last = input.suggest_memory_format() == MemoryFormat::ChannelsLast;
    grads.input = upsample::apply_backward(grads.input, kTwoByTwo, channels_last, backend);
  }
  return grads;
}

// Kernels

// Results must have the strides that the meta kernel promised. They usually do already.
void adopt(Tensor& result, const Tensor& computed) {
  if (!result.defined()) return;
  result = computed.strides() == result.strides() ? computed : result.copy_(computed);
}

// Runs `fused` if a tuned kernel takes the whole block, and otherwise `composed`.
template <class Fused, class Composed>
void run(const Call& call, const Block& block, const Tensor& input, const Tensor& weight,
         bool is_backward, const Fused& fused, const Composed& composed) {
  if (input.is_meta()) return;
  const auto& [geometry, precision, backend] = block.options;
  const Plan plan = plan_for(call, input.sizes(), weight.sizes(), geometry, block.fusion, precision,
                             input.is_contiguous());
  if (plan.fits() && input.size(0) > 0) {
    call.run([] {}, [](const Context&) {},
             [&](const Context& context) { fused(plan.problem, context); }, nullptr,
             is_backward ? plan.choice.backward_text : plan.choice.text);
    return;
  }
  // If backend='tuned' must fail, it fails here, in this op's name and before any work.
  call.takes_tuned(plan_for(call, convolved_size(input.sizes(), block.fusion), weight.sizes(),
                            geometry, {}, precision)
                       .why_not());
  composed();
}

Pair forward_kernel(const Tensor& input, const Tensor& weight, const optional<Tensor>& maybe_bias,
                    bool upsample, string_view activation, double slope, bool pool,
                    ScalarType dtype, optional<bool> allow_tf32, string_view backend,
                    MemoryFormat format, bool keep_positions) {
  const Call call(kOp, backend, input);
  const Block block =
      make_block(weight, upsample, activation, slope, pool, {dtype, allow_tf32}, backend);
  const Tensor bias = maybe_bias.value_or(Tensor());
  const auto size =
      checked_output_size(call, input, weight, bias, block.options.geometry, block.fusion);
  Tensor output = allocate(input, size, format, dtype), positions;
  if (pool && keep_positions) {
    positions = allocate(input, size, MemoryFormat::ChannelsLast, at::kByte);
  }
  run(
      call, block, input, weight, /*is_backward=*/false,
      [&](const Problem& problem, const Context& context) {
        auto* winners = positions.defined() ? positions.mutable_data_ptr<uint8_t>() : nullptr;
        tuned_forward(problem,
                      {view_of(input), view_of(weight), view_of(bias), view_of(output), winners},
                      context);
      },
      [&] {
        const auto [values, winners] =
            composed_forward(block, input, weight, maybe_bias, format, keep_positions);
        adopt(output, values);
        adopt(positions, winners);
      });
  return {std::move(output), std::move(positions)};
}

Triple backward_kernel(const Tensor& grad_output, const Tensor& input, const Tensor& weight,
                       const optional<Tensor>& maybe_output,
                       const optional<Tensor>& maybe_positions, bool upsample,
                       string_view activation, double slope, optional<bool> allow_tf32,
                       string_view backend, bool for_input, bool for_weight,
                       optional<ScalarType> bias_dtype) {
  const Call call(kOp, backend, grad_output, "grad_output");
  const ScalarType dtype = grad_output.scalar_type();
  const Tensor output = maybe_output.value_or(Tensor());
  const Tensor positions = maybe_positions.value_or(Tensor());
  const Block block = make_block(weight, upsample, activation, slope, positions.defined(),
                                 {dtype, allow_tf32}, backend);
  call.check_device("input", input);
  const auto size =
      checked_output_size(call, input, weight, {}, block.options.geometry, block.fusion);
  check_like_output(call, "grad_output", grad_output, size, dtype);
  if (block.is_activated()) check_like_output(call, "output", output, size, dtype);
  if (block.fusion.pool) check_like_output(call, "positions", positions, size, at::kByte);

  Gradients grads = allocate_gradients(input, weight, for_input, for_weight, bias_dtype);
  run(
      call, block, input, weight, /*is_backward=*/true,
      [&](const Problem& problem, const Context& context) {
        const Tensor dense =
            block.fusion.pool ? positions.contiguous(MemoryFormat::ChannelsLast) : positions;
        tuned_backward(problem,
                       {view_of(grad_output), view_of(input), view_of(weight), view_of(output),
                        dense.defined() ? dense.const_data_ptr<uint8_t>() : nullptr,
                        view_of(grads.input), view_of(grads.weight), view_of(grads.bias)},
                       context);
      },
      [&] {
        const Gradients computed = composed_backward(block, grad_output, input, weight, output,
                                                     positions, for_input, for_weight, bias_dtype);
        adopt(grads.input, computed.input);
        adopt(grads.weight, computed.weight);
        adopt(grads.bias, computed.bias);
      });
  return {std::move(grads.input), std::move(grads.weight), std::move(grads.bias)};
}

// Autograd

optional<Tensor> if_defined(const Tensor& tensor) {
  return tensor.defined() ? optional(tensor) : std::nullopt;
}

struct ConvBlock : torch::autograd::Function<ConvBlock> {
  // One entry of saved_data, as that table is rebuilt each time it grows.
  using SavedOptions = std::tuple<bool, std::string, double, optional<bool>, std::string>;

  static variable_list forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight,
                               const optional<Tensor>& bias, bool upsample, string_view activation,
                               double slope, bool pool, ScalarType dtype, optional<bool> allow_tf32,
                               string_view backend, MemoryFormat format) {
    auto [output, positions] =
        call_below_autograd<forward_kernel>(input, weight, bias, upsample, activation, slope, pool,
                                            dtype, allow_tf32, backend, format, true);
    ctx->save_for_backward(
        {input, weight, activation == "identity" ? Tensor() : output, positions});
    ctx->set_materialize_grads(false);  // Or autograd fills zeros for the positions' gradient.
    ctx->saved_data["options"] = SavedOptions(upsample, activation, slope, allow_tf32, backend);
    save_bias_dtype(ctx, bias);
    return pool ? variable_list{output, positions} : variable_list{output};
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grad_outputs) {
    variable_list results(11);
    if (!grad_outputs[0].defined()) return results;
    const variable_list saved = ctx->get_saved_variables();
    const at::ArrayRef<at::IValue> options =
        ctx->saved_data["options"].toTupleRef().elements().asArrayRef();
    std::tie(results[0], results[1], results[2]) = call<backward_kernel>(
        grad_outputs[0], saved[0], saved[1], if_defined(saved[2]), if_defined(saved[3]),
        options[0].toBool(), options[1].toStringView(), options[2].toDouble(),
        options[3].toOptional<bool>(), options[4].toStringView(), ctx->needs_input_grad(0),
        ctx->needs_input_grad(1), wanted_bias_dtype(ctx));
    return results;
  }
};

Pair forward_autograd(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias,
                      bool upsample, string_view activation, double slope, bool pool,
                      ScalarType dtype, optional<bool> allow_tf32, string_view backend,
                      MemoryFormat format, bool keep_positions) {
  if (!needs_graph(input, weight, bias)) {
    return call_below_autograd<forward_kernel>(input, weight, bias, upsample, activation, slope,
                                               pool, dtype, allow_tf32, backend, format,
                                               keep_positions);
  }
  const variable_list results = ConvBlock::apply(input, weight, bias, upsample, activation, slope,
                                                 pool, dtype, allow_tf32, backend, format);
  return {results[0], pool && keep_positions ? results[1] : Tensor()};
}

Triple backward_autograd(const Tensor& grad_output, const Tensor& input, const Tensor& weight,
                         const optional<Tensor>& output, const optional<Tensor>& maybe_positions,
                         bool upsample, string_view activation, double slope,
                         optional<bool> allow_tf32, string_view backend, bool for_input,
                         bool for_weight, optional<ScalarType> bias_dtype) {
  if (!needs_graph(grad_output, input, weight, output)) {
    return call_below_autograd<backward_kernel>(grad_output, input, weight, output, maybe_positions,
                                                upsample, activation, slope, allow_tf32, backend,
                                                for_input, for_weight, bias_dtype);
  }
  const Tensor positions = maybe_positions.value_or(Tensor());
  const Block block = make_block(weight, upsample, activation, slope, positions.defined(),
                                 {grad_output.scalar_type(), allow_tf32}, backend);
  const auto [dx, dw, db] =
      composed_backward(block, grad_output, input, weight, output.value_or(Tensor()), positions,
                        for_input, for_weight, bias_dtype);
  return {dx, dw, db};
}

// The public op

Tensor conv_block(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias,
                  bool upsample, string_view activation, double slope, bool pool,
                  string_view backend, optional<MemoryFormat> wanted_format) {
  const Precision precision = precision_for(kOp, input, weight, bias);
  TNO_EXPECT(wanted_format.value_or(MemoryFormat::Contiguous) == MemoryFormat::Contiguous ||
                 wanted_format == MemoryFormat::ChannelsLast,
             kOp, "memory_format to be torch.contiguous_format or torch.channels_last, got ",
             *wanted_format);
  return as_batch(input, [&](const Tensor& batch) {
    const MemoryFormat format = wanted_format ? *wanted_format : memory_format_for(batch, weight);
    if (slope < 0 && activation == "leaky_relu") {
      // The output no longer tells which side of zero the input was on, so the steps stay apart.
      const Block block = make_block(weight, upsample, activation, slope, pool, precision, backend);
      checked_output_size(Call(kOp, backend, batch), batch, weight, bias.value_or(Tensor()),
                          block.options.geometry, block.fusion);
      return std::get<0>(composed_forward(block, batch, weight, bias, format, false));
    }
    return std::get<0>(call<forward_kernel>(batch, weight, bias, upsample, activation, slope, pool,
                                            precision.dtype, precision.allow_tf32, backend, format,
                                            /*keep_positions=*/false));
  });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(naive_ops, library) {
  define<forward_kernel, forward_autograd>(
      library,
      "_conv_block(Tensor input, Tensor weight, Tensor? bias, bool upsample, str activation,"
      " float slope, bool pool, ScalarType dtype, bool? allow_tf32, str backend,"
      " MemoryFormat memory_format, bool keep_positions) -> (Tensor, Tensor)");
  define<backward_kernel, backward_autograd>(
      library,
      "_conv_block_backward(Tensor grad_output, Tensor input, Tensor weight, Tensor? output,"
      " Tensor? positions, bool upsample, str activation, float slope, bool? allow_tf32,"
      " str backend, bool for_input, bool for_weight, ScalarType? bias_dtype)"
      " -> (Tensor, Tensor, Tensor)");
  define_composite<conv_block>(
      library,
      "conv_block(Tensor input, Tensor weight, Tensor? bias=None, *, bool upsample=False,"
      " str activation='identity', float negative_slope=0.01, bool pool=False, str backend='auto',"
      " MemoryFormat? memory_format=None) -> Tensor");
}

}  // namespace tno::conv2d
