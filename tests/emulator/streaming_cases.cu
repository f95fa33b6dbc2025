// Runs the kernels that only stream memory on seeded random shapes and alignments, and compares
// their bytes with those of plain loops. Values are small whole numbers, so sums are exact.
#include <algorithm>
#include <array>
#include <iostream>
#include <random>
#include <vector>

#include "core/copy.h"
#include "core/copy/elements.cuh"
#include "core/copy/runs.cuh"
#include "core/map.cuh"
#include "driver/buffer.h"
#include "ops/arithmetic/formula.h"
#include "ops/rearrange/overlay.h"
#include "ops/upsample_nearest2d/pairs.cuh"

namespace tno {
namespace {

using Sizes = std::array<int64_t, 3>;  // Innermost first.

class Trial {
 public:
  explicit Trial(int seed) : random_(seed), dtype(pick({DType::kFloat32, DType::kBFloat16})) {
    do {
      for (int64_t& size : sizes) size = pick({1, 2, 3, 5, 8, 13, 16, 49, 64, 67, 200, 264, 2001});
    } while (count() > kMostElements);
  }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return std::data(choices)[below(std::ssize(choices))];
  }

  int64_t below(int64_t limit) { return static_cast<int64_t>(random_() % limit); }
  int64_t count() const { return sizes[0] * sizes[1] * sizes[2]; }
  Context context() { return {nullptr, {0, 90, 2, emulator::kMostSharedBytes}, &workspace_}; }

  // Starts `offset` elements past an aligned address.
  void* tensor(int64_t elements, DType type, int offset = 0) {
    const testing::Buffer& buffer =
        tensors_.emplace_back("a tensor", (elements + offset) * size_of(type));
    with_cuda_dtype(type, [&]<class T>(T) {
      std::generate_n(reinterpret_cast<T*>(buffer.data()), elements + offset,
                      [&] { return narrow<T>(static_cast<float>(below(31) - 15)); });
    });
    return buffer.data() + offset * size_of(type);
  }

  // Whether the two leave the same bytes in every tensor.
  template <class Loops, class Kernel>
  bool agree(const Loops& loops, const Kernel& kernel) {
    const std::vector<testing::Bytes> before = contents();
    loops();
    const std::vector<testing::Bytes> expected = contents();
    for (size_t i = 0; i < before.size(); ++i) tensors_[i].write(before[i]);
    kernel();
    workspace_.require_intact_guards();
    return contents() == expected;
  }

 private:
  static constexpr int64_t kMostElements = 100'000;

  std::vector<testing::Bytes> contents() const {
    std::vector<testing::Bytes> all;
    all.reserve(tensors_.size());
    for (const testing::Buffer& buffer : tensors_) all.push_back(buffer.read());
    return all;
  }

  std::mt19937 random_;
  std::deque<testing::Buffer> tensors_;
  testing::GuardedWorkspace workspace_;

