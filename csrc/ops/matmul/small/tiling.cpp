#include "ops/matmul/small/tiling.h"

#include <algorithm>

namespace tno::matmul::small {

std::optional<Share> share_of(const Product& product, const GpuInfo& gpu) {
  constexpr int kMaxNarrowSide = 64, kSharedFloats = 9 * 1024, kBlocksWanted = 4;
  const int64_t narrow = std::min(product.rows(), product.columns());
  const int64_t wide = std::max(product.rows(), product.columns());
  if (product.depth() > kMaxDepth || narrow > kMaxNarrowSide) return std::nullopt;

  // As many lines as there are threads and shared memory for, unless the GPU would then be idle.
  const auto across = static_cast<int>(ceil_div(narrow, kSide));
  const int room = kSharedFloats / kSide / Share::pitch_for(static_cast<int>(product.depth()));
  const int64_t fair =
      ceil_div(product.batch() * ceil_div(wide, kSide), kBlocksWanted * gpu.multiprocessors);
  constexpr int kSectorSquares = 4;
  int64_t down =
      std::min<int64_t>({kThreads / across, room - across, round_up(fair, kSectorSquares)});
  Share share{.matrices = 1};
  if (const int64_t whole = ceil_div(wide, kSide); down >= whole) {
    share.matrices =
        static_cast<int>(std::min({down / whole, room / (whole + across), product.output.size.c}));
  } else {
    down = down / kSectorSquares * kSectorSquares;
    down = round_up(ceil_div(whole, ceil_div(whole, down)), kSectorSquares);
  }
  const int64_t lines = std::min(down * kSide, wide);
  share.height = static_cast<int>(product.rows() == wide ? lines : narrow);
  share.width = static_cast<int>(product.rows() == wide ? narrow : lines);
  const Dims4& size = product.output.size;
  share.blocks = size.n * ceil_div(size.c, share.matrices) * ceil_div(wide, lines);

  // Offsets within a share have 32 bits.
  const auto span = [&](const View4& view, int64_t rows, int64_t columns) {
    return view.offset(0, share.matrices - 1, rows - 1, columns - 1);
  };
  const int64_t most = std::max({span(product.a, share.height, product.depth()),
                                 span(product.b, product.depth(), share.width),
                                 span(product.output, share.height, share.width), share.blocks});
  return most <= INT32_MAX ? std::optional(share) : std::nullopt;
}

double estimate(const Product& product, const Share& share, const GpuInfo& gpu) {
  constexpr double kLaunch = 2.4;
  constexpr double kPerBlock = 0.4;
  constexpr double kPerTerm = 1.3e-6;
  constexpr double kPerDepth = 0.019;
  constexpr double kPerPackedValue = 1.1e-4;
  constexpr double kPerSingleValue = 2.5e-4;
  const auto depth = static_cast<double>(product.depth());
  const auto moving = [&](const View4& view, double values) {
    const bool packed = moves_by(runs_along_rows(view) ? view : transposed(view), kSide);
    return values * (packed ? kPerPackedValue : kPerSingleValue);
  };
  const int sums = round_up(share.height, kSide) * round_up(share.width, kSide);
  const double matrix = kPerTerm * sums * depth + moving(product.a, share.height * depth) +
                        moving(product.b, share.width * depth) +
                        moving(product.output, share.height * share.width);
  const auto turns = static_cast<double>(ceil_div(share.blocks, gpu.multiprocessors));
  return kLaunch + kPerDepth * depth +
         overlapped(turns * (kPerBlock + share.matrices * matrix), memory_time(product));
}

}  // namespace tno::matmul::small
