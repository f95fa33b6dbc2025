// torch's precision switches: autocast and TF32.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace tno {

// The 16-bit type that autocast would give this tensor, if it is on for the tensor's device and
// the tensor is one that it casts (floating point, but not float64).
std::optional<at::ScalarType> autocast_dtype(const at::Tensor& tensor);

// The tensor as autocast would pass it to an op that runs in `dtype`; itself if autocast would not
// touch it. Casts of parameters are shared through autocast's cache.
at::Tensor autocast_to(at::ScalarType dtype, const at::Tensor& tensor);

bool conv_allows_tf32();
bool matmul_allows_tf32();

}  // namespace tno
