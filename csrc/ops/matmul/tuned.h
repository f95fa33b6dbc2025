// The tuned matrix products, and the choice among them.
#pragma once

#include <cstdint>
#include <utility>

#include "ops/matmul/formula.h"
#include "ops/matmul/jobs.h"

namespace tno::matmul {

enum class Family : uint8_t { kNone, kSmall, kVector, kOuter, kPortable, kTiles };

struct Choice {
  Family family;
  const char* text;  // The family's name, or why there is none.
  Tiling tiling;     // Of the last two families.
  Tiling rest;       // If it has jobs, they are the rows or the columns that the first leaves out.
};

// The same product with as much of the batch as the strides allow counted as rows of one matrix.
Product folded(Product product);

Choice choose(const Product& product, bool allow_tf32, const GpuInfo& gpu);

void tuned(const Product& product, const Choice& choice, bool allow_tf32, const Context& context);

// What the families share. To them an operand is lines (h) by depth (w), so b is transposed.

inline View4 transposed(View4 view) {
  std::swap(view.size.h, view.size.w);
  std::swap(view.stride.h, view.stride.w);
  return view;
}

inline bool is_strict(const Product& product, bool allow_tf32) {
  return product.a.dtype == DType::kFloat32 && !allow_tf32;
}

inline Extent extent_of(const Product& product) {
  return {product.batch(), product.rows(), product.columns(),
          ceil_div(product.depth() * size_of(product.a.dtype), kSliceBytes)};
}

// Whether neighbours in memory lie in one row, rather than in one column.
bool runs_along_rows(const View4& view);

// Whether every row is made of aligned runs of `count` neighbours.
bool moves_by(const View4& view, int count);

// Whether every row is contiguous and starts at a multiple of 16 bytes.
bool has_aligned_rows(const View4& view);

// A product with too few outputs to fill the GPU is cut into parts along its depth. Each part
// writes a float32 copy of the output, and sum_parts adds the copies in a fixed order. This is the
// first copy; with one part it is the output itself, and nothing is left to add.
View4 first_part(const View4& output, int64_t parts, const Context& context);
void sum_parts(const View4& first, int64_t parts, const View4& output, const Context& context);

void multiply_small(const Product& product, const Context& context);
void multiply_vector(const Product& product, const Context& context);
void multiply_outer(const Product& product, const Context& context);
void multiply_portable(const Product& product, const Tiling& tiling, bool allow_tf32,
                       const Context& context);
void multiply_tiles(const Product& product, const Choice& choice, bool allow_tf32,
                    const Context& context);

}  // namespace tno::matmul
