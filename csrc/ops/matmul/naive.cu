// One thread per output element, which walks along a row of a and down a column of b.
#include "core/for_each.cuh"
#include "ops/matmul/formula.h"

namespace tno::matmul {

void naive(const Product& product, const Context& context) {
  with_cuda_dtype(product.a.dtype, [&]<class T>(T) {
    cuda_for_each(context, product.output.numel(), RowTimesColumn<T>{product});
  });
}

}  // namespace tno::matmul
