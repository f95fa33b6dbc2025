// An image batch on the device, in a given type and layout.
#pragma once

#include <string>

#include "driver/buffer.h"
#include "driver/case.h"
#include "driver/image.h"

namespace tno::testing {

double rounded(double value, DType dtype);

class Tensor {
 public:
  // Starts as NaN.
  Tensor(const std::string& name, const Dims4& size, const Storage& storage);
  Tensor(const std::string& name, const Image& image, const Storage& storage);
  Tensor(const std::string& name, const Placement& placement);
  Tensor(const std::string& name, const Image& image, const Placement& placement);

  const std::string& name() const { return buffer_.name(); }
  const View4& view() const { return placement_.view; }
  View4 view_if(bool wanted) const { return wanted ? view() : View4{}; }

  // Both throw if anything was written that should not have been.
  Image read() const;
  void require_unchanged() const;

 private:
  size_t byte_offset(const Dims4& at) const;

  Placement placement_;
  Buffer buffer_;
  Bytes initial_;
};

}  // namespace tno::testing
