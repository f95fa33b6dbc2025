// The public conv2d reads torch's state (autocast, TF32, the layout rule) and passes what it finds
// to _conv2d, so that the backward pass repeats the forward's choice. Operands keep their own
// dtypes all the way to the kernels: the tuned ones convert as they load.
#include "ops/conv2d/op.h"

#include "binding/op.h"
#include "ops/conv2d/cpu/cpu.h"

namespace tno::conv2d {
namespace {

using at::IntArrayRef;
using at::MemoryFormat;
using at::ScalarType;
using std::optional;
using std::string_view;
using Triple = std::tuple<Tensor, Tensor, Tensor>;

constexpr const char* kOp = "conv2d";

// Kernels

Tensor rounded(const Tensor& tensor, ScalarType dtype) {
  return !tensor.defined() || tensor.scalar_type() == dtype ? tensor : tensor.to(dtype);
}

Tensor forward_kernel(const Tensor& input, const Tensor& weight, const optional<Tensor>& maybe_bias,
                      IntArrayRef packed, ScalarType dtype, optional<bool> allow_tf32,
                      string_view backend, MemoryFormat format) {
  const Call call(kOp, backend, input);
  const Geometry geometry = unpack(packed);
  const Tensor bias = maybe_bias.value_or(Tensor());
  Tensor output =
      allocate(input, checked_output_size(call, input, weight, bias, geometry), format, dtype);
  const Plan plan = input.is_meta() ? Plan{}
                                    : plan_for(call, input.sizes(), weight.sizes(), geometry, {},
                                               {dtype, allow_tf32}, input.is_contiguous());

  const auto in_one_dtype = [&](const auto& compute) {
    const Tensor x = rounded(input, dtype), w = rounded(weight, dtype), b = rounded(bias, dtype);
    compute(ForwardArgs{geometry, view_of(x), view_of(w), view_of(b), view_of(output)});
  };
  call.run([&] { in_one_dtype(call.backend() == Backend::kNaive ? formula_forward : cpu_forward); },
           [&](const Context& context) {
             in_one_dtype([&](const ForwardArgs& args) { naive_forward(args, context); });
           },
           [&](const Context& context) {
             if (output.numel() == 0) return;
             tuned_forward(
                 plan.problem,
                 {view_of(input), view_of(weight), view_of(bias), view_of(output), nullptr},
                 context);
           },
           plan.why_not(), plan.choice.text);
  return output;
}

Triple backward_kernel(const Tensor& grad_output, const Tensor& input, const Tensor& weight,
                       IntArrayRef packed, optional<bool> allow_tf32, string_view backend,
                       bool for_input, bool for_weight, optional<ScalarType> bias_dtype) {
  const Call call(kOp, backend, grad_output, "grad_output");
  const Geometry geometry = unpack(packed);
  const ScalarType dtype = grad_output.scalar_type();
  call.check_device("input", input);
  check_like_output(call, "grad_output", grad_output,
                    checked_output_size(call, input, weight, {}, geometry), dtype);
  Gradients grads = allocate_gradients(input, weight, for_input, for_weight, bias_dtype);
  const Plan plan = input.is_meta() ? Plan{}
                                    : plan_for(call, input.sizes(), weight.sizes(), geometry, {},
                                               {dtype, allow_tf32}, input.is_contiguous());

  const auto in_one_dtype = [&](const auto& compute) {
    const Tensor x = rounded(input, dtype), w = rounded(weight, dtype);
    const auto buffer = [&](const Tensor& grad) {
      if (!grad.defined() || grad.scalar_type() == dtype) return grad;
      return allocate(grad, grad.sym_sizes(), grad.suggest_memory_format(), dtype);
    };
    const Tensor dx = buffer(grads.input), dw = buffer(grads.weight), db = buffer(grads.bias);
    compute(BackwardArgs{geometry, view_of(grad_output), view_of(x), view_of(w), view_of(dx),
                         view_of(dw), view_of(db)});
    if (!dx.is_same(grads.input)) grads.input.copy_(dx);
    if (!dw.is_same(grads.weight)) grads.weight.copy_(dw);
    if (!db.is_same(grads.bias)) grads.bias.copy_(db);
  };
  const auto naive = [&](const Context& context) {
    in_one_dtype([&](const BackwardArgs& args) { naive_backward(args, context); });
  };
  call.run(
      [&] { in_one_dtype(call.backend() == Backend::kNaive ? formula_backward : cpu_backward); },
      naive,
      [&](const Context& context) {
        if (grad_output.numel() == 0) return naive(context);  // It writes the zeros.
        tuned_backward(plan.problem,
                       {view_of(grad_output),
                        view_of(input),
                        view_of(weight),
                        {},
                        nullptr,
                        view_of(grads.input),
                        view_of(grads.weight),
                        view_of(grads.bias)},
                       context);
      },
      plan.why_not(), plan.choice.backward_text);
  return {std::move(grads.input), std::move(grads.weight), std::move(grads.bias)};
}

// Autograd

void save_options(AutogradContext* ctx, IntArrayRef packed, optional<bool> allow_tf32,
                  string_view backend) {
  ctx->saved_data["geometry"] = packed;
  ctx->saved_data["allow_tf32"] = allow_tf32;
  ctx->saved_data["backend"] = backend;
}

Options saved_options(AutogradContext* ctx, ScalarType dtype) {
  auto& data = ctx->saved_data;
  return {unpack(data["geometry"].toDimVector()),
          {dtype, data["allow_tf32"].toOptional<bool>()},
          data["backend"].toStringView()};
}

struct Convolution : torch::autograd::Function<Convolution> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input, const Tensor& weight,
                        const optional<Tensor>& bias, IntArrayRef packed, ScalarType dtype,
                        optional<bool> allow_tf32, string_view backend, MemoryFormat format) {
    ctx->save_for_backward({input, weight});
    save_options(ctx, packed, allow_tf32, backend);
    save_bias_dtype(ctx, bias);
    return call_below_autograd<forward_kernel>(input, weight, bias, packed, dtype, allow_tf32,
                                               backend, format);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grad_outputs) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor& grad = grad_outputs[0];
    Gradients grads = convolve_backward(
        grad, saved[0], saved[1], saved_options(ctx, grad.scalar_type()), ctx->needs_input_grad(0),
        ctx->needs_input_grad(1), wanted_bias_dtype(ctx));
    return {
        std::move(grads.input), std::move(grads.weight), std::move(grads.bias), {}, {}, {}, {}, {}};
  }
};

