// Products too small for tiles, on any GPU.
//
// Bottleneck: latency. As in the naive kernel each thread makes one output, but it finds its place
// without dividing, and has a whole stretch of its row and column in flight at once.
#include "core/divisor.h"
#include "core/element.cuh"
#include "core/launch.cuh"
#include "core/pack.cuh"
#include "ops/matmul/tuned.h"

namespace tno::matmul {
namespace {

constexpr int kThreads = 128;
constexpr int kBlocksPerMultiprocessor = 8;

template <class T>
struct Walk {
  const T *row, *column;
  int left;
  float sum = 0;

  // Takes Count terms at a time while as many are left.
  template <int Count>
  __device__ __forceinline__ void advance(const Product& product) {
#pragma unroll 1
    for (; left >= Count; left -= Count) {
      Pack<T, 1> from_row[Count], from_column[Count];
#pragma unroll
      for (int k = 0; k < Count; ++k, row += product.a.stride.w, column += product.b.stride.h) {
        from_row[k].load(row);
        from_column[k].load(column);
      }
#pragma unroll
      for (int k = 0; k < Count; ++k) sum += widen(from_row[k][0]) * widen(from_column[k][0]);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    small_products(const __grid_constant__ Product product, Divisor columns, Divisor rows,
                   Divisor matrices_across, uint32_t outputs) {
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  uint32_t n = index;
  const uint32_t column = columns.split(n), row = rows.split(n), c = matrices_across.split(n);
  Walk<T> walk{&product.a.at<T>(n, c, row, 0), &product.b.at<T>(n, c, 0, column),
               static_cast<int>(product.depth())};
  await_previous_kernel();
  release_next_kernel();
  if (index >= outputs) return;
  walk.template advance<16>(product);
  walk.template advance<4>(product);
  walk.template advance<1>(product);
  static_cast<T*>(product.output.data)[index] = narrow<T>(walk.sum);
}

}  // namespace

void multiply_small(const Product& product, const Context& context) {
  const auto outputs = static_cast<uint32_t>(product.output.numel());
  if (outputs == 0) return;
  const Divisor columns(product.columns()), rows(product.rows()), across(product.output.size.c);
  with_element(product.a.dtype, [&]<class T>(T) {
    launch<small_products<T>>(context, {ceil_div(outputs, kThreads), kThreads}, product, columns,
                              rows, across, outputs);
  });
}

}  // namespace tno::matmul
