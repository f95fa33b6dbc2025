// Products on the mma.sync tensor cores of Ampere and later GPUs, a tile to a block.
//
// Bottleneck: for large products the tensor cores; for the small, batched and skinny ones that
// Hopper also sends here, latency. Tiles go down to 32 x 32 and several blocks share a
// multiprocessor, so such products still fill the GPU with loads. Where the tiles are too few for
// that, several groups of warps share a tile's depth. An operand is read where it lies, in either
// order and at any alignment, so most products take one launch.
#include "ops/matmul/portable/block.cuh"
#include "ops/matmul/repack.h"

namespace tno::matmul {
namespace {

using namespace portable;

template <class T, bool Strict, Shape S>
using TileOf = BlockTile<T, Strict, S.height, S.width, S.warps_across, S.stages>;

template <class BlockShape, bool InChunks, int Groups>
__global__ void __launch_bounds__((Groups * kThreads), 1)
    portable_tiles(const __grid_constant__ Params p) {
  const Block<BlockShape, InChunks> block(p, blockIdx.x);
  await_previous_kernel();
  release_next_kernel();
  [[maybe_unused]] const bool done = block.multiply_on_tensor_cores();
  if constexpr (BlockShape::kStrict) {
    if (!done) block.multiply_plainly();
  }
  block.store();
}

void copy_into_chunks(Params& p, const Context& context) {
  const auto if_ragged = [](Operand& each) {
    return each.access == Access::kChunks ? nullptr : &each.view;
  };
  align_operands(if_ragged(p.rows), if_ragged(p.columns), context);
  for (Operand* each : {&p.rows, &p.columns}) {
    each->view.size.w = round_up(each->view.size.w, kVectorBytes / size_of(each->view.dtype));
    each->access = Access::kChunks;
  }
}

template <class T, bool Strict, int Index = 0>
void launch_tiles(Params p, const Tiling& tiling, const Context& context) {
  constexpr Shape kShape = shapes(Strict)[Index];
  if constexpr (Index + 1 < kShapes) {
    if (tiling.height != kShape.height || tiling.width != kShape.width)
      return launch_tiles<T, Strict, Index + 1>(p, tiling, context);
  }
  using BlockShape = TileOf<T, Strict, kShape>;
  p.group_bytes = group_bytes(kShape, tiling);
  p.group_slices = tiling.part_slices / tiling.groups;
  const LaunchShape grid{p.jobs.count(), dim3(kThreads, tiling.groups),
                         tiling.groups * p.group_bytes};
  if constexpr (kShape.ragged_blocks == 0) {
    copy_into_chunks(p, context);
  } else if (p.rows.access != Access::kChunks || p.columns.access != Access::kChunks) {
    return launch<portable_tiles<BlockShape, false, kShape.ragged_blocks>>(context, grid, p);
  }
  launch<portable_tiles<BlockShape, true, kShape.blocks>>(context, grid, p);
}

}  // namespace

void multiply_portable(const Product& product, const Tiling& tiling, bool allow_tf32,
                       const Context& context) {
  const View4 first = first_part(product.output, tiling.parts, context);
  Params p{describe(product.a), describe(transposed(product.b)), every_part(first, tiling),
           Jobs(tiling, first.size)};
  p.steps = ceil_div(product.depth() * size_of(product.a.dtype), kSliceBytes / kSlices);
  if (is_strict(product, allow_tf32)) {
    launch_tiles<float, true>(p, tiling, context);
  } else {
    with_element(product.a.dtype, [&]<class T>(T) { launch_tiles<T, false>(p, tiling, context); });
  }
  sum_parts(first, tiling.parts, product.output, context);
}

}  // namespace tno::matmul
