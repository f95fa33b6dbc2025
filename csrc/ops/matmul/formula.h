// A batch of matrix products: each output is a row of a times a column of b.
#pragma once

#include "core/context.h"
#include "core/index.h"

namespace tno::matmul {

// In each view n and c count matrices, h rows and w columns. All three have the same n and c: an
// operand that is broadcast has a stride of 0 there. The output is contiguous and aligned.
struct Product {
  View4 a, b, output;

  TNO_HOST_DEVICE int64_t batch() const { return output.size.n * output.size.c; }
  TNO_HOST_DEVICE int64_t rows() const { return output.size.h; }
  TNO_HOST_DEVICE int64_t columns() const { return output.size.w; }
  TNO_HOST_DEVICE int64_t depth() const { return a.size.w; }
};

template <class T>
struct RowTimesColumn {
  Product product;

  TNO_HOST_DEVICE void operator()(int64_t index) const {
    const auto& [a, b, output] = product;
    const auto [n, c, row, column] = coordinates_of(output, index);
    double sum = 0;
    for (int64_t k = 0; k < product.depth(); ++k) {
      sum += double{widen(a.at<T>(n, c, row, k))} * widen(b.at<T>(n, c, k, column));
    }
    output.at<T>(n, c, row, column) = narrow<T>(sum);
  }
};

void naive(const Product& product, const Context& context);

}  // namespace tno::matmul
