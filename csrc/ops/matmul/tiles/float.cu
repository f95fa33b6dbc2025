// float32 products, in TF32 or at full accuracy (mma/split.cuh).
//
// Bottleneck: the passes through memory that would prepare the operands, since wgmma neither
// transposes nor splits 32-bit values. Here one operand goes from shared memory
// through registers, which does both for free. The two warpgroups take turns: one prepares its next
// slice while the tensor cores multiply the other's.
#include "mma/split.cuh"
#include "ops/matmul/tiles/epilogue.cuh"
#include "ops/matmul/tiles/faint.cuh"
#include "ops/matmul/tiles/pipeline.cuh"

namespace tno::matmul::tiles {
namespace {

constexpr int kWords = 4;  // What a thread gives to one wgmma.
constexpr int kValues = kSteps * kWords;
constexpr int kFirstTurnBarrier = 1;

// Where in a stage this thread's values lie.
__device__ __forceinline__ void locate_values(uint32_t (&offsets)[kValues], const Operand& rows,
                                              int warp) {
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    const int row = warp * kWarpRows + i % 2 * 8 + lane_index() / 4;
    const int k = i / 2 * 4 + lane_index() % 4;
    offsets[i] = offset_of_value(rows.depth_is_contiguous, row, k);
  }
  pin_registers(offsets);
}

// sums = rows * columns, or += with `accumulate`. It only starts the work.
template <int Width, class T = float>
__device__ __forceinline__ void multiply_slice(float (&sums)[Width / 2], uint32_t (&rows)[kValues],
                                               const unsigned char* columns, bool accumulate) {
  const Descriptor<kSliceBytes> descriptor(columns, kEightLines);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    wgmma_from_registers<Width, T>(sums,
                                   reinterpret_cast<uint32_t (&)[kWords]>(rows[step * kWords]),
                                   descriptor.at(step * kStepBytes), accumulate || step > 0);
  }
}

__device__ __forceinline__ void await_turn(int group) {
  named_barrier_sync(kFirstTurnBarrier + group, kGroups * kGroupThreads);
}

__device__ __forceinline__ void pass_turn(int group) {
  named_barrier_arrive(kFirstTurnBarrier + 1 - group, kGroups * kGroupThreads);
}

// It only starts the work.
template <class Issue>
__device__ __forceinline__ void take_turn(int group, const Issue& issue) {
  await_turn(group);
  wgmma_fence();
  issue();
  wgmma_commit();
  pass_turn(group);
}

// What the copy engine brought, it has rounded already.
template <int Width>
__device__ __forceinline__ void add_tf32(float (&sums)[Width / 2], const float (&values)[kValues],
                                         const unsigned char* columns, bool is_rounded, int group) {
  uint32_t words[kValues];
#pragma unroll
  for (int i = 0; i < kValues; ++i) words[i] = __float_as_uint(values[i]);
  if (!is_rounded) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) words[i] = round_to_tf32(values[i]);
  }
  pin_registers(words);
  take_turn(group, [&] { multiply_slice<Width>(sums, words, columns, true); });
  wgmma_wait<0>();
  pin_registers(sums);
}

// The tensor cores truncate as they add, which over a long sum would lose several bits. So each
// slice starts from zero, with the small terms first, and is added to the sums outside them.
template <Mode M, int Width>
__device__ __forceinline__ void add_split(float (&sums)[Width / 2], float (&partial)[Width / 2],
                                          float (&values)[kValues],
                                          const SplitSlice<M, Width>& slice, int group) {
  const unsigned char* const column_highs = slice.stage + kRowOperandBytes;
  const unsigned char* const column_corrections = column_highs + Width * kSliceBytes;
  uint32_t highs[kValues], corrections[kValues];
  take_high_parts<corrections_of(M)>(values, highs);
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    corrections[i] = correction_of<corrections_of(M), Side::kRows>(values[i], highs[i]);
  }
  pin_registers(highs);
  pin_registers(corrections);
  take_turn(group, [&] {
    if constexpr (M == Mode::kBf16Corrections) {
      multiply_slice<Width, __nv_bfloat16>(partial, corrections, column_corrections, false);
    } else {
      multiply_slice<Width>(partial, corrections, column_highs, false);
      multiply_slice<Width>(partial, highs, column_corrections, true);
    }
    multiply_slice<Width>(partial, highs, column_highs, true);
  });
  pin_registers(values);
  const bool is_faint = slice.is_faint(values);
  wgmma_wait<0>();
  pin_registers(partial);
  if (is_faint) slice.multiply_plainly(partial);
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) sums[i] += partial[i];
}

template <Mode M, int Width>
__global__ void __launch_bounds__(kThreads, 1) float_tiles(const __grid_constant__ Params p) {
#if TNO_HOPPER_PASS
  run_block<M, Width>(p, [&](const Stages& stages, int warp) {
    const int group = warp / kWarpsPerGroup;
    RingCursor at{p.stages};
    Outbox<Width> outbox(p, warp);
    [[maybe_unused]] float partial[Width / 2] = {};
    uint32_t offsets[kValues];
    locate_values(offsets, p.rows, warp);
    if (group == 1) pass_turn(group);
    for_each_tile(p, [&](const Tile& tile) {
      float sums[Width / 2] = {};
      pin_registers(sums);
      int slices = tile.slices;
      do {
        const unsigned char* const stage = stages.first + at.slot * kStageBytes<M, Width>;
        stages.ring.await_filled(at);
        float values[kValues];
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          values[i] = *reinterpret_cast<const float*>(stage + offsets[i]);
        }
        if constexpr (is_split(M)) {
          add_split<M, Width>(sums, partial, values, {p, tile, stage, warp}, group);
        } else {
          add_tf32<Width>(sums, values, stage + kRowOperandBytes, !p.rows.in_words, group);
        }
        stages.release(at.slot);
        at.advance();
      } while (--slices > 0);
      if (p.output.stride.w != 1) return outbox.store_transposed(sums, tile);
      outbox.template store<float>(sums, tile);
    });
    outbox.drain();
    if (group == 0) await_turn(group);
  });
#endif
}

template <Mode M>
void launch_float(const Job& job, const Context& context) {
  with_width<M>(job.tiling, [&]<int Width>(std::integral_constant<int, Width>) {
    launch_tiles<float_tiles<M, Width>, M, Width>(job, context);
  });
}

}  // namespace

void multiply_float(const Job& job, const Context& context) {
  if (job.mode == Mode::kTf32) return launch_float<Mode::kTf32>(job, context);
  if (job.mode == Mode::kBf16Corrections) return launch_float<Mode::kBf16Corrections>(job, context);
  launch_float<Mode::kTf32Corrections>(job, context);
}

}  // namespace tno::matmul::tiles
