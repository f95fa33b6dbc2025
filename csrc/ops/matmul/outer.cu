// A column times a row, which is the matrix's gradient in a product with a vector. On any GPU.
//
// Bottleneck: writing the result. It is cut into aligned packs whatever the length of its rows, and
// a thread's packs lie a whole number of rows apart, so that it loads their columns only once.
#include "core/element.cuh"
#include "core/launch.cuh"
#include "core/pack.cuh"
#include "ops/matmul/tuned.h"

namespace tno::matmul {
namespace {

constexpr int kThreads = 256;

template <class T>
__global__ void __launch_bounds__(kThreads)
    outer_packs(const __grid_constant__ Product product, Divisor columns, uint32_t rows_per_turn) {
  constexpr int kPack = Vector<T>::kSize;
  const auto count = static_cast<uint32_t>(product.rows() * product.columns());
  const auto last_row = static_cast<uint32_t>(product.rows() - 1);
  const auto step = static_cast<uint32_t>(rows_per_turn * product.columns());
  const uint32_t first = (blockIdx.x * kThreads + threadIdx.x) * kPack;
  uint32_t row = first;
  const uint32_t column = columns.split(row);
  const auto left = static_cast<uint32_t>(product.columns()) - column;  // In the pack's first row.
  await_previous_kernel();
  release_next_kernel();
  if (first >= min(step, count)) return;

  const auto row_factor = [&](uint32_t i) { return product.a.at<T>(0, 0, min(i, last_row), 0); };
  T upper = row_factor(row), lower = row_factor(row + 1), factors[kPack];
#pragma unroll
  for (uint32_t i = 0; i < kPack; ++i) {
    factors[i] = product.b.at<T>(0, 0, 0, i < left ? column + i : i - left);
  }
  T* const output = static_cast<T*>(product.output.data);
#pragma unroll 1
  for (uint32_t index = first; index < count; index += step) {
    Pack<T, kPack> pack;
    pack.fill([&](uint32_t i) { return widen(i < left ? upper : lower) * widen(factors[i]); });
    row += rows_per_turn;
    upper = row_factor(row);
    lower = row_factor(row + 1);
    if (index + kPack <= count) {
      pack.store_global(output + index);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (index + i < count) output[index + i] = pack[i];
    }
  }
}

}  // namespace

void multiply_outer(const Product& product, const Context& context) {
  constexpr int64_t kThreadsPerMultiprocessor = 1024;
  const int pack = kVectorBytes / size_of(product.output.dtype);
  // A band of `pack` rows is a whole number of packs, one for each column.
  const int64_t room = kThreadsPerMultiprocessor * context.gpu.multiprocessors / product.columns();
  const int64_t bands = std::clamp<int64_t>(room, 1, ceil_div(product.rows(), pack));
  const auto blocks = static_cast<unsigned>(ceil_div(bands * product.columns(), kThreads));
  with_element(product.output.dtype, [&]<class T>(T) {
    launch<outer_packs<T>>(context, {blocks, kThreads}, product, Divisor(product.columns()),
                           static_cast<uint32_t>(bands * pack));
  });
}

}  // namespace tno::matmul
