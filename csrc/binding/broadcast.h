// torch's rules for the shape and the layout of a result whose operands broadcast.
#pragma once

#include <ATen/core/Tensor.h>

namespace tno {

// Raises, naming the arguments, unless the shapes broadcast.
c10::SymDimVector broadcast_shape(const char* op, const char* a_name, c10::SymIntArrayRef a,
                                  const char* b_name, c10::SymIntArrayRef b);

// Dense, with its dimensions in the order that `a` has them in memory or, where it says nothing,
// `b`.
at::Tensor allocate_broadcast(const at::Tensor& a, const at::Tensor& b, c10::SymIntArrayRef sizes);

}  // namespace tno
