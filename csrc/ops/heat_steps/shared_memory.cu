// The two textbook ways to stage a stencil in shared memory, so that a block loads each cell once
// and not four times. Both still cross global memory at every step, which is what tuned/ avoids.
#include <algorithm>

#include "core/for_each.cuh"
#include "ops/heat_steps/formula.h"

namespace tno::heat {
namespace {

constexpr int kSide = 16;  // A block has kSide x kSide threads.

// A thread's place in one of the grids. It may lie outside.
template <class F>
struct Place {
  const Pass& pass;
  int64_t grid, row, column;

  __device__ bool inside(int down = 0, int right = 0) const {
    return row + down >= 0 && row + down < pass.height && column + right >= 0 &&
           column + right < pass.width;
  }
  __device__ int64_t index() const { return (grid * pass.height + row) * pass.width + column; }

  __device__ F load(int down = 0, int right = 0) const {
    if (!inside(down, right)) return 0;
    return static_cast<const F*>(pass.from)[index() + down * pass.width + right];
  }

  __device__ void store_next(const F* staged, int pitch) const {
    if (inside())
      static_cast<F*>(pass.to)[index()] = next_value_at(pass, row, column, staged, pitch);
  }
};

// Every thread computes a cell, and those on the block's edge also load the halo around it.
struct Halo {
  static constexpr int kComputed = kSide;

  template <class F>
  __device__ static void step(const Place<F>& place) {
    __shared__ F staged[kSide + 2][kSide + 2];
    const int y = threadIdx.y + 1, x = threadIdx.x + 1;
    staged[y][x] = place.load();
    if (y == 1) staged[0][x] = place.load(-1, 0);
    if (y == kSide) staged[kSide + 1][x] = place.load(1, 0);
    if (x == 1) staged[y][0] = place.load(0, -1);
    if (x == kSide) staged[y][kSide + 1] = place.load(0, 1);
    __syncthreads();
    place.store_next(&staged[y][x], kSide + 2);
  }
};

// Every thread loads one cell, and those on the block's edge compute nothing. So blocks overlap.
struct Tile {
  static constexpr int kComputed = kSide - 2;

  template <class F>
  __device__ static void step(const Place<F>& place) {
    __shared__ F staged[kSide][kSide];
    const int y = threadIdx.y, x = threadIdx.x;
    staged[y][x] = place.load();
    __syncthreads();
    if (is_inner(y, kSide) && is_inner(x, kSide)) place.store_next(&staged[y][x], kSide);
  }
};

// The loops turn more than once only where the grids outgrow a launch's limits.
template <class Method, class F>
__global__ void staged_kernel(const __grid_constant__ Pass pass) {
  constexpr int64_t kStride = Method::kComputed, kMargin = (kSide - kStride) / 2;
  await_previous_kernel();
  release_next_kernel();
  const int64_t column = blockIdx.x * kStride + threadIdx.x - kMargin;
  for (int64_t grid = blockIdx.z; grid < pass.count; grid += gridDim.z) {
    for (int64_t top = blockIdx.y * kStride; top < pass.height; top += gridDim.y * kStride) {
      Method::step(Place<F>{pass, grid, top + threadIdx.y - kMargin, column});
      __syncthreads();
    }
  }
}

template <class Method>
void staged_step(const Pass& pass, const Context& context) {
  constexpr int64_t kMostInYOrZ = 65535;
  const dim3 blocks(ceil_div(pass.width, Method::kComputed),
                    std::min(ceil_div(pass.height, Method::kComputed), kMostInYOrZ),
                    std::min(pass.count, kMostInYOrZ));
  with_state_type(pass.dtype, [&]<class F>(F) {
    launch<staged_kernel<Method, F>>(context, {blocks, dim3(kSide, kSide)}, pass);
  });
}

}  // namespace

void halo_step(const Pass& pass, const Context& context) { staged_step<Halo>(pass, context); }
void tile_step(const Pass& pass, const Context& context) { staged_step<Tile>(pass, context); }

}  // namespace tno::heat
