// Copies a float32 operand into aligned lines with the depth contiguous, and may split it.
//
// Bound by memory. A block reads a patch element by element, in the order that the source has in
// memory, and writes it 16 bytes at a time.
#include "ops/matmul/repack.h"

#include "core/launch.cuh"
#include "core/pack.cuh"
#include "mma/split.cuh"

namespace tno::matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kLines = kBandRows;

template <bool Split, Corrections C = Corrections::kTf32>
__global__ void __launch_bounds__(kThreads)
    repack_patches(const View4 from, const View4 to, unsigned slices, unsigned bands, bool along,
                   Ready ready) {
  constexpr int kDepth = kSliceBytes / sizeof(float), kPack = Vector<float>::kSize;
  constexpr int kPerThread = kLines * kDepth / kThreads;
  __shared__ float patch[kLines]
                        [kDepth + kPack / 4];  // One word more, so that columns span the banks.

  const int thread = static_cast<int>(threadIdx.x);
  const unsigned matrix = blockIdx.x / slices / bands;
  const auto matrices_across = static_cast<unsigned>(from.size.c);
  const int64_t n = matrix / matrices_across, c = matrix % matrices_across;
  const int64_t first_k = blockIdx.x % slices * kDepth;
  const int64_t first_line = blockIdx.x / slices % bands * kLines;
  const int lines_left = static_cast<int>(from.size.h - first_line);
  const int depth_left = static_cast<int>(from.size.w - first_k);

  const int line = along ? thread / kDepth : thread % kLines;
  const int k = along ? thread % kDepth : thread / kLines;
  const int line_step = along ? kThreads / kDepth : 0, k_step = along ? 0 : kThreads / kLines;
  const float* const source = &from.at<float>(n, c, first_line + line, first_k + k);
  const int64_t step = from.offset(0, 0, line_step, k_step);
  await_data(ready);
  release_next_kernel();

  float loaded[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const bool inside = line + i * line_step < lines_left && k + i * k_step < depth_left;
    loaded[i] = inside ? source[i * step] : 0;
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) patch[line + i * line_step][k + i * k_step] = loaded[i];
  [[maybe_unused]] bool stays_whole = false;
  if constexpr (Split) {
    FaintValues faint;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) faint.note(loaded[i]);
    stays_whole = __syncthreads_or(faint.seen());
  } else {
    __syncthreads();
  }

#pragma unroll
  for (int turn = 0; turn < kPerThread / kPack; ++turn) {
    const int cell = (turn * kThreads + thread) * kPack, row = cell / kDepth, first = cell % kDepth;
    if (row >= lines_left || (!Split && first >= depth_left)) break;
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = patch[row][first + i];
    if constexpr (Split) {
      uint32_t highs[kPack];
      if (!stays_whole) take_high_parts<C>(values, highs);
      uint32_t* const target = &to.at<uint32_t>(n, c, first_line + row, 2 * first_k + first);
      Pack<uint32_t, kPack> words;
      words.fill([&](int i) { return stays_whole ? __float_as_uint(values[i]) : highs[i]; });
      words.store(target);
      words.fill([&](int i) {
        return stays_whole ? kUnsplit : correction_of<C, Side::kColumns>(values[i], highs[i]);
      });
      words.store(target + kDepth);
    } else {
      Pack<float, kPack> pack;
      pack.fill([&](int i) { return values[i]; });
      pack.store(&to.at<float>(n, c, first_line + row, first_k + first));
    }
  }
  if (ready == Ready::kAlready && blockIdx.x + 1 == gridDim.x) await_previous_kernel();
}

template <bool Split, Corrections C = Corrections::kTf32>
View4 copy_of(const View4& view, Ready ready, const Context& context) {
  const View4 from = distinct(view);
  const auto slices = static_cast<unsigned>(ceil_div(from.size.w * sizeof(float), kSliceBytes));
  const auto bands = static_cast<unsigned>(ceil_div(from.size.h, kLines));
  const auto blocks = static_cast<unsigned>(from.size.n * from.size.c) * bands * slices;
  const int64_t new_depth = Split ? int64_t{2} * slices * kSliceBytes / sizeof(float) : from.size.w;
  const View4 copy = take_copy(view, new_depth, context);
  launch<repack_patches<Split, C>>(context, {blocks, kThreads}, from, copy, slices, bands,
                                   runs_along_rows(from), ready);
  return copy;
}

}  // namespace

View4 take_copy(const View4& view, int64_t length, const Context& context) {
  const auto [n, c, lines, depth] = distinct(view).size;
  // A line that fills a cache line starts on one.
  const int element = size_of(view.dtype);
  const int alignment = length * element < kSliceBytes ? kVectorBytes : kSliceBytes;
  const int64_t line = round_up(length, alignment / element), matrix = lines * line;
  return {context.workspace->take(n * c * matrix * element),
          view.dtype,
          {view.size.n, view.size.c, lines, length},
          {n == 1 ? 0 : c * matrix, c == 1 ? 0 : matrix, line, 1}};
}

View4 repacked(const View4& view, Ready ready, const Context& context) {
  return copy_of<false>(view, ready, context);
}

View4 split_copy(const View4& view, Corrections corrections, Ready ready, const Context& context) {
  if (corrections == Corrections::kBf16) {
    return copy_of<true, Corrections::kBf16>(view, ready, context);
  }
  return copy_of<true, Corrections::kTf32>(view, ready, context);
}

}  // namespace tno::matmul
