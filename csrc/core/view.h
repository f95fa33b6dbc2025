// Tensors as kernels see them: a pointer, an element type, sizes and strides. Nothing is owned.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace tno {

enum class DType : uint8_t { kFloat32, kFloat64, kFloat16, kBFloat16 };

TNO_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat64) return 8;
  return dtype == DType::kFloat32 ? 4 : 2;
}

// The widest access a thread can make, and the alignment that the copy engine needs.
constexpr int kVectorBytes = 16;
// The unit in which the L2 cache reads and writes.
constexpr int kSectorBytes = 32;

struct Dims4 {
  int64_t n, c, h, w;
};

// A batch of images. Weights use n for the output channel and c for the input channel; a bias is
// (1, channels, 1, 1). Strides count elements. A view without data stands for an absent tensor.
struct View4 {
  void* data;
  DType dtype;
  Dims4 size;
  Dims4 stride;

  TNO_HOST_DEVICE bool present() const { return data != nullptr; }
  TNO_HOST_DEVICE int64_t numel() const { return size.n * size.c * size.h * size.w; }

  TNO_HOST_DEVICE int64_t offset(int64_t n, int64_t c, int64_t h, int64_t w) const {
    return n * stride.n + c * stride.c + h * stride.h + w * stride.w;
  }

  template <class T>
  TNO_HOST_DEVICE T& at(int64_t n, int64_t c, int64_t h, int64_t w) const {
    return static_cast<T*>(data)[offset(n, c, h, w)];
  }
};

inline View4 channels_last_view(void* data, DType dtype, const Dims4& size) {
  return {data, dtype, size, {size.h * size.w * size.c, 1, size.w * size.c, size.c}};
}

// The stride of a dimension of size 1 is never used, so it may be anything.
inline bool is_channels_last(const View4& view) {
  const Dims4 dense = channels_last_view(nullptr, view.dtype, view.size).stride;
  return (view.size.n == 1 || view.stride.n == dense.n) &&
         (view.size.c == 1 || view.stride.c == dense.c) &&
         (view.size.h == 1 || view.stride.h == dense.h) &&
         (view.size.w == 1 || view.stride.w == dense.w);
}

inline bool is_vector_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % kVectorBytes == 0;
}

}  // namespace tno
