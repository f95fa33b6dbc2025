// Copies an operand into aligned lines with the depth contiguous, and splits it if the mode asks.
//
// Bound by memory. A block reads a patch element by element, in the order that the source has in
// memory, and writes it 16 bytes at a time.
#include "core/launch.cuh"
#include "core/pack.cuh"
#include "mma/split.cuh"
#include "ops/matmul/tiles/kernels.h"

namespace tno::matmul::tiles {
namespace {

constexpr int kThreads = 256;
constexpr int kLines = 64;

template <Mode M>
__global__ void __launch_bounds__(kThreads)
    repack_patches(const View4 from, const View4 to, unsigned slices, unsigned bands) {
  using T = std::conditional_t<M == Mode::kHalf, uint16_t, float>;
  constexpr int kDepth = slice_depth(M), kPack = Vector<T>::kSize;
  constexpr int kPerThread = kLines * kDepth / kThreads;
  __shared__ T patch[kLines][kDepth + kPack / 4];  // One word more, so that columns span the banks.

  const int thread = static_cast<int>(threadIdx.x);
  const unsigned matrix = blockIdx.x / slices / bands;
  const auto matrices_across = static_cast<unsigned>(from.size.c);
  const int64_t n = matrix / matrices_across, c = matrix % matrices_across;
  const int64_t first_k = blockIdx.x % slices * kDepth;
  const int64_t first_line = blockIdx.x / slices % bands * kLines;
  const int lines_left = static_cast<int>(from.size.h - first_line);
  const int depth_left = static_cast<int>(from.size.w - first_k);

  const bool along = from.stride.w <= from.stride.h;
  const int line = along ? thread / kDepth : thread % kLines;
  const int k = along ? thread % kDepth : thread / kLines;
  const int line_step = along ? kThreads / kDepth : 0, k_step = along ? 0 : kThreads / kLines;
  const T* const source = &from.at<T>(n, c, first_line + line, first_k + k);
  const int64_t step = from.offset(0, 0, line_step, k_step);
  await_previous_kernel();
  release_next_kernel();

  T loaded[kPerThread];
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const bool inside = line + i * line_step < lines_left && k + i * k_step < depth_left;
    loaded[i] = inside ? source[i * step] : 0;
  }
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) patch[line + i * line_step][k + i * k_step] = loaded[i];
  __syncthreads();

#pragma unroll
  for (int turn = 0; turn < kPerThread / kPack; ++turn) {
    const int cell = (turn * kThreads + thread) * kPack, row = cell / kDepth, first = cell % kDepth;
    if (row >= lines_left || (!is_split(M) && first >= depth_left)) return;
    T values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = patch[row][first + i];
    if constexpr (is_split(M)) {
      uint32_t highs[kPack];
      take_high_parts<corrections_of(M)>(values, highs);
      uint32_t* const target = &to.at<uint32_t>(n, c, first_line + row, 2 * first_k + first);
      Pack<uint32_t, kPack> words;
      words.fill([&](int i) { return highs[i]; });
      words.store(target);
      words.fill([&](int i) {
        return correction_of<corrections_of(M), Side::kColumns>(values[i], highs[i]);
      });
      words.store(target + kDepth);
    } else {
      Pack<T, kPack> pack;
      pack.fill([&](int i) { return values[i]; });
      pack.store(&to.at<T>(n, c, first_line + row, first_k + first));
    }
  }
}

template <Mode M>
void launch_repack(const View4& from, const View4& to, const Context& context) {
  const auto slices = static_cast<unsigned>(ceil_div(from.size.w, slice_depth(M)));
  const auto bands = static_cast<unsigned>(ceil_div(from.size.h, kLines));
  const auto matrices = static_cast<unsigned>(from.size.n * from.size.c);
  launch<repack_patches<M>>(context, {matrices * bands * slices, kThreads}, from, to, slices,
                            bands);
}

}  // namespace

View4 repacked(const View4& view, Mode mode, const Context& context) {
  const View4 source = distinct(view);
  const auto [n, c, lines, depth] = source.size;
  const int64_t new_depth = is_split(mode) ? 2 * round_up(depth, slice_depth(mode)) : depth;
  // A line that fills a cache line starts on one.
  const int element = size_of(view.dtype);
  const int alignment = new_depth * element < kSliceBytes ? kVectorBytes : kSliceBytes;
  const int64_t line = round_up(new_depth, alignment / element), matrix = lines * line;
  const View4 copy{context.workspace->take(n * c * matrix * element),
                   view.dtype,
                   {view.size.n, view.size.c, lines, new_depth},
                   {n == 1 ? 0 : c * matrix, c == 1 ? 0 : matrix, line, 1}};
  if (mode == Mode::kHalf) launch_repack<Mode::kHalf>(source, copy, context);
  if (mode == Mode::kTf32) launch_repack<Mode::kTf32>(source, copy, context);
  if (mode == Mode::kBf16Corrections) launch_repack<Mode::kBf16Corrections>(source, copy, context);
  if (mode == Mode::kTf32Corrections) launch_repack<Mode::kTf32Corrections>(source, copy, context);
  return copy;
}

}  // namespace tno::matmul::tiles
