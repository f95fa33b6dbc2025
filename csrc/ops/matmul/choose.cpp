// Which tuned kernel takes a product. Plain host code: it needs no GPU.
#include <algorithm>

#include "ops/matmul/tuned.h"

namespace tno::matmul {
namespace {

constexpr int kHopper = 90;

// A thread for each output beats tiles that would be nearly empty, or not repay their set-up.
bool is_small(const Product& product) {
  constexpr int64_t kMaxDepth = 64;
  constexpr int64_t kMaxMatrixOutputs = 256;
  constexpr int64_t kMaxMultiplies = int64_t{1} << 20;
  const int64_t outputs = product.output.numel();
  if (outputs == 0) return true;
  if (product.depth() > kMaxDepth || outputs > INT32_MAX) return false;
  return outputs * product.depth() <= kMaxMultiplies ||
         product.rows() * product.columns() <= kMaxMatrixOutputs;
}

}  // namespace

Product folded(Product product) {
  auto& [a, b, output] = product;
  for (const auto batch : {&Dims4::c, &Dims4::n}) {
    if (output.size.*batch == 1) continue;
    if (b.stride.*batch != 0) break;
    if (a.size.h == 1) a.stride.h = a.stride.*batch;
    if (a.stride.*batch != a.size.h * a.stride.h) break;
    a.size.h = output.size.h *= output.size.*batch;
    a.size.*batch = b.size.*batch = output.size.*batch = 1;
  }
  return product;
}

Choice choose(const Product& product, const GpuInfo& gpu) {
  if (product.a.dtype == DType::kFloat64) return {Family::kNone, "float64 has no tuned kernel"};
  if (is_small(product)) return {Family::kSmall, "small"};
  if (product.depth() == 0) return {Family::kNone, "the inner size is 0"};
  if (product.rows() == 1 || product.columns() == 1) return {Family::kVector, "vector"};
  if (gpu.capability != kHopper) {
    return {Family::kNone, "matrices this large need a Hopper GPU and an sm_90a build"};
  }
  // The copy engine's coordinates have 32 bits, and a split operand is twice as deep.
  constexpr int64_t kMaxSize = int64_t{1} << 29;
  if (std::max({product.batch(), product.rows(), product.columns(), product.depth()}) > kMaxSize) {
    return {Family::kNone, "a side of a matrix, and the batch, may be 2^29 long"};
  }
  return {Family::kTiles, "tiles"};
}

bool has_aligned_rows(const View4& view) {
  const auto is_aligned = [&](int64_t size, int64_t stride) {
    return size == 1 || stride * size_of(view.dtype) % kVectorBytes == 0;
  };
  return is_vector_aligned(view.data) && (view.size.w == 1 || view.stride.w == 1) &&
         is_aligned(view.size.h, view.stride.h) && is_aligned(view.size.c, view.stride.c) &&
         is_aligned(view.size.n, view.stride.n);
}

}  // namespace tno::matmul
