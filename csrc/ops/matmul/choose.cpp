// Which tuned kernel takes a product. Plain host code: it needs no GPU.
#include <algorithm>

#include "ops/matmul/portable/tiling.h"
#include "ops/matmul/small/tiling.h"
#include "ops/matmul/tiles/tiling.h"
#include "ops/matmul/tuned.h"

namespace tno::matmul {
namespace {

constexpr Choice kSmall{Family::kSmall, "small"};

constexpr int64_t kMostIndices = int64_t{1} << 30;  // For the kernels that count in 32 bits.

// Across its lines a matrix gets a block for each strip, which very many small strips would waste.
bool suits_vector(const Product& product) {
  constexpr int64_t kWarp = 32, kSmallStrip = 1024, kManyStrips = 1500;
  if (product.rows() != 1 && product.columns() != 1) return false;
  const int64_t step = product.depth() == 1 ? 0 : std::max(product.a.stride.w, product.b.stride.h);
  if (std::max(product.output.numel(), step) >= kMostIndices) return false;
  const View4 matrix = product.columns() == 1 ? product.a : transposed(product.b);
  if (runs_along_rows(matrix)) return true;
  const int pack = kVectorBytes / size_of(matrix.dtype);
  const int64_t lines = matrix.size.h;
  const int64_t strip = std::min(lines, kWarp * (moves_by(transposed(matrix), pack) ? pack : 1));
  return strip * product.depth() > kSmallStrip || product.depth() > small::kMaxDepth ||
         product.batch() * ceil_div(lines, strip) < kManyStrips;
}

// It counts in whole bands of rows, so its indices may reach one band beyond the output.
bool suits_outer(const Product& product) {
  const int band = kVectorBytes / size_of(product.output.dtype);
  return product.depth() == 1 && product.batch() == 1 && product.columns() >= band &&
         (product.rows() + band) * product.columns() < kMostIndices;
}

Choice fastest(const Product& product, bool allow_tf32, double small_time, const GpuInfo& gpu) {
  const Plan portable = portable::plan_product(product, is_strict(product, allow_tf32), gpu);
  const Plan tiles =
      gpu.capability == kHopper ? tiles::plan_product(product, allow_tf32, gpu) : Plan{};
  if (small_time < std::min(portable.time, tiles.time)) return kSmall;
  // The estimates are for one product repeated. Between others, as in a backward pass, the
  // portable kernels lose about this much.
  constexpr double kAmongOthers = 0.5;
  if (tiles.time < portable.time + kAmongOthers)
    return {Family::kTiles, "tiles", tiles.tiling, tiles.rest};
  return {Family::kPortable, "portable", portable.tiling};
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

Choice choose(const Product& product, bool allow_tf32, const GpuInfo& gpu) {
  if (product.a.dtype == DType::kFloat64) return {Family::kNone, "float64 has no tuned kernel"};
  if (product.output.numel() == 0 || product.depth() == 0) return kSmall;
  if (suits_outer(product)) return {Family::kOuter, "outer"};
  if (suits_vector(product)) return {Family::kVector, "vector"};
  const std::optional<small::Share> share = small::share_of(product, gpu);
  if (gpu.capability < kAmpere) {
    return share ? kSmall
                 : Choice{Family::kNone, "matrices this large need an Ampere or later GPU"};
  }
  // Weighing the others would take the host longer than the GPU needs for the whole product.
  constexpr int64_t kTinyMultiplies = 4096;
  if (share && product.output.numel() * product.depth() <= kTinyMultiplies) return kSmall;
  // The copy engine's coordinates have 32 bits, and a split operand is twice as deep.
  constexpr int64_t kMaxSize = int64_t{1} << 29;
  if (std::max({product.batch(), product.rows(), product.columns(), product.depth()}) > kMaxSize) {
    return share ? kSmall
                 : Choice{Family::kNone, "a side of a matrix, and the batch, may be 2^29 long"};
  }
  return fastest(product, allow_tf32, share ? small::estimate(product, *share, gpu) : Plan{}.time,
                 gpu);
}

bool runs_along_rows(const View4& view) {
  // A stride that is never used, or that repeats one value, leads to no neighbour.
  const auto distance = [](int64_t size, int64_t stride) {
    return size == 1 || stride == 0 ? INT64_MAX : stride;
  };
  return distance(view.size.w, view.stride.w) <= distance(view.size.h, view.stride.h);
}

bool moves_by(const View4& view, int count) {
  if (count == 1) return true;
  const auto fits = [&](int64_t size, int64_t stride) { return size == 1 || stride % count == 0; };
  return reinterpret_cast<uintptr_t>(view.data) % (count * size_of(view.dtype)) == 0 &&
         view.stride.w == 1 && view.size.w % count == 0 && fits(view.size.h, view.stride.h) &&
         fits(view.size.c, view.stride.c) && fits(view.size.n, view.stride.n);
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
