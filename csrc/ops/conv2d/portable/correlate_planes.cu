// The weight and bias gradients of a 1x1 kernel on NCHW: input by output channels, summed over
// pixels.
//
// Bottleneck: memory, of which transposed copies would triple the traffic. Both operands already
// run along the sum, so they come into shared memory as they lie.
#include "core/pack.cuh"
#include "ops/conv2d/portable/kernels.h"
#include "ops/conv2d/portable/product.cuh"

namespace tno::conv2d::portable {
namespace {

struct Operand {
  Planes planes;
  Steps stride;
};

struct Params {
  Operand operands[2];  // The rows and the columns.
  Raster pixels;
  Divisor row_tiles, column_tiles, groups;
  int steps, splits;
  Partials partials;
  Ready ready;
};

// A thread copies the same piece of the step's pixels for several channels.
template <class T, int Piece>
__device__ __forceinline__ void copy_lines(const Params& p, const Operand& operand, int group,
                                           int first_channel, int lines, uint32_t first_pixel,
                                           unsigned char* stage) {
  constexpr int kPerChunk = Vector<T>::kSize, kPieces = kDepthBytes / sizeof(T) / Piece;
  constexpr int kLinesAtOnce = kThreads / kPieces;
  const View4& image = operand.planes.image;
  const int pixel = static_cast<int>(threadIdx.x % kPieces) * Piece;
  const int first_line = static_cast<int>(threadIdx.x / kPieces);
  const Place at = p.pixels.place(first_pixel + pixel);
  const int left =
      first_pixel + pixel < p.pixels.size ? operand.planes.channels - first_channel : 0;
  const T* from = &image.at<T>(
      static_cast<uint32_t>(at.image),
      static_cast<uint32_t>(group * operand.planes.channels + first_channel + first_line),
      static_cast<uint32_t>(at.y * operand.stride.y),
      static_cast<uint32_t>(at.x * operand.stride.x));
  stage += pixel % kPerChunk * sizeof(T);
#pragma unroll 4
  for (int line = first_line; line < lines;
       line += kLinesAtOnce, from += kLinesAtOnce * image.stride.c) {
    copy_async<Piece * sizeof(T)>(stage + swizzled<kChunksPerLine>(line, pixel / kPerChunk), from,
                                  line < left);
  }
}

template <class Tile>
__global__ void __launch_bounds__(kThreads, Tile::kBlocksAtOnce)
    correlate_planes_kernel(const __grid_constant__ Params p) {
  using T = typename Tile::Element;
  constexpr int kPerChunk = Vector<T>::kSize, kPasses = Tile::kColumns / kLinesPerPass;
  uint32_t split = blockIdx.x;
  const auto digit = [&](const Divisor& base) { return static_cast<int>(base.split(split)); };
  const int first_row = digit(p.row_tiles) * kRows;
  const int first_column = digit(p.column_tiles) * Tile::kColumns, group = digit(p.groups);
  const int share = p.steps / p.splits, longer = p.steps % p.splits;
  const int first_step = split * share + min(static_cast<int>(split), longer);
  const int rows = p.operands[0].planes.channels - first_row;
  const int columns = p.operands[1].planes.channels - first_column;
  const int thread = static_cast<int>(threadIdx.x), line = thread / kChunksPerLine;
  const Terms &weight = p.partials.weight, &bias = p.partials.bias;
  await_data(p.ready);

  // Lines past the last channel are left as they are, and their sums are dropped.
  const auto copy = [&](unsigned char* stage, int step) {
    const uint32_t pixel = (first_step + step) * kChunksPerLine * kPerChunk;
#pragma unroll
    for (int i = 0; i < 2; ++i, stage += Tile::kRowBytes) {
      const Operand& operand = p.operands[i];
      const int first = i == 0 ? first_row : first_column;
      const int lines = i == 0 ? min(rows, kRows) : min(columns, Tile::kColumns);
      with_piece<T>(operand.planes.piece, [&](auto piece) {
        copy_lines<T, piece()>(p, operand, group, first, lines, pixel, stage);
      });
    }
  };
  const bool has_bias = bias.data != nullptr && first_row == 0;
  float totals[kPasses] = {};
  const auto add_bias = [&](const unsigned char* stage, int) {
    if (!has_bias) return;
    stage += Tile::kRowBytes + thread * kVectorBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Pack<T, kPerChunk> pack;
      pack.load(reinterpret_cast<const T*>(stage + pass * kLinesPerPass * kDepthBytes));
      float total = 0;
#pragma unroll
      for (int i = 0; i < kPerChunk; ++i) total += static_cast<float>(pack[i]);
      totals[pass] += total;
    }
  };
  Sums<Tile> sums;
  run_steps(
      sums, dynamic_shared_memory(), share + (static_cast<int>(split) < longer ? 1 : 0), copy,
      [](const unsigned char* stage, int slice) {
        return load_fragments<Tile, false>(stage, slice);
      },
      add_bias);
  await_previous_kernel();
  release_next_kernel();

  const int row = Tile::first_row() + thread % kWarp / 4,
            column = Tile::first_column() + thread % 4 * 2;
  const int channel = group * p.operands[1].planes.channels + first_column;
  float* const first = weight.data + split * weight.size() +
                       int64_t{channel + column} * weight.channels + first_row + row;
  sums.for_each_product([&](int m, int n) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int down = 16 * m + i / 2 * 8, across = 8 * n + i % 2;
      if ((first_row + row + down < weight.channels) & (column + across < columns)) {
        first[across * weight.channels + down] = sums.at(m, n, i);
      }
    }
  });
  if (!has_bias) return;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    float total = totals[pass];
#pragma unroll
    for (int apart = 1; apart < kChunksPerLine; apart *= 2)
      total += __shfl_xor_sync(~0U, total, apart);
    const int own = first_column + pass * kLinesPerPass + line;
    if (thread % kChunksPerLine != 0 || own >= bias.channels) continue;
    bias.data[split * bias.size() + group * bias.channels + own] = total;
  }
}

}  // namespace

Partials correlate_planes(const Problem& problem, const Planes& input, const Planes& gradient,
                          const Backward& tensors, Ready ready, const Context& context) {
  constexpr int kQuad = 4;
  const Raster pixels(problem.input.n, static_cast<int>(problem.conv_height),
                      static_cast<int>(problem.conv_width));
  const int row_tiles = ceil_div(input.channels, kRows), groups = problem.groups;
  const int steps = static_cast<int>(ceil_div(pixels.size, kDepthBytes / size_of(problem.dtype)));
  const Tiling tiling = choose_correlate_tiling(
      {groups, row_tiles, gradient.channels, steps, problem.strict}, context.gpu);
  const int column_tiles = ceil_div(gradient.channels, tiling.columns);
  const Partials partials{
      take_terms(tensors.grad_weight, tiling.splits, round_up(input.channels, kQuad), context),
      take_terms(by_group(tensors.grad_bias, groups), tiling.splits,
                 round_up(gradient.channels, kQuad), context)};
  const Params p{{{input, problem.stride}, {gradient, {}}},
                 pixels,
                 Divisor(row_tiles),
                 Divisor(column_tiles),
                 Divisor(groups),
                 steps,
                 tiling.splits,
                 partials,
                 ready};
  const unsigned blocks = row_tiles * column_tiles * groups * tiling.splits;
  with_tile(problem.dtype, problem.strict, tiling.columns, [&]<class Tile>(Tile) {
    launch<correlate_planes_kernel<Tile>>(context, {blocks, kThreads, kStages * Tile::kStageBytes},
                                          p);
  });
  return partials;
}

}  // namespace tno::conv2d::portable
