#include "driver/tensor.h"

#include <cstring>

#include "core/element.cuh"

namespace tno::testing {
namespace {

void encode(double value, DType dtype, unsigned char* bytes) {
  with_element(dtype, [&](auto element) {
    element = static_cast<decltype(element)>(static_cast<float>(value));
    memcpy(bytes, &element, sizeof element);
  });
}

double decode(const unsigned char* bytes, DType dtype) {
  float value = 0;
  with_element(dtype, [&](auto element) {
    memcpy(static_cast<void*>(&element), bytes, sizeof element);
    value = static_cast<float>(element);
  });
  return value;
}

}  // namespace

double rounded(double value, DType dtype) {
  unsigned char bytes[sizeof(float)];
  encode(value, dtype, bytes);
  return decode(bytes, dtype);
}

Tensor::Tensor(const std::string& name, const Dims4& size, const Storage& storage)
    : Tensor(name, place(size, storage)) {}

Tensor::Tensor(const std::string& name, const Image& image, const Storage& storage)
    : Tensor(name, image, place(image.size, storage)) {}

Tensor::Tensor(const std::string& name, const Placement& placement)
    : placement_(placement),
      buffer_(name, placement.end * size_of(placement.view.dtype)),
      initial_(buffer_.size(), kUnwritten) {
  placement_.view.data = buffer_.data() + byte_offset({});
}

Tensor::Tensor(const std::string& name, const Image& image, const Placement& placement)
    : Tensor(name, placement) {
  for_each_index(image.size, [&](const Dims4& at) {
    encode(image[at], view().dtype, &initial_[byte_offset(at)]);
  });
  buffer_.write(initial_);
}

Image Tensor::read() const {
  Bytes bytes = buffer_.read();
  Image image(view().size);
  for_each_index(image.size, [&](const Dims4& at) {
    const size_t offset = byte_offset(at);
    image[at] = decode(&bytes[offset], view().dtype);
    memcpy(&bytes[offset], &initial_[offset], size_of(view().dtype));
  });
  if (bytes != initial_) throw std::runtime_error(name() + ": written between its elements");
  return image;
}

void Tensor::require_unchanged() const {
  if (buffer_.read() != initial_) throw std::runtime_error(name() + ": must not be written");
}

size_t Tensor::byte_offset(const Dims4& at) const {
  return (placement_.first + view().offset(at.n, at.c, at.h, at.w)) * size_of(view().dtype);
}

}  // namespace tno::testing
