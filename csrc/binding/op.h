// Registers ops with torch, and calls them through its dispatcher. All that an op.cpp includes.
//
// An op is a `kernel`, one function that checks, allocates and runs for CPU, CUDA and meta tensors,
// and an autograd Function with the same arguments. csrc/ops/activation/op.cpp is the model.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "binding/call.h"
#include "binding/precision.h"
#include "binding/tensor.h"

namespace tno {

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Another folder's op, such as find_op<Signature>("naive_ops::relu"). Keep the result in a static.
template <class Signature>
c10::TypedOperatorHandle<Signature> find_op(const char* name, const char* overload = "") {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, overload).typed<Signature>();
}

namespace detail {

template <auto Kernel>
using SignatureOf = std::remove_pointer_t<decltype(Kernel)>;

template <auto Kernel>
constinit inline std::optional<c10::TypedOperatorHandle<SignatureOf<Kernel>>> handle;

inline std::string name_in(std::string_view schema) {
  return std::string(schema.substr(0, schema.find('(')));
}

inline c10::OperatorHandle define_schema(torch::Library& library, const char* schema) {
  library.def(schema, {at::Tag::pt2_compliant_tag});
  const std::string name = "naive_ops::" + name_in(schema);
  const size_t dot = std::min(name.find('.'), name.size());
  return c10::Dispatcher::singleton().findSchemaOrThrow(
      name.substr(0, dot).c_str(), dot < name.size() ? name.c_str() + dot + 1 : "");
}

template <auto Function>
void implement(torch::Library& library, const char* schema,
               std::initializer_list<c10::DispatchKey> keys) {
  for (const c10::DispatchKey key : keys) {
    library.impl(name_in(schema).c_str(), torch::dispatch(key, TORCH_FN(Function)));
  }
}

template <class Argument>
bool requires_grad(const Argument& argument) {
  if constexpr (std::is_same_v<Argument, std::optional<Tensor>>) {
    return argument && requires_grad(*argument);
  } else if constexpr (std::is_same_v<Argument, Tensor>) {
    if (!argument.defined()) return false;
    TORCH_CHECK_NOT_IMPLEMENTED(!argument._fw_grad(/*level=*/0).defined(),
                                "naive_ops does not support forward-mode differentiation");
    return argument.requires_grad();
  } else {
    return false;
  }
}

}  // namespace detail

// Whether autograd must record this call. Raises on a forward-mode tangent, which would be lost.
template <class... Args>
bool needs_graph(const Args&... args) {
  return (int{detail::requires_grad(args)} | ...) != 0 && c10::GradMode::is_enabled();
}

// Calls the op that was defined with this kernel, differentiably. Backward passes call ops this
// way, which is what gives them double backward and lets torch.compile trace them.
template <auto Kernel, class... Args>
decltype(auto) call(Args&&... args) {
  return detail::handle<Kernel>->call(std::forward<Args>(args)...);
}

// For a Function's forward.
template <auto Kernel, class... Args>
decltype(auto) call_below_autograd(Args&&... args) {
  const at::AutoDispatchBelowADInplaceOrView below;
  return call<Kernel>(std::forward<Args>(args)...);
}

namespace detail {

template <auto Kernel, class Function, class Signature = SignatureOf<Kernel>>
struct Differentiable;

template <auto Kernel, class Function, class Result, class... Args>
struct Differentiable<Kernel, Function, Result(Args...)> {
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher fixes the signature.
  static Result run(Args... args) {
    if (needs_graph(args...)) return Function::apply(args...);
    return call_below_autograd<Kernel>(args...);
  }
};

}  // namespace detail

// Defines an op from its kernel alone: one that is not differentiable.
template <auto Kernel>
void define(torch::Library& library, const char* schema) {
  using c10::DispatchKey;
  const c10::OperatorHandle op = detail::define_schema(library, schema);
  detail::implement<Kernel>(library, schema,
                            {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::Meta});
  detail::handle<Kernel> = op.typed<detail::SignatureOf<Kernel>>();
}

// With an autograd entry of its own, which has the kernel's signature: for ops that return several
// tensors or none, since a Function returns one tensor or a list.
template <auto Kernel, auto AutogradEntry>
void define(torch::Library& library, const char* schema) {
  define<Kernel>(library, schema);
  detail::implement<AutogradEntry>(library, schema, {c10::DispatchKey::Autograd});
}

// With an autograd Function, which is skipped when nothing needs a gradient.
template <auto Kernel, class Function>
void define(torch::Library& library, const char* schema) {
  define<Kernel, &detail::Differentiable<Kernel, Function>::run>(library, schema);
}

// Defines an op that only calls other ops, and so gets its gradients and shapes from them. It sees
// autocast's state (binding/precision.h), and does its own casting.
template <auto Composite>
void define_composite(torch::Library& library, const char* schema) {
  using c10::DispatchKey;
  detail::define_schema(library, schema);
  detail::implement<Composite>(library, schema,
                               {DispatchKey::CompositeImplicitAutograd, DispatchKey::AutocastCPU,
                                DispatchKey::AutocastCUDA});
}

}  // namespace tno