// A Function cannot return an undefined tensor, so this one returns only the wanted gradients.
// `spread` puts such a list back in the order input, weight, bias.
Gradients spread(const variable_list& list, bool for_input, bool for_weight, bool for_bias) {
  auto next = list.begin();
  const auto take = [&next](bool wanted) { return wanted ? *next++ : Tensor(); };
  return {take(for_input), take(for_weight), take(for_bias)};
}

Tensor plus(const Tensor& sum, const Tensor& term) { return sum.defined() ? sum.add(term) : term; }

struct ConvolutionBackward : torch::autograd::Function<ConvolutionBackward> {
  static variable_list forward(AutogradContext* ctx, const Tensor& grad_output, const Tensor& input,
                               const Tensor& weight, IntArrayRef packed, optional<bool> allow_tf32,
                               string_view backend, bool for_input, bool for_weight,
                               optional<ScalarType> bias_dtype) {
    ctx->save_for_backward({grad_output, input, weight});
    ctx->set_materialize_grads(false);
    save_options(ctx, packed, allow_tf32, backend);
    ctx->saved_data["for_input"] = for_input;
    ctx->saved_data["for_weight"] = for_weight;
    ctx->saved_data["for_bias"] = bias_dtype.has_value();
    const auto [dx, dw, db] = call_below_autograd<backward_kernel>(
        grad_output, input, weight, packed, allow_tf32, backend, for_input, for_weight, bias_dtype);
    variable_list wanted{dx, dw, db};
    std::erase_if(wanted, [](const Tensor& grad) { return !grad.defined(); });
    return wanted;
  }

  // The gradients are bilinear too, so theirs are the same convolutions with one operand swapped.
  static variable_list backward(AutogradContext* ctx, const variable_list& grad_outputs) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &grad = saved[0], &input = saved[1], &weight = saved[2];
    const Options options = saved_options(ctx, grad.scalar_type());
    auto& data = ctx->saved_data;
    const auto [ddx, ddw, ddb] = spread(grad_outputs, data["for_input"].toBool(),
                                        data["for_weight"].toBool(), data["for_bias"].toBool());
    variable_list results(9);
    if (ctx->needs_input_grad(0)) {
      const MemoryFormat format = grad.suggest_memory_format();
      Tensor& sum = results[0];
      if (ddx.defined()) sum = convolve(ddx, weight, {}, options, format);
      if (ddw.defined()) sum = plus(sum, convolve(input, ddw, {}, options, format));
      if (ddb.defined())
        sum = plus(sum, ddb.to(grad.dtype()).reshape({1, -1, 1, 1}).expand_as(grad));
    }
    if (ctx->needs_input_grad(1) && ddw.defined()) {
      results[1] = convolve_backward(grad, input, ddw, options, true, false, {}).input;
    }
    if (ctx->needs_input_grad(2) && ddx.defined()) {
      results[2] = convolve_backward(grad, ddx, weight, options, false, true, {}).weight;
    }
    return results;
  }
};

