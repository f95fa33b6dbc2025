// Runs tuned matrix products on whole numbers, and demands the exact result rounded once.
// matmul_cases.txt lists the keys of a case.
#include <algorithm>
#include <array>
#include <iostream>
#include <random>

#include "driver/tensor.h"
#include "driver/words.h"
#include "ops/matmul/tiles/tiling.h"
#include "ops/matmul/tuned.h"

namespace tno::testing {
namespace {

// Letters: t transposed, p rows padded to 16 bytes, s misaligned, g gaps between elements, n and c
// broadcast.
Placement place_matrices(Dims4 size, DType dtype, const std::string& letters) {
  const auto has = [&](char letter) { return letters.find(letter) != std::string::npos; };
  if (has('n')) size.n = 1;
  if (has('c')) size.c = 1;
  View4 view{nullptr, dtype, size, {}};
  if (has('t')) view = matmul::transposed(view);
  const int64_t step = has('g') ? 2 : 1;
  const int64_t row = round_up(view.size.w * step, has('p') ? kVectorBytes / size_of(dtype) : 1);
  const int64_t matrix = view.size.h * row, first = has('s') ? 3 : 0;
  view.stride = {size.n == 1 ? 0 : size.c * matrix, size.c == 1 ? 0 : matrix, row, step};
  return {has('t') ? matmul::transposed(view) : view, first, first + size.n * size.c * matrix};
}

class Operand {
 public:
  Operand(const std::string& name, const Placement& placement, int largest, int exponent)
      : values_(draw(placement.view.size, largest, exponent, name[0])),
        tensor_(name, values_, placement) {}

  double at(const Dims4& index) const {
    return values_[{index.n % values_.size.n, index.c % values_.size.c, index.h, index.w}];
  }

  View4 broadcast_to(const Dims4& batch) const {
    View4 view = tensor_.view();
    view.size.n = batch.n;
    view.size.c = batch.c;
    return view;
  }

 private:
  static Image draw(const Dims4& size, int largest, int exponent, int seed) {
    std::mt19937 random(seed);
    std::uniform_int_distribution<int> whole(-largest, largest);
    Image image(size);
    for (double& value : image.values) value = std::ldexp(whole(random), exponent);
    return image;
  }

  Image values_;
  Tensor tensor_;
};

// `rest` is the rows, or else the columns, that are left to a second launch.
matmul::Choice tiles_of(matmul::Extent extent, int height, int width, int overlap,
                        const matmul::Casting& casting, const std::array<int, 2>& rest) {
  matmul::Choice choice{matmul::Family::kTiles, "tiles"};
  if (const auto [rows, columns] = rest; rows + columns > 0) {
    const matmul::Extent left{1, rows > 0 ? rows : extent.rows,
                              columns > 0 ? columns : extent.columns, extent.slices};
    choice.rest = matmul::cut(left, height, matmul::tiles::kWidthStep, extent.slices);
    extent.rows -= rows;
    extent.columns -= columns;
  }
  choice.tiling = matmul::cut(extent, height, width, extent.slices, overlap);
  choice.tiling.casting = choice.rest.casting = casting;
  return choice;
}

// Returns the family that ran.
const char* run(const std::string& line) {
  Words words(line);
  const DType dtype = words.named("dtype", kDTypes, DType::kBFloat16);
  const auto [n, c] = words.pair("batch", 1);
  const auto [rows, columns] = words.pair("size", 64);
  const int depth = words.number("depth", 64);
  const Operand a("a", place_matrices({n, c, rows, depth}, dtype, words.text("a", "")),
                  words.number("a_max", 3), -words.number("a_faint", 0));
  const Operand b("b", place_matrices({n, c, depth, columns}, dtype, words.text("b", "")),
                  words.number("b_max", 3), -words.number("b_faint", 0));
  const bool allow_tf32 = words.named("tf32", kSwitches, false);
  const std::string family = words.text("family", "tiles");
  const auto [height, width] = words.pair("tile", 0);
  const int part_slices = words.number("part_slices", 0);
  const int overlap = words.number("overlap", 0);
  const matmul::Casting casting{words.named("swapped", kSwitches, false),
                                words.named("rows_in_words", kSwitches, false),
                                words.named("columns_in_words", kSwitches, false)};
  const std::array rest{words.number("rest_rows", 0), words.number("rest_columns", 0)};
  const int groups = words.number("groups", 1);
  const GpuInfo gpu = parse_gpu(words);
  words.require_all_taken();

  const Dims4 size{n, c, rows, columns};
  const Tensor output("output", place_matrices(size, dtype, ""));
  const matmul::Product product =
      matmul::folded({a.broadcast_to(size), b.broadcast_to(size), output.view()});
  matmul::Choice choice = matmul::choose(product, allow_tf32, gpu);
  matmul::Extent extent = matmul::extent_of(product);
  if (casting.swapped) std::swap(extent.rows, extent.columns);
  if (family == "tiles") {
    const matmul::Plan plan = matmul::tiles::plan_product(product, allow_tf32, gpu);
    choice = {matmul::Family::kTiles, "tiles", plan.tiling, plan.rest};
    if (height > 0) choice = tiles_of(extent, height, width, overlap, casting, rest);
  } else if (family == "small" && gpu.capability == 90) {
    choice = {matmul::Family::kSmall, "small"};
  } else if (family == "portable" && height > 0) {
    choice = {matmul::Family::kPortable, "portable",
              matmul::cut(extent, height, width, part_slices > 0 ? part_slices : extent.slices)};
    choice.tiling.groups = groups;
  }
  if (family != "any" && choice.text != family)
    throw std::runtime_error(std::string("chose: ") + choice.text);
  GuardedWorkspace workspace;
  matmul::tuned(product, choice, allow_tf32, {nullptr, gpu, &workspace});
  check(cudaDeviceSynchronize());
  workspace.require_intact_guards();

  const Image results = output.read();
  for_each_index(size, [&](const Dims4& at) {
    double sum = 0;
    for (int k = 0; k < depth; ++k)
      sum += a.at({at.n, at.c, at.h, k}) * b.at({at.n, at.c, k, at.w});
    if (results[at] == rounded(sum, dtype)) return;
    std::ostringstream message;
    message << "matrix (" << at.n << ", " << at.c << "), row " << at.h << ", column " << at.w
            << ": expected " << sum << ", got " << results[at];
    throw std::runtime_error(message.str());
  });
  return choice.text;
}

bool passes(const std::string& line) {
  try {
    const char* family = run(line);
    std::cout << "ok    " << line << "  [" << family << "]\n";
    return true;
  } catch (const std::exception& error) {
    std::cout << "FAIL  " << line << "\n  " << error.what() << '\n';
    return false;
  }
}

}  // namespace
}  // namespace tno::testing

int main(int argc, char** argv) {
  try {
    const auto lines = tno::testing::case_lines({argv + 1, argv + argc});
    return std::ranges::count_if(lines, tno::testing::passes) == std::ssize(lines) ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "matmul_cases: " << error.what() << '\n';
    return 2;
  }
}
