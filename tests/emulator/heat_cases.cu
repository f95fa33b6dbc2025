// Runs the heat stencil's kernels on ragged grids, and compares their bits with the formula's.
#include <cstring>
#include <iostream>
#include <random>
#include <vector>

#include "core/for_each.cuh"
#include "driver/buffer.h"
#include "machine/memory.h"
#include "ops/heat_steps/formula.h"

namespace tno::heat {
namespace {

using testing::Buffer;
using testing::Bytes;

struct Case {
  DType dtype;
  int count, height, width;
  int steps;
  int multiprocessors;  // With few, a block walks through several tiles.
};

constexpr DType kFloat = DType::kFloat32, kDouble = DType::kFloat64;
constexpr DType kHalf = DType::kFloat16, kBFloat = DType::kBFloat16;

// clang-format off
constexpr Case kCases[] = {
    // One step: aligned, and then with each skew.
    {kFloat, 18, 4, 48, 1, 1}, {kHalf, 9, 9, 40, 1, 1}, {kDouble, 6, 15, 38, 1, 1},
    {kFloat, 6, 19, 33, 1, 1}, {kBFloat, 20, 5, 35, 1, 1}, {kHalf, 4, 30, 34, 1, 1},
    {kBFloat, 30, 3, 36, 1, 1}, {kDouble, 1, 51, 67, 1, 1}, {kHalf, 2, 21, 1026, 1, 1},
    {kBFloat, 1, 30, 1027, 1, 1},
    // Few cells: whole grids, and then cut ones.
    {kFloat, 1, 3, 3, 2, 1}, {kHalf, 11, 6, 7, 1, 2}, {kFloat, 9, 7, 21, 30, 2},
    {kDouble, 1, 300, 33, 2, 50}, {kBFloat, 2, 70, 133, 3, 9}, {kFloat, 1, 130, 132, 7, 13},
    // Narrow grids, likewise.
    {kBFloat, 40, 16, 16, 3, 1}, {kDouble, 3, 31, 60, 30, 1}, {kFloat, 200, 5, 5, 1, 1},
    {kFloat, 2, 400, 50, 9, 1}, {kHalf, 1, 5500, 3, 40, 3},
    // The walk.
    {kFloat, 1, 130, 132, 7, 4}, {kFloat, 1, 290, 128, 3, 1}, {kFloat, 2, 200, 500, 20, 1},
    {kFloat, 1, 400, 252, 9, 1}, {kFloat, 1, 300, 701, 6, 1}, {kDouble, 3, 70, 230, 11, 1},
    {kDouble, 1, 90, 131, 4, 3}, {kHalf, 1, 100, 300, 2, 1}, {kBFloat, 2, 70, 133, 3, 2},
    // One resident tile of each size.
    {kFloat, 1, 56, 128, 45, 1}, {kHalf, 3, 29, 101, 42, 1}, {kFloat, 1, 204, 126, 41, 1},
    {kDouble, 1, 88, 100, 41, 1},
};
// clang-format on

template <class T, class F>
Bytes bytes_of(const std::vector<F>& values) {
  const std::vector<T> rounded(values.begin(), values.end());
  Bytes bytes(rounded.size() * sizeof(T));
  std::memcpy(bytes.data(), rounded.data(), bytes.size());
  return bytes;
}

template <class T>
int failures(const Case& test, Direction direction) {
  using F = Compute<T>;
  const Grids grids{std::is_same_v<F, double> ? kDouble : kFloat, test.count, test.height,
                    test.width};
  std::mt19937 generator(grids.cells());
  std::vector<F> cells(grids.cells()), next(grids.cells());
  for (F& cell : cells) cell = widen(T(std::uniform_real_distribution<F>(-1, 1)(generator)));
  const Bytes input = bytes_of<T>(cells);
  for (int step = 0; step < test.steps; ++step, cells.swap(next)) {
    const StepCell<F> formula{{grids, direction, cells.data(), next.data()}};
    for (int64_t cell = 0; cell < grids.cells(); ++cell) formula(cell);
  }

  testing::GuardedWorkspace workspace;
  const Context context{
      nullptr, {0, 90, test.multiprocessors, emulator::kMostSharedBytes}, &workspace};
  const auto fails = [&](const char* kernel, size_t shift, const auto& run) {
    Bytes shifted(shift, testing::kUnwritten);
    shifted.insert(shifted.end(), input.begin(), input.end());
    const Buffer from("from", shifted.size()), to("to", input.size());
    from.write(shifted);
    run(Pass{grids, direction, from.data() + shift, to.data(), test.dtype, test.dtype}, context);
    if (to.read() == bytes_of<T>(cells)) return 0;
    std::cout << kernel << (direction == Direction::kForward ? "" : " adjoint") << " is wrong on "
              << test.count << 'x' << test.height << 'x' << test.width << '\n';
    return 1;
  };
  const auto tuned = [&](const Pass& pass, const Context& on) {
    if (!try_tuned_at_once(pass, test.steps, on)) tuned_steps(pass, test.steps, on);
  };
  int count = fails("tuned", 0, tuned);
  if (test.steps <= 3) count += fails("misaligned tuned", sizeof(T), tuned);
  if (test.steps == 1 && test.dtype == grids.dtype) {
    count +=
        fails("naive", 0, naive_step) + fails("halo", 0, halo_step) + fails("tile", 0, tile_step);
  }
  return count;
}

int failures() {
  int count = 0;
  for (const Case& test : kCases) {
    with_cuda_dtype(test.dtype, [&]<class T>(T) {
      count += failures<T>(test, Direction::kForward) + failures<T>(test, Direction::kAdjoint);
    });
  }
  return count;
}

}  // namespace
}  // namespace tno::heat

int main() try { return tno::heat::failures() == 0 ? 0 : 1; } catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