Triple backward_autograd(const Tensor& grad_output, const Tensor& input, const Tensor& weight,
                         IntArrayRef packed, optional<bool> allow_tf32, string_view backend,
                         bool for_input, bool for_weight, optional<ScalarType> bias_dtype) {
  if (!needs_graph(grad_output, input, weight)) {
    return call_below_autograd<backward_kernel>(grad_output, input, weight, packed, allow_tf32,
                                                backend, for_input, for_weight, bias_dtype);
  }
  const auto [dx, dw, db] =
      spread(ConvolutionBackward::apply(grad_output, input, weight, packed, allow_tf32, backend,
                                        for_input, for_weight, bias_dtype),
             for_input, for_weight, bias_dtype.has_value());
  return {dx, dw, db};
}

// The public ops

Tensor convolve_image(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias,
                      const Options& options) {
  return as_batch(input, [&](const Tensor& batch) {
    return convolve(batch, weight, bias, options, memory_format_for(batch, weight));
  });
}

Tensor with_padding(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias,
                    IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, int64_t groups,
                    string_view backend) {
  return convolve_image(input, weight, bias,
                        {make_geometry(kOp, stride, padding, dilation, groups),
                         precision_for(kOp, input, weight, bias), backend});
}

Tensor with_padding_by_name(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias,
                            IntArrayRef stride, string_view padding, IntArrayRef dilation,
                            int64_t groups, string_view backend) {
  const Precision precision = precision_for(kOp, input, weight, bias);
  const Geometry geometry = with_named_padding(
      kOp, make_geometry(kOp, stride, {0}, dilation, groups), padding, weight.sym_sizes());
  return convolve_image(input, weight, bias, {geometry, precision, backend});
}

}  // namespace

Tensor convolve(const Tensor& input, const Tensor& weight, const optional<Tensor>& bias,
                const Options& options, MemoryFormat format) {
  return call<forward_kernel>(input, weight, bias, pack(options.geometry), options.precision.dtype,
                              options.precision.allow_tf32, options.backend, format);
}

Gradients convolve_backward(const Tensor& grad_output, const Tensor& input, const Tensor& weight,
                            const Options& options, bool for_input, bool for_weight,
                            optional<ScalarType> bias_dtype) {
  auto [dx, dw, db] = call<backward_kernel>(grad_output, input, weight, pack(options.geometry),
                                            options.precision.allow_tf32, options.backend,
                                            for_input, for_weight, bias_dtype);
  return {std::move(dx), std::move(dw), std::move(db)};
}

void save_bias_dtype(AutogradContext* ctx, const optional<Tensor>& bias) {
  if (bias && bias->defined()) ctx->saved_data["bias_dtype"] = bias->scalar_type();
}

optional<ScalarType> wanted_bias_dtype(AutogradContext* ctx) {
  const auto saved = ctx->saved_data.find("bias_dtype");
  if (saved == ctx->saved_data.end() || !ctx->needs_input_grad(2)) return std::nullopt;
  return saved->second.toScalarType();
}

TORCH_LIBRARY_FRAGMENT(naive_ops, library) {
  define<forward_kernel, Convolution>(
      library,
      "_conv2d(Tensor input, Tensor weight, Tensor? bias, int[] geometry, ScalarType dtype,"
      " bool? allow_tf32, str backend, MemoryFormat memory_format) -> Tensor");
  define<backward_kernel, backward_autograd>(
      library,
      "_conv2d_backward(Tensor grad_output, Tensor input, Tensor weight, int[] geometry,"
      " bool? allow_tf32, str backend, bool for_input, bool for_weight, ScalarType? bias_dtype)"
      " -> (Tensor, Tensor, Tensor)");
  define_composite<with_padding>(
      library,
      "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0,"
      " int[2] dilation=1, int groups=1, *, str backend='auto') -> Tensor");
  define_composite<with_padding_by_name>(
      library,
      "conv2d.padding(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1,"
      " str padding='valid', int[2] dilation=1, int groups=1, *, str backend='auto') -> Tensor");
}

}  // namespace tno::conv2d
