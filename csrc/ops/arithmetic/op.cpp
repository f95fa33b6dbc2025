// add, mul, reciprocal and abs. The public ops settle dtypes; behind them are one op of one tensor
// and one of two, which take the operation's name, and two that make the gradients of broadcasts.
#include "ops/arithmetic/op.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/result_type.h>

#include <vector>

#include "binding/broadcast.h"
#include "binding/map.h"
#include "binding/op.h"
#include "binding/precision.h"
#include "ops/arithmetic/cpu.h"
#include "ops/arithmetic/formula.h"
#include "ops/rearrange/op.h"

namespace tno::arithmetic {
namespace {

using std::string_view;

constexpr const char* kNames[] = {"add", "mul", "reciprocal", "abs"};  // In the order of Kind.

const char* name_of(Kind kind) { return kNames[static_cast<int>(kind)]; }

Kind kind_named(string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  TNO_EXPECT(found != std::end(kNames), "arithmetic",
             "name to be 'add', 'mul', 'reciprocal' or 'abs', got '", name, "'");
  return static_cast<Kind>(found - std::begin(kNames));
}

// Kernels

Tensor unary_kernel(const Tensor& a, string_view name, double number, string_view backend) {
  const Kind kind = kind_named(name);
  const Call call(name_of(kind), backend, a, "a");
  Tensor output = allocate_like(a);
  const auto map = [&] { return map_of(call.op(), {output, a}); };
  call.run([&] { with_unary(kind, number, [&](auto formula) { cpu_map<1>(map(), formula); }); },
           [&](const Context& context) { naive_unary(kind, number, map(), context); },
           [&](const Context& context) { tuned_unary(kind, number, map(), context); });
  return output;
}

void run_binary(const Call& call, Kind kind, const Tensor& a, const Tensor& b,
                const Tensor& output) {
  const auto map = [&] { return map_of(call.op(), {output, a, b}); };
  call.run([&] { with_binary(kind, [&](auto formula) { cpu_map<2>(map(), formula); }); },
           [&](const Context& context) { naive_binary(kind, map(), context); },
           [&](const Context& context) { tuned_binary(kind, map(), context); });
}

Tensor binary_kernel(const Tensor& a, const Tensor& b, string_view name, string_view backend) {
  const Kind kind = kind_named(name);
  const Call call(name_of(kind), backend, a, "a");
  call.check_device_and_dtype("b", b);
  Tensor output =
      allocate_broadcast(a, b, broadcast_shape(call.op(), "a", a.sym_sizes(), "b", b.sym_sizes()));
  run_binary(call, kind, a, b, output);
  return output;
}

const char* why_not_tuned(const Sums& job) {
  const bool fits =
      job.map.count < int64_t{1} << 36 && job.map.count / job.terms_per_sum() < int64_t{1} << 31;
  return fits ? nullptr : "the gradient has 2^36 elements or more, or the result 2^31";
}

Sums sums_of(const Call& call, const Tensor& grad, const Tensor& factor, const Tensor& sums) {
  if (!factor.defined()) return {map_of(call.op(), {grad, grad, grad, sums}), false};
  const bool factor_leads = factor.sizes() == grad.sizes() && !grad.is_non_overlapping_and_dense();
  return {map_of(call.op(), {factor_leads ? factor : grad, grad, factor, sums}), true};
}

void run_sums(const Call& call, const Sums& job) {
  call.run([&] { cpu_sums(job, call.backend() == Backend::kNaive); },
           [&](const Context& context) { naive_sums(job, context); },
           [&](const Context& context) { tuned_sums(job, context); }, why_not_tuned(job));
}

// result = grad * factor, summed to the result's shape. The factor may be undefined.
void carry_back(const Call& call, const Tensor& grad, const Tensor& factor, const Tensor& result) {
  if (grad.is_meta()) return;
  if (grad.numel() == 0) {
    result.zero_();
  } else if (result.numel() < grad.numel()) {
    run_sums(call, sums_of(call, grad, factor, result));
  } else if (factor.defined()) {
    run_binary(call, Kind::kMul, grad, factor, result.expand(grad.sizes()));
  } else {
    rearrange::copy(call, grad, result.expand(grad.sizes()));
  }
}

void check_broadcasts_to(const Call& call, c10::SymIntArrayRef sizes, const Tensor& grad) {
  TNO_EXPECT(at::is_expandable_to(sizes, grad.sym_sizes()), call.op(),
             "a shape that broadcasts to the gradient's ", grad.sym_sizes(), ", got ", sizes);
}

Tensor sum_kernel(const Tensor& grad, const std::optional<Tensor>& factor,
                  c10::SymIntArrayRef sizes, string_view backend) {
  const Call call(factor ? "mul" : "add", backend, grad, "grad");
  check_broadcasts_to(call, sizes, grad);
  if (factor) {
    call.check_device_and_dtype("factor", *factor);
    check_broadcasts_to(call, factor->sym_sizes(), grad);
  }
  Tensor sums = allocate_broadcast(grad, grad, sizes);  // In another order, the sums would scatter.
  carry_back(call, grad, factor.value_or(Tensor()), sums);
  return sums;
}

// The stride of a dimension of size 1 is never used, so it may be anything.
bool lie_alike(const Tensor& a, const Tensor& b) {
  if (a.sizes() != b.sizes()) return false;
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

// The tuned kernel reads `grad` once for both gradients, if `full` is not broadcast.
bool try_one_pass(const Call& call, const Tensor& grad, const Tensor& full, const Tensor& other,
                  const Tensor& grad_full, const Tensor& grad_other) {
  if (!grad.is_cuda() || call.backend() == Backend::kNaive || grad.numel() == 0 ||
      !lie_alike(full, grad) || !lie_alike(grad_full, grad) || !lie_alike(grad_other, other)) {
    return false;
  }
  Sums job = sums_of(call, grad, full, grad_other);
  job.scale = other.data_ptr();
  job.products = grad_full.data_ptr();
  if (why_not_tuned(job) != nullptr) return false;
  if constexpr (kWithCuda) {
    if (job.terms_per_sum() == 1 && !can_make_both_products(job)) return false;
  }
  run_sums(call, job);
  return true;
}

// The gradients of a and b, each in its operand's shape and layout.
std::vector<Tensor> mul_backward_kernel(const Tensor& grad, const Tensor& a, const Tensor& b,
                                        string_view backend) {
  const Call call("mul", backend, grad, "grad");
  call.check_device_and_dtype("a", a);
  call.check_device_and_dtype("b", b);
  check_broadcasts_to(call, a.sym_sizes(), grad);
  check_broadcasts_to(call, b.sym_sizes(), grad);
  const Tensor grad_a = allocate_like(a), grad_b = allocate_like(b);
  if (!try_one_pass(call, grad, a, b, grad_a, grad_b) &&
      !try_one_pass(call, grad, b, a, grad_b, grad_a)) {
    carry_back(call, grad, b, grad_a);
    carry_back(call, grad, a, grad_b);
  }
  return {grad_a, grad_b};
}

// Autograd

// grad * factor, summed to these sizes. The factor may be undefined.
Tensor product_to(const Tensor& grad, const Tensor& factor, c10::SymIntArrayRef sizes,
                  string_view backend) {
  if (grad.sym_sizes() == sizes) {
    return factor.defined() ? call<binary_kernel>(grad, factor, "mul", backend) : grad;
  }
  return call<sum_kernel>(grad, factor.defined() ? std::optional(factor) : std::nullopt, sizes,
                          backend);
}

void save_options(AutogradContext* ctx, string_view name, string_view backend) {
  ctx->saved_data["name"] = name;
  ctx->saved_data["backend"] = backend;
}

string_view backend_of(AutogradContext* ctx) { return ctx->saved_data["backend"].toStringView(); }

struct Unary : torch::autograd::Function<Unary> {
  static Tensor forward(AutogradContext* ctx, const Tensor& a, string_view name, double number,
                        string_view backend) {
    Tensor output = call_below_autograd<unary_kernel>(a, name, number, backend);
    if (name == "reciprocal" || name == "abs") ctx->save_for_backward({a});
    save_options(ctx, name, backend);
    ctx->saved_data["number"] = number;
    return output;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const string_view name = ctx->saved_data["name"].toStringView();
    Tensor grad = grads[0];
    if (name == "mul") {
      grad = call<unary_kernel>(grad, name, ctx->saved_data["number"].toDouble(), backend_of(ctx));
    } else if (name != "add") {
      grad = call<binary_kernel>(grad, ctx->get_saved_variables()[0], name, backend_of(ctx));
    }
    return {grad, {}, {}, {}};
  }
};

struct Binary : torch::autograd::Function<Binary> {
  static Tensor forward(AutogradContext* ctx, const Tensor& a, const Tensor& b, string_view name,
                        string_view backend) {
    Tensor output = call_below_autograd<binary_kernel>(a, b, name, backend);
    save_options(ctx, name, backend);
    ctx->saved_data["a"] = a.sym_sizes();
    ctx->saved_data["b"] = b.sym_sizes();
    // As in torch, a factor is kept only for the other's gradient, and may otherwise change.
    const bool keeps_a = name != "add" && (name != "mul" || b.requires_grad());
    const bool keeps_b = name != "add" && (name != "mul" || a.requires_grad());
    ctx->save_for_backward({keeps_a ? a : Tensor(), keeps_b ? b : Tensor()});
    return output;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const string_view name = ctx->saved_data["name"].toStringView(), backend = backend_of(ctx);
    const variable_list saved = ctx->get_saved_variables();
    const Tensor& grad = grads[0];
    if (name == "mul" && ctx->needs_input_grad(0) && ctx->needs_input_grad(1)) {
      const variable_list both = call<mul_backward_kernel>(grad, saved[0], saved[1], backend);
      return {both[0], both[1], {}, {}};
    }
    variable_list results(4);
    for (size_t k = 0; k < 2; ++k) {
      if (!ctx->needs_input_grad(k)) continue;
      const std::vector<c10::SymInt> sizes = ctx->saved_data[k == 0 ? "a" : "b"].toSymIntVector();
      if (name == "add" || name == "mul") {
        results[k] = product_to(grad, saved[1 - k], sizes, backend);
      } else if (k == 0) {  // The gradients of reciprocal and abs are linear in a.
        results[k] = call<binary_kernel>(grad, saved[1], name, backend);
      } else if (name == "reciprocal") {
        results[k] = grad.mul(saved[0]).mul(2).div(saved[1].pow(3));
      }
    }
    return results;
  }
};

struct SumTo : torch::autograd::Function<SumTo> {
  static Tensor forward(AutogradContext* ctx, const Tensor& grad,
                        const std::optional<Tensor>& factor, c10::SymIntArrayRef sizes,
                        string_view backend) {
    if (factor) ctx->save_for_backward({grad, *factor});
    ctx->saved_data["sizes"] = grad.sym_sizes();
    return call_below_autograd<sum_kernel>(grad, factor, sizes, backend);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor spread = grads[0].expand_symint(ctx->saved_data["sizes"].toSymIntVector());
    if (saved.empty()) return {spread, {}, {}, {}};
    return {spread.mul(saved[1]), spread.mul(saved[0]), {}, {}};
  }
};

struct MulBackward : torch::autograd::Function<MulBackward> {
  static variable_list forward(AutogradContext* ctx, const Tensor& grad, const Tensor& a,
                               const Tensor& b, string_view backend) {
    ctx->save_for_backward({grad, a, b});
    return call_below_autograd<mul_backward_kernel>(grad, a, b, backend);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &grad = saved[0], &a = saved[1], &b = saved[2];
    return {grads[0].mul(b).add(grads[1].mul(a)), grad.mul(grads[1]), grad.mul(grads[0]), {}};
  }
};

// The public ops

// torch's autocast runs reciprocal in float32 on CUDA, and leaves it alone on the CPU.
template <Kind kKind>
Tensor of_one(const Tensor& a, string_view backend) {
  const bool widens = kKind == Kind::kReciprocal && a.is_cuda();
  return call<unary_kernel>(widens ? autocast_to(at::kFloat, a) : a, name_of(kKind), 0.0, backend);
}

template <Kind kKind>
Tensor with_number(const Tensor& a, double b, string_view backend) {
  return call<unary_kernel>(a, name_of(kKind), b, backend);
}

bool is_host_number(const Tensor& tensor) { return tensor.dim() == 0 && tensor.is_cpu(); }

template <Kind kKind>
Tensor with_tensor(const Tensor& a, const Tensor& b, string_view backend) {
  const char* name = name_of(kKind);
  if (a.dtype() == b.dtype() && a.device() == b.device()) {
    return call<binary_kernel>(a, b, name, backend);
  }
  check_floating(name, "a", a);
  check_floating(name, "b", b);
  // torch takes a CPU tensor of no dimensions as a number: on any device, and not in 16 bits.
  const at::ScalarType dtype = at::result_type(a, b);
  const auto loses_bits = [&](const Tensor& t) { return is_host_number(t) && t.dtype() != dtype; };
  const at::ScalarType wide =
      loses_bits(a) || loses_bits(b) ? c10::promoteTypes(dtype, at::kFloat) : dtype;
  const auto beside = [wide](const Tensor& tensor, const Tensor& other) {
    return tensor.to(is_host_number(tensor) ? other.device() : tensor.device(), wide);
  };
  return call<binary_kernel>(beside(a, b), beside(b, a), name, backend).to(dtype);
}

}  // namespace

Tensor sum_to(const Tensor& grad, c10::SymIntArrayRef sizes, string_view backend) {
  return product_to(grad, {}, sizes, backend);
}

TORCH_LIBRARY_FRAGMENT(naive_ops, library) {
  define<unary_kernel, Unary>(library,
                              "_unary(Tensor a, str name, float number, str backend) -> Tensor");
  define<binary_kernel, Binary>(library,
                                "_binary(Tensor a, Tensor b, str name, str backend) -> Tensor");
  define<sum_kernel, SumTo>(
      library, "_sum_to(Tensor grad, Tensor? factor, SymInt[] sizes, str backend) -> Tensor");
  define<mul_backward_kernel, MulBackward>(
      library, "_mul_backward(Tensor grad, Tensor a, Tensor b, str backend) -> Tensor[]");

  define_composite<with_tensor<Kind::kAdd>>(
      library, "add(Tensor a, Tensor b, *, str backend='auto') -> Tensor");
  define_composite<with_tensor<Kind::kMul>>(
      library, "mul(Tensor a, Tensor b, *, str backend='auto') -> Tensor");
  define_composite<with_number<Kind::kAdd>>(
      library, "add.number(Tensor a, float b, *, str backend='auto') -> Tensor");
  define_composite<with_number<Kind::kMul>>(
      library, "mul.number(Tensor a, float b, *, str backend='auto') -> Tensor");
  define_composite<of_one<Kind::kReciprocal>>(
      library, "reciprocal(Tensor a, *, str backend='auto') -> Tensor");
  define_composite<of_one<Kind::kAbs>>(library, "abs(Tensor a, *, str backend='auto') -> Tensor");
}

}  // namespace tno::arithmetic
