// softmax. As in torch the result and the input's gradient are contiguous.
#include <utility>

#include "binding/op.h"
#include "ops/rearrange/op.h"
#include "ops/softmax/cpu.h"
#include "ops/softmax/formula.h"

namespace tno::softmax {
namespace {

using std::string_view;

constexpr const char* kOp = "softmax";

// Kernels

Tensor dense(const Call& call, const Tensor& tensor) {
  if (tensor.is_contiguous()) return tensor;
  Tensor copy = allocate(tensor, tensor.sym_sizes());
  rearrange::copy(call, tensor, copy);
  return copy;
}

// Whether the tensor would be contiguous with `dim` moved to the end.
bool is_dense_with_innermost(const Tensor& tensor, int64_t dim) {
  int64_t stride = 1;
  const auto comes_next = [&](int64_t d) {
    return tensor.size(d) == 1 ||
           tensor.stride(d) == std::exchange(stride, stride * tensor.size(d));
  };
  if (!comes_next(dim)) return false;
  for (int64_t d = tensor.dim() - 1; d >= 0; --d) {
    if (d != dim && !comes_next(d)) return false;
  }
  return true;
}

// The backward pass if `grad` is defined.
Tensor run(const Call& call, const Tensor& operand, const Tensor& grad, int64_t dim) {
  const int64_t rank = std::max<int64_t>(operand.dim(), 1);
  TORCH_CHECK_INDEX(-rank <= dim && dim < rank, kOp, ": expected dim to be in [", -rank, ", ",
                    rank - 1, "] for shape ", operand.sym_sizes(), ", got ", dim);
  Tensor result = allocate(operand, operand.sym_sizes());
  if (operand.is_meta() || operand.numel() == 0) return result;

  Job job{dtype_of(operand.scalar_type()), grad.defined(), {}, result.mutable_data_ptr(), 1, 1, 1};
  const int64_t along = (dim + rank) % rank;
  for (int64_t d = 0; d < operand.dim(); ++d) {
    (d < along ? job.outer : d == along ? job.length : job.inner) *= operand.size(d);
  }
  const Tensor& last = job.is_backward ? grad : operand;
  Tensor first, second;
  const auto with_operands = [&]() -> const Job& {
    second = job.is_transposed ? last : dense(call, last);
    first = job.is_backward ? dense(call, operand) : second;
    job.operands[0] = first.const_data_ptr();
    job.operands[1] = second.const_data_ptr();
    return job;
  };
  call.run([&] { cpu_softmax(with_operands(), call.backend() == Backend::kNaive); },
           [&](const Context& context) { naive_softmax(with_operands(), context); },
           [&](const Context& context) {
             job.is_transposed = !last.is_contiguous() && is_dense_with_innermost(last, along) &&
                                 tuned_takes_transposed(job, context.gpu);
             tuned_softmax(with_operands(), context);
           });
  return result;
}

Tensor forward_kernel(const Tensor& input, int64_t dim, string_view backend) {
  return run(Call(kOp, backend, input), input, {}, dim);
}

Tensor backward_kernel(const Tensor& grad_output, const Tensor& output, int64_t dim,
                       string_view backend) {
  const Call call(kOp, backend, output, "output");
  call.check_device_and_dtype("grad_output", grad_output);
  TNO_EXPECT(grad_output.sym_sizes() == output.sym_sizes(), kOp, "grad_output to have shape ",
             output.sym_sizes(), ", got ", grad_output.sym_sizes());
  return run(call, output, grad_output, dim);
}

// Autograd

void save_options(AutogradContext* ctx, int64_t dim, string_view backend) {
  ctx->saved_data["dim"] = dim;
  ctx->saved_data["backend"] = backend;
}

Tensor carry_back(AutogradContext* ctx, const Tensor& grad, const Tensor& output) {
  return call<backward_kernel>(grad, output, ctx->saved_data["dim"].toInt(),
                               ctx->saved_data["backend"].toStringView());
}

struct Softmax : torch::autograd::Function<Softmax> {
  static Tensor forward(AutogradContext* ctx, const Tensor& input, int64_t dim,
                        string_view backend) {
    Tensor output = call_below_autograd<forward_kernel>(input, dim, backend);
    ctx->save_for_backward({output});
    save_options(ctx, dim, backend);
    return output;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    return {carry_back(ctx, grads[0], ctx->get_saved_variables()[0]), {}, {}};
  }
};

struct SoftmaxBackward : torch::autograd::Function<SoftmaxBackward> {
  static Tensor forward(AutogradContext* ctx, const Tensor& grad_output, const Tensor& output,
                        int64_t dim, string_view backend) {
    ctx->save_for_backward({grad_output, output});
    save_options(ctx, dim, backend);
    return call_below_autograd<backward_kernel>(grad_output, output, dim, backend);
  }

  // The result was y * (g - sum(g * y)).
  static variable_list backward(AutogradContext* ctx, const variable_list& grads) {
    const variable_list saved = ctx->get_saved_variables();
    const Tensor &g = saved[0], &y = saved[1], &h = grads[0];
    const auto mean_of = [&](const Tensor& values) {
      return values.mul(y).sum(ctx->saved_data["dim"].toInt(), /*keepdim=*/true);
    };
    variable_list results(4);
    if (ctx->needs_input_grad(0)) results[0] = carry_back(ctx, h, y);
    if (ctx->needs_input_grad(1)) results[1] = h.mul(g.sub(mean_of(g))).sub(g.mul(mean_of(h)));
    return results;
  }
};

// torch's autocast runs softmax in float32 on CUDA, and leaves it alone on the CPU.
Tensor softmax(const Tensor& input, int64_t dim, string_view backend) {
  return call<forward_kernel>(input.is_cuda() ? autocast_to(at::kFloat, input) : input, dim,
                              backend);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(naive_ops, library) {
  define<forward_kernel, Softmax>(library,
                                  "_softmax(Tensor input, int dim, str backend) -> Tensor");
  define<backward_kernel, SoftmaxBackward>(
      library,
      "_softmax_backward(Tensor grad_output, Tensor output, int dim, str backend) -> Tensor");
  define_composite<softmax>(library,
                            "softmax(Tensor input, int dim, *, str backend='auto') -> Tensor");
}

}  // namespace tno::softmax
