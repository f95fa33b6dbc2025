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

// Contiguous grids, one after another. Between steps their cells are float32 or float64.
struct Grids {
  DType dtype;
  int64_t count, height, width;

  TNO_HOST_DEVICE int64_t rows() const { return count * height; }
  TNO_HOST_DEVICE int64_t cells() const { return rows() * width; }
};

// One trip through memory. `from` and `to` do not overlap, and `to` is aligned for vectors.
struct Pass : Grids {
  Direction direction;
  const void* from;
  void* to;
  // Only a tuned kernel takes 16-bit ends, which it widens and rounds on the way.
  DType from_type = dtype, to_type = dtype;
};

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

template <class F>
TNO_HOST_DEVICE F pick(bool inner, F if_inner, F otherwise) {
  return inner ? if_inner : otherwise;
}

// What a cell's neighbours get from it. `inner` is a bool, or another type with a pick().
template <class F, class Inner>
TNO_HOST_DEVICE F handed_on(Direction direction, F value, Inner inner) {
  return direction == Direction::kForward ? value : pick(inner, value, F{0});
}

template <class F>
struct Neighbours {
  F up, down, left, right;
};

// The next value of a cell, from its own and the sum of what its neighbours hand on.
template <class F, class Inner>
TNO_HOST_DEVICE F next_from_sum(Direction direction, F sum, F own, Inner inner) {
  if (direction == Direction::kForward) return pick(inner, quarter_of(sum), own);
  // Adding -0 changes nothing, not even a zero's sign, so one instruction serves all cells.
  return std::fma(sum, F{0.25}, pick(inner, -F{0}, own));
}

template <class F, class Inner>
TNO_HOST_DEVICE F next_from(Direction direction, const Neighbours<F>& handed, F own, Inner inner) {
  const F sum = ((handed.up + handed.down) + handed.left) + handed.right;
  return next_from_sum(direction, sum, own, inner);
}

// value_at(down, right) and inner_at(down, right) describe the cell that far from this one. Cells
// outside the grid may hold any value.
template <class ValueAt, class InnerAt>
TNO_HOST_DEVICE auto next_value(Direction direction, const ValueAt& value_at,
                                const InnerAt& inner_at) {
  const auto from = [&](int down, int right) {
    return handed_on(direction, value_at(down, right), inner_at(down, right));
  };
  return next_from(direction, {from(-1, 0), from(1, 0), from(0, -1), from(0, 1)}, value_at(0, 0),
                   inner_at(0, 0));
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

// Calls body(F{}) with float or double.
template <class Body>
void with_state_type(DType dtype, const Body& body) {
  dtype == DType::kFloat64 ? body(double{}) : body(float{});
}

// One step each.
void naive_step(const Pass& pass, const Context& context);
void halo_step(const Pass& pass, const Context& context);
void tile_step(const Pass& pass, const Context& context);

// Takes all the steps, if they are many and the grids fit in the GPU's registers.
bool try_tuned_at_once(const Pass& pass, int64_t steps, const Context& context);
// Otherwise, how many steps tuned_steps should take in each pass, with `steps` to take.
int tuned_depth(const Grids& grids, int64_t steps, const GpuInfo& gpu);
// At most that many steps.
void tuned_steps(const Pass& pass, int steps, const Context& context);

}  // namespace tno::heat
