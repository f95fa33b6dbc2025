// Between torch's tensors and the views that kernels take, and the allocation of results.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "core/view.h"

namespace tno {

DType dtype_of(at::ScalarType dtype);

// (N, C, H, W) as it is, (C, H, W) as a batch of one, (C) as a bias. An undefined tensor gives an
// absent view. Meta tensors have no views: call this inside the functions given to Call::run.
View4 view_of(const at::Tensor& tensor);
inline View4 view_of(const std::optional<at::Tensor>& tensor) {
  return tensor ? view_of(*tensor) : View4{};
}
// The same for a tensor of integers, whose type the kernel knows. The view's dtype means nothing.
View4 untyped_view_of(const at::Tensor& tensor);

// Uninitialised results on the device of `like`, for kernels registered with `define`. Sizes may
// be symbolic, so one function serves as both the real kernel and the meta kernel.
at::Tensor allocate(const at::Tensor& like, c10::SymIntArrayRef sizes,
                    at::MemoryFormat format = at::MemoryFormat::Contiguous,
                    std::optional<at::ScalarType> dtype = std::nullopt);
// Dense, with the dimensions in the order that `like` has them in memory.
at::Tensor allocate_like(const at::Tensor& like);

}  // namespace tno
