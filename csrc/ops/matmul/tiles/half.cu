// bfloat16 and float16 products.
//
// Bottleneck: the tensor cores, provided that nothing else holds them up. wgmma reads 16-bit
// operands from shared memory in either order, so no layout needs a transpose, and the copy engine
// takes a tile's results away while the next tile is multiplied.
#include "ops/matmul/tiles/epilogue.cuh"
#include "ops/matmul/tiles/pipeline.cuh"

namespace tno::matmul::tiles {
namespace {

constexpr int kDepth = slice_depth(Mode::kHalf);

template <Major Order>
__device__ __forceinline__ uint64_t step_of(const unsigned char* slice, int step) {
  if (Order == Major::kK) return Descriptor<kSliceBytes>(slice, kEightLines).at(step * kStepBytes);
  return Descriptor<kSliceBytes>(slice, kEightLines, kDepth * kSliceBytes)
      .at(step * kDepth / kSteps * kSliceBytes);
}

template <class T, int Width, Major Rows, Major Columns>
__device__ __forceinline__ void multiply(float (&sums)[Width / 2], const Stages& stages,
                                         RingCursor& at, int group, int slices) {
  // A stage is released one turn late, when the products that read it are known to have finished.
  int spent = -1;
  do {
    const unsigned char* const stage = stages.first + at.slot * kStageBytes<Mode::kHalf, Width>;
    stages.ring.await_filled(at);
    if (stages.has_words) fence_async_proxy();
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma<T, Width, Rows, Columns>(
          sums, step_of<Rows>(stage + group * (kRowOperandBytes / kGroups), step),
          step_of<Columns>(stage + kRowOperandBytes, step), step > 0 || spent >= 0);
    }
    wgmma_commit();
    wgmma_wait<1>();
    stages.release(spent);
    spent = at.slot;
    at.advance();
  } while (--slices > 0);
  wgmma_wait<0>();
  pin_registers(sums);
  stages.release(spent);
}

template <class T, int Width>
__global__ void __launch_bounds__(kThreads, 1) half_tiles(const __grid_constant__ Params p) {
#if TNO_HOPPER_PASS
  run_block<Mode::kHalf, Width>(p, [&](const Stages& stages, int warp) {
    const int group = warp / kWarpsPerGroup;
    RingCursor at{p.stages};
    Outbox<Width> outbox(p, warp);
    float sums[Width / 2] = {};
    for_each_tile(p, [&](const Tile& tile) {
      if (p.rows.depth_is_contiguous && p.columns.depth_is_contiguous) {
        multiply<T, Width, Major::kK, Major::kK>(sums, stages, at, group, tile.slices);
      } else if (p.rows.depth_is_contiguous) {
        multiply<T, Width, Major::kK, Major::kMN>(sums, stages, at, group, tile.slices);
      } else if (p.columns.depth_is_contiguous) {
        multiply<T, Width, Major::kMN, Major::kK>(sums, stages, at, group, tile.slices);
      } else {
        multiply<T, Width, Major::kMN, Major::kMN>(sums, stages, at, group, tile.slices);
      }
      if (p.jobs.parts() > 1) return outbox.template store<float>(sums, tile);
      outbox.template store<T>(sums, tile);
    });
    outbox.drain();
  });
#endif
}

template <class T>
void launch_half(const Job& job, const Context& context) {
  with_width<Mode::kHalf>(job.tiling, [&]<int Width>(std::integral_constant<int, Width>) {
    launch_tiles<half_tiles<T, Width>, Mode::kHalf, Width>(job, context);
  });
}

}  // namespace

void multiply_half(const Job& job, const Context& context) {
  if (job.rows.dtype == DType::kFloat16) return launch_half<__half>(job, context);
  launch_half<__nv_bfloat16>(job, context);
}

}  // namespace tno::matmul::tiles
