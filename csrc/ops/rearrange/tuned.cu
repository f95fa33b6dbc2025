// Bound by memory. A copy whose two sides run along different dimensions is a change of an image's
// layout, which core/copy.cu does at the speed of any other. The rest are plain maps.
#include "core/copy.h"
#include "core/map.cuh"
#include "ops/rearrange/formula.h"

namespace tno::rearrange {

void tuned_copy(const Map& map, const Context& context) {
  constexpr int kTo = 0, kFrom = 1, kImageRank = 4;
  int read_along = 0;
  for (int dim = 1; dim < map.rank; ++dim) {
    const int64_t stride = map.stride[dim][kFrom];
    if (stride != 0 && stride < map.stride[read_along][kFrom]) read_along = dim;
  }
  // A tile's trip through shared memory takes longer than a small tensor's scattered reads.
  // Matrices of few rows scatter them over so few cache lines that this holds for much longer.
  constexpr int64_t kSmall = 1 << 16, kFewRows = 32, kMedium = 6 << 20;
  const bool has_few_rows = read_along == 1 && map.size[0] <= kFewRows && map.stride[1][kFrom] == 1;
  if (read_along == 0 || map.rank > kImageRank || map.count <= (has_few_rows ? kMedium : kSmall)) {
    return tuned_map<1>(map, Same{}, context);
  }

  // Two dimensions that are one in the source stand for the pixels. Failing that, the shorter of
  // the two that change places stands for the channels, since tiles adapt to few of those.
  int n = read_along == 1 ? 2 : 1, h = read_along == 3 ? 2 : 3;
  const auto continues_read = [&](int dim) {
    const int64_t next_stride = map.stride[read_along][kFrom] * map.size[read_along];
    return dim < map.rank && map.stride[dim][kFrom] == next_stride;
  };
  if (continues_read(n)) std::swap(n, h);
  const int c = continues_read(h) || map.size[0] <= map.size[read_along] ? 0 : read_along;
  const int w = read_along - c;
  const auto size = [&](int dim) { return dim < map.rank ? map.size[dim] : 1; };
  const auto view = [&](int k) {
    return View4{map.data[k],
                 map.dtype,
                 {size(n), size(c), size(h), size(w)},
                 {map.stride[n][k], map.stride[c][k], map.stride[h][k], map.stride[w][k]}};
  };
  copy_image(view(kFrom), view(kTo), context);
}

}  // namespace tno::rearrange
