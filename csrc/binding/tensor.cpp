#include "binding/tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include "binding/device.h"
#include "binding/probes.h"

#ifdef TNO_CUDA_TARGETS
#include <ATen/cuda/EmptyTensor.h>
#endif

namespace tno {
namespace {

at::Tensor poisoned(at::Tensor tensor) {
  if (is_poisoning() && !tensor.is_meta()) {
    poison(tensor.device(), tensor.mutable_data_ptr(), tensor.nbytes());
  }
  return tensor;
}

}  // namespace

DType dtype_of(at::ScalarType dtype) {
  if (dtype == at::kFloat) return DType::kFloat32;
  if (dtype == at::kBFloat16) return DType::kBFloat16;
  if (dtype == at::kHalf) return DType::kFloat16;
  TORCH_INTERNAL_ASSERT(dtype == at::kDouble, "no kernel takes ", dtype);
  return DType::kFloat64;
}

View4 view_of(const at::Tensor& tensor) {
  View4 view = untyped_view_of(tensor);
  if (tensor.defined()) view.dtype = dtype_of(tensor.scalar_type());
  return view;
}

View4 untyped_view_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const at::IntArrayRef size = tensor.sizes(), stride = tensor.strides();
  View4 view{tensor.data_ptr(), {}, {}, {}};
  if (size.size() == 4) {
    view.size = {size[0], size[1], size[2], size[3]};
    view.stride = {stride[0], stride[1], stride[2], stride[3]};
  } else if (size.size() == 3) {
    view.size = {1, size[0], size[1], size[2]};
    view.stride = {0, stride[0], stride[1], stride[2]};
  } else {
    TORCH_INTERNAL_ASSERT(size.size() == 1, "not an image or a bias: ", size);
    view.size = {1, size[0], 1, 1};
    view.stride = {0, stride[0], 0, 0};
  }
  return view;
}

// Real tensors come straight from the allocator, which saves two trips through the dispatcher.
at::Tensor allocate(const at::Tensor& like, c10::SymIntArrayRef sizes, at::MemoryFormat format,
                    std::optional<at::ScalarType> dtype) {
  const at::ScalarType type = dtype.value_or(like.scalar_type());
  if (like.is_cpu()) {
    return poisoned(at::detail::empty_cpu(C10_AS_INTARRAYREF_SLOW(sizes), type, false, format));
  }
#ifdef TNO_CUDA_TARGETS
  if (like.is_cuda()) {
    return poisoned(
        at::detail::empty_cuda(C10_AS_INTARRAYREF_SLOW(sizes), type, like.device(), format));
  }
#endif
  return at::empty_symint(sizes, like.options().dtype(type), format);
}

at::Tensor allocate_like(const at::Tensor& like) {
  if (!like.is_meta() && like.is_non_overlapping_and_dense()) {
    if (like.is_cpu()) {
      return poisoned(
          at::detail::empty_strided_cpu(like.sizes(), like.strides(), like.scalar_type()));
    }
#ifdef TNO_CUDA_TARGETS
    return poisoned(at::detail::empty_strided_cuda(like.sizes(), like.strides(), like.scalar_type(),
                                                   like.device()));
#endif
  }
  return poisoned(at::empty_like(like));
}

}  // namespace tno