 public:
  const DType dtype;
  Sizes sizes{};
};

template <class Formula>
void loop(int64_t count, const Formula& formula) {
  for (int64_t i = 0; i < count; ++i) formula(i);
}

// Dense, but for `padding` after each row, and broadcast along the dimensions whose bits are set.
void add_operand(Trial& trial, Map& map, int k, int broadcast = 0, int padding = 0,
                 int offset = 0) {
  int64_t reach = 1;
  for (int dim = 0; dim < map.rank; ++dim) {
    const bool repeats = (broadcast >> dim & 1) != 0;
    map.stride[dim][k] = repeats ? 0 : reach;
    if (!repeats) reach = reach * map.size[dim] + (dim == 0 ? padding : 0);
  }
  map.data[k] = trial.tensor(reach, map.dtype, offset);
}

Map map_of(const Trial& trial) {
  return {trial.dtype, 3, trial.count(), {}, {trial.sizes[0], trial.sizes[1], trial.sizes[2]}};
}

bool maps(Trial& trial) {
  Map map = map_of(trial);
  for (int k = 0; k <= 2; ++k) {
    const int broadcast = k == 0 ? 0 : trial.pick({0, 0, 0, 1, 2, 3, 5, 6, 7});
    const int padding = trial.pick({0, 0, 0, 3, 8});
    add_operand(trial, map, k, broadcast, padding, trial.pick({0, 0, 0, 1}));
  }
  const Traversal traversal = trial.pick({Traversal::kUp, Traversal::kDown});
  return trial.agree(
      [&] {
        with_cuda_dtype(map.dtype, [&]<class T>(T) {
          loop(map.count, MapElement<T, 2, arithmetic::Add>{map, {}});
        });
      },
      [&] { tuned_map<2>(map, arithmetic::Add{}, trial.context(), traversal); });
}

bool sums(Trial& trial) {
  using namespace arithmetic;
  for (int64_t& size : trial.sizes) size = std::max<int64_t>(size, 2);
  Sums job{map_of(trial), trial.pick({false, true})};
  Map& map = job.map;
  map.rank = trial.pick({1, 2, 3, 3});
  map.count = 1;
  for (int dim = 0; dim < map.rank; ++dim) map.count *= map.size[dim];
  const int summed = map.rank == 1 ? trial.pick({0, 1}) : trial.pick({0b101, 0b101, 0b010, 0b011});
  job.has_factor |= summed == 0;
  const int padding = summed == 0 ? 0 : trial.pick({0, 0, 0, 0, 3, 8});
  add_operand(trial, map, kGrad, 0, padding);
  add_operand(trial, map, kFactor, summed == 0 ? 0 : trial.pick({0, 0, 0, 0, 1, 2}));
  add_operand(trial, map, kSums, summed);
  Map products = map;
  add_operand(trial, products, 0, 0, padding);
  add_operand(trial, products, 2, summed);
  if (job.has_factor) {
    job.products = products.data[0];
    job.scale = products.data[2];
  }
  Context context = trial.context();
  context.gpu.capability = kAmpere;  // Clusters are not emulated.
  return trial.agree(
      [&] {
        with_cuda_dtype(map.dtype, [&]<class T>(T) {
          if (job.has_factor) loop(map.count, MapElement<T, 2, Multiply>{products, {}});
          loop(map.count / job.terms_per_sum(), OneSum<T>{job});
          // Unlike OneSum, which starts from +0, a lone product keeps the sign of a zero.
          if (summed != 0) return;
          Map lone = map;
          lone.data[0] = map.data[kSums];
          lone.stride[0][0] = 1;
          loop(map.count, MapElement<T, 2, Multiply>{lone, {}});
        });
      },
      [&] { tuned_sums(job, context); });
}

// Tensors of these sizes would mostly go to the squares.
void copy_in_runs(const View4& from, const View4& to, const Context& context) {
  with_element(from.dtype, [&]<class From>(From) {
    with_element(to.dtype, [&]<class To>(To) {
      if (!copying::try_copy_runs<From, To>(from, to, context))
        copying::copy_elements<From, To>(from, to, context);
    });
  });
}

template <auto Copy>
bool copies(Trial& trial) {
  const int64_t h = trial.pick({1, 1, 1, 3});
  const Dims4 size{trial.sizes[2], trial.sizes[1], h, trial.sizes[0]};
  const auto image = [&](DType dtype, bool channels_last) {
    const int64_t padding = trial.pick({0, 0, 0, 1, 8}), gap = trial.pick({0, 0, 0, 5});
    Dims4 stride{0, size.h * size.w + padding, size.w, 1};
    if (channels_last) stride = {0, 1, size.w * (size.c + padding) + gap, size.c + padding};
    stride.n = channels_last ? size.h * stride.h : size.c * stride.c;
    return View4{trial.tensor(size.n * stride.n, dtype, trial.pick({0, 0, 0, 3})), dtype, size,
                 stride};
  };
  const bool from_last = trial.pick({false, true});
  const View4 from = image(trial.dtype, from_last);
  const DType to_dtype = trial.pick({trial.dtype, trial.dtype, DType::kFloat32, DType::kFloat16});
  const View4 to = image(to_dtype, trial.pick({!from_last, !from_last, from_last}));
  return trial.agree(
      [&] {
        loop(from.numel(), [&](int64_t i) {
          const auto [n, c, y, x] = coordinates_of(from, i);
          store_any(to, to.offset(n, c, y, x), load_any(from, from.offset(n, c, y, x)));
        });
      },
      [&] { Copy(from, to, trial.context()); });
}

bool overlays(Trial& trial) {
  using rearrange::Overlay;
  const auto maybe = [&](void* data) { return trial.pick({data, data, data, {}}); };
  const View4 output{trial.tensor(trial.count(), trial.dtype), trial.dtype};
  const View4 under{maybe(trial.tensor(trial.count(), trial.dtype)), trial.dtype};
  std::array<Overlay::Side, 3> sides{};
  int64_t reach = 1;
  for (int dim = 0; dim < 3; ++dim) {
    const int64_t size = trial.sizes[dim], begin = trial.pick({int64_t{0}, trial.below(size)});
    const int64_t end = trial.pick({size, begin + 1 + trial.below(size - begin)});
    sides[dim] = {size, begin, end, trial.pick({reach, reach, reach, int64_t{0}})};
    if (sides[dim].block_stride != 0) reach *= end - begin;
  }
  const View4 block{maybe(trial.tensor(reach, trial.dtype, trial.pick({0, 1}))), trial.dtype};
  Overlay overlay{trial.dtype, output.data, under.data, block.data};
  for (const Overlay::Side& side : sides) overlay.append(side);
  return trial.agree(
      [&] {
        loop(trial.count(), [&](int64_t i) {
          int64_t rest = i, in_block = 0;
          bool covered = true;
          for (const Overlay::Side& side : sides) {
            const int64_t digit = std::exchange(rest, rest / side.size) % side.size;
            covered &= digit >= side.begin && digit < side.end;
            in_block += (digit - side.begin) * side.block_stride;
          }
          const View4& source = covered ? block : under;
          store_any(output, i, source.present() ? load_any(source, covered ? in_block : i) : 0);
        });
      },
      [&] { rearrange::tuned_overlays({&overlay, 1}, trial.context()); });
}

bool pairs(Trial& trial) {
  const auto [w, h, c] = trial.sizes;
  const int64_t repeats = trial.pick({1, 2, 3});
  const auto image = [&](const Dims4& size, int offset) {
    const int64_t plane = size.h * size.w;
    return View4{trial.tensor(size.c * plane, trial.dtype, offset),
                 trial.dtype,
                 size,
                 {0, plane, size.w, 1}};
  };
  const View4 input = image({1, c, h, w}, trial.pick({0, 1}));
  const View4 output = image({1, c, repeats * h, 2 * w}, 0);
  const auto agree = [&]<class T>(T) {
    return trial.agree(
        [&] {
          loop(output.numel(), [&](int64_t i) {
            const int64_t row = i / output.size.w / repeats, column = i % output.size.w / 2;
            static_cast<T*>(output.data)[i] =
                static_cast<const T*>(input.data)[row * input.size.w + column];
          });
        },
        [&] { upsample::write_pairs<T>(input, output, trial.context()); });
  };
  return size_of(trial.dtype) == 2 ? agree(uint16_t{}) : agree(uint32_t{});
}

int failures(const char* name, bool (*run)(Trial&)) {
  constexpr int kSeeds = 150;
  int count = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Trial trial(seed);
    if (run(trial)) continue;
    std::cout << name << " is wrong with seed " << seed << '\n';
    ++count;
  }
  return count;
}

}  // namespace
}  // namespace tno

int main() try {
  using namespace tno;
  const int count = failures("a map", maps) + failures("a sum", sums) +
                    failures("a copy", copies<copy_image>) +
                    failures("a copy in runs", copies<copy_in_runs>) +
                    failures("an overlay", overlays) + failures("an upsample in pairs", pairs);
  return count == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
