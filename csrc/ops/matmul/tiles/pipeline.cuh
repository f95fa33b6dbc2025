// What the tensor-core kernels share. Each block stays for the whole product and takes tiles in
// turn. One warpgroup keeps a ring of stages full, and two others multiply 64 rows each.
#pragma once

#include <algorithm>

#include "core/launch.cuh"
#include "core/tensor_map.h"
#include "ops/matmul/tiles/loads.cuh"
#include "ptx/wgmma.cuh"

namespace tno::matmul::tiles {

// Runs a block: multiply(stages, warp) in the first two warpgroups, and the loads in the third.
template <Mode M, int Width, class Multiply>
__device__ __forceinline__ void run_block(const Params& p, const Multiply& multiply) {
  unsigned char* const first = dynamic_shared_memory() + kOutboxBytes<Width>;
  const Stages stages{
      first, *reinterpret_cast<Ring<kMaxStages>*>(first + p.stages * kStageBytes<M, Width>),
      p.paired, p.rows.in_words || p.columns.in_words};
  const int warp = warp_index();
  const int multiplying_warps = p.rows.tile_lines / kWarpRows;
  if (warp == kMultiplyingWarps) {
    stages.ring.init(multiplying_warps << p.paired, stages.has_words ? 1 + kGroupThreads : 1);
    for (const Operand* operand : {&p.rows, &p.columns}) {
      if (operand->in_words) continue;
      prefetch_tensor_map(&operand->map);
      prefetch_tensor_map(&operand->last_map);
    }
  }
  __syncthreads();
  if (p.paired) meet_pair();
  await_data(p.ready);
  // Let in early, the blocks that add the parts would all crowd onto the few idle multiprocessors.
  if (p.jobs.parts() == 1) release_next_kernel();

  if (warp < kMultiplyingWarps) {
    raise_register_limit<is_split(M) ? 232 : 224>();
    if (M != Mode::kHalf || warp < multiplying_warps) multiply(stages, warp);
    if (p.ready == Ready::kAlready && blockIdx.x + 1 == gridDim.x) await_previous_kernel();
  } else {
    lower_register_limit<is_split(M) ? 40 : 56>();
    if (stages.has_words) return copy_tiles<M, Width>(p, stages);
    if (lane_index() == 0) load_tiles<M, Width>(p, stages);
  }
}

// The host's side

inline CUtensorMap map_rows(const View4& view, int box_rows, bool round_to_tf32 = false) {
  return make_tensor_map(view.data, view.dtype,
                         {{view.size.w, 1, kSliceBytes / size_of(view.dtype)},
                          {view.size.h, view.stride.h, box_rows},
                          {view.stride.c == 0 ? 1 : view.size.c, view.stride.c, 1},
                          {view.stride.n == 0 ? 1 : view.size.n, view.stride.n, 1}},
                         {kSliceBytes, round_to_tf32});
}

inline Operand describe(const View4& view, int tile_lines, int overlap, Mode mode) {
  const bool in_words = !is_loadable(view) && !is_loadable(transposed(view));
  const bool along = in_words ? runs_along_rows(view) : is_loadable(view);
  const int square = slice_depth(mode);
  const auto lines = static_cast<int>(view.size.h);
  Operand operand{.depth_is_contiguous = along,
                  .in_words = in_words,
                  .view = along ? view : transposed(view),
                  .lines = lines,
                  .tile_lines = tile_lines,
                  .n_step = view.stride.n != 0,
                  .c_step = view.stride.c != 0};
  if (in_words) return operand;
  const auto map = [&](int count) { return map_rows(operand.view, count, mode == Mode::kTf32); };
  operand.map = map(along ? std::min(lines, tile_lines) : square);
  const int last_lines = (lines - overlap - 1) % (tile_lines - overlap) + overlap + 1;
  const bool last_differs = along && lines > tile_lines && last_lines < tile_lines;
  operand.last_map = last_differs ? map(last_lines) : operand.map;
  return operand;
}

template <auto Kernel, Mode M, int Width>
void launch_tiles(const Job& job, const Context& context) {
  const Tiling& tiling = job.tiling;
  constexpr int kFixedBytes = kOutboxBytes<Width> + sizeof(Ring<kMaxStages>);
  const int room = context.gpu.shared_bytes_per_block - kFixedBytes;
  Params p{.rows = describe(job.rows, rows_per_block(tiling), 0, M),
           .columns = describe(job.columns, Width, tiling.overlap, M),
           .output = every_part(job.output, tiling),
           .jobs = Jobs(tiling, job.output.size),
           .stages = std::min(room / kStageBytes<M, Width>, kMaxStages),
           .paired = blocks_per_tile(tiling) - 1,
           .ready = job.ready};
  // Words in flight wait in the L1 cache, which has only what shared memory leaves.
  if (p.rows.in_words || p.columns.in_words) p.stages = kStagesInWords<Width>;
  p.output_is_mapped = is_loadable(p.output) && tiling.overlap == 0;
  if (p.output_is_mapped) p.output_map = map_rows(p.output, kWarpRows);
  const int64_t tiles_at_once =
      std::min<int64_t>(tiling.jobs, context.gpu.multiprocessors >> p.paired);
  const auto blocks = static_cast<unsigned>(tiles_at_once << p.paired);
  launch<Kernel>(context,
                 {blocks, kThreads, kFixedBytes + p.stages * kStageBytes<M, Width>, 1U << p.paired},
                 p);
}

// Calls body(width) with the tiling's width as a constant.
template <Mode M, int Width = max_width(M), class Body>
void with_width(const Tiling& tiling, const Body& body) {
  if (tiling.width == Width) return body(std::integral_constant<int, Width>{});
  if constexpr (Width > kWidthStep) with_width<M, Width - kWidthStep>(tiling, body);
}

}  // namespace tno::matmul::tiles
