// Jacobi sweeps of the heat equation. An inner cell becomes the mean of its four neighbours, and
// the outer ring keeps its values.
//
// The adjoint sweep carries gradients back through a step. Only inner cells read their neighbours,
// so only they hand gradient on; a cell of the ring keeps its own, and adds what it is handed.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/context.h"
#include "core/index.h"

namespace tno::heat {

enum class Direction : uint8_t { kForward, kAdjoint };

// Contiguous grids, one after another.
struct Grids {
  DType dtype;
  int64_t count, height, width;

  TNO_HOST_DEVICE int64_t rows() const { return count * height; }
  TNO_HOST_DEVICE int64_t cells() const { return rows() * width; }
};

// One trip through memory. `from` and `to` do not overlap.
struct Pass : Grids {
  Direction direction;
  const void* from;
  void* to;
};

inline bool has_aligned_rows(const Pass& pass) {
  return is_vector_aligned(pass.from) && is_vector_aligned(pass.to) &&
         pass.width * size_of(pass.dtype) % kVectorBytes == 0;
}

TNO_HOST_DEVICE bool is_inner(int64_t position, int64_t size) {
  return position > 0 && position < size - 1;
}

// nvcc would fuse a plain product into the next step's sum, which rounds denormals differently.
template <class F>
TNO_HOST_DEVICE F quarter_of(F sum) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(F) == sizeof(float)) return __fmul_rn(sum, 0.25F);
  if constexpr (sizeof(F) == sizeof(double)) return __dmul_rn(sum, 0.25);
#endif
  return sum * F{0.25};
}

// The next value of a cell. value_at(down, right) and inner_at(down, right) describe the cell that
// far from it. Cells outside the grid may hold any value.
template <class ValueAt, class InnerAt>
TNO_HOST_DEVICE auto next_value(Direction direction, const ValueAt& value_at,
                                const InnerAt& inner_at) {
  using F = decltype(value_at(0, 0));
  const bool forward = direction == Direction::kForward;
  const auto share = [&](int down, int right) {
    const F value = value_at(down, right);
    return forward || inner_at(down, right) ? value : F{0};
  };
  const F sum = ((share(-1, 0) + share(1, 0)) + share(0, -1)) + share(0, 1);
  const F on_ring = forward ? value_at(0, 0) : std::fma(sum, F{0.25}, value_at(0, 0));
  const F mean = quarter_of(sum);
  return inner_at(0, 0) ? mean : on_ring;
}

// The next value of the cell at (row, column) of its grid, given a copy of it at `cell` whose rows
// are `pitch` apart.
template <class F>
TNO_HOST_DEVICE F next_value_at(const Pass& pass, int64_t row, int64_t column, const F* cell,
                                int64_t pitch) {
  const auto inner_at = [&](int down, int right) {
    return is_inner(row + down, pass.height) && is_inner(column + right, pass.width);
  };
  // Of its neighbours a cell on the ring needs only an inner one, so nothing outside is read.
  const auto value_at = [&](int down, int right) {
    const bool needed = inner_at(0, 0) || inner_at(down, right) || (down == 0 && right == 0);
    return needed ? cell[down * pitch + right] : F{0};
  };
  return next_value(pass.direction, value_at, inner_at);
}

template <class F>
struct StepCell {
  Pass pass;

  TNO_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t row = index / pass.width % pass.height, column = index % pass.width;
    const F* cell = static_cast<const F*>(pass.from) + index;
    static_cast<F*>(pass.to)[index] = next_value_at(pass, row, column, cell, pass.width);
  }
};

// Between steps a grid is float32 or float64. Calls body(F{}) with the one that it is.
template <class Body>
void with_state_type(DType dtype, const Body& body) {
  dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

// One step each, in float32 or float64.
void naive_step(const Pass& pass, const Context& context);
void halo_step(const Pass& pass, const Context& context);
void tile_step(const Pass& pass, const Context& context);

// One step in any dtype.
void tuned_step(const Pass& pass, const Context& context);

// How many steps tuned_steps should take in each pass, when there are `steps` to take.
int tuned_depth(const Grids& grids, int64_t steps, const GpuInfo& gpu);
// At most that many steps, in float32 or float64.
void tuned_steps(const Pass& pass, int steps, const Context& context);

}  // namespace tno::heat
