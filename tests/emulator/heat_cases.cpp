// Runs the heat stencil's kernels on ragged grids, and compares their bits with the formula's.
#include <cstring>
#include <iostream>
#include <random>
#include <vector>

#include "driver/buffer.h"
#include "machine/memory.h"
#include "ops/heat_steps/formula.h"

namespace tno::heat {
namespace {

using testing::Buffer;
using testing::Bytes;

struct Case {
  Grids grids;
  int steps;
  int multiprocessors;  // With few, a block walks through several tiles.
};

constexpr DType kFloat = DType::kFloat32, kDouble = DType::kFloat64;

constexpr Case kCases[] = {
    {{kFloat, 1, 3, 3}, 2, 1},      {{kFloat, 5, 4, 24}, 1, 1},     {{kFloat, 2, 19, 33}, 1, 1},
    {{kFloat, 9, 7, 21}, 5, 2},     {{kFloat, 1, 130, 132}, 7, 9},  {{kFloat, 1, 290, 128}, 3, 1},
    {{kFloat, 2, 200, 500}, 20, 1}, {{kFloat, 1, 400, 252}, 9, 1},  {{kFloat, 1, 300, 701}, 6, 1},
    {{kDouble, 2, 15, 18}, 1, 1},   {{kDouble, 3, 70, 230}, 11, 1}, {{kDouble, 1, 90, 131}, 4, 3},
};

template <class F>
Bytes random_grids(const Grids& grids) {
  std::mt19937 generator(grids.cells());
  std::vector<F> values(grids.cells());
  for (F& value : values) value = std::uniform_real_distribution<F>(-1, 1)(generator);
  Bytes bytes(values.size() * sizeof(F));
  std::memcpy(bytes.data(), values.data(), bytes.size());
  return bytes;
}

template <class F>
Bytes by_the_formula(const Case& test, Direction direction, Bytes from) {
  Bytes to(from.size());
  for (int step = 0; step < test.steps; ++step, from.swap(to)) {
    const StepCell<F> formula{{test.grids, direction, from.data(), to.data()}};
    for (int64_t cell = 0; cell < test.grids.cells(); ++cell) formula(cell);
  }
  return from;
}

template <class F>
int failures(const Case& test, Direction direction) {
  const Bytes input = random_grids<F>(test.grids);
  const Bytes expected = by_the_formula<F>(test, direction, input);
  const Context context{
      nullptr, {0, 90, test.multiprocessors, emulator::kMostSharedBytes}, nullptr};
  const auto fails = [&](const char* kernel, const auto& run) {
    const Buffer from("from", input.size()), to("to", input.size());
    from.write(input);
    run(Pass{test.grids, direction, from.data(), to.data()}, context);
    if (to.read() == expected) return 0;
    std::cout << kernel << (direction == Direction::kForward ? "" : " adjoint") << " is wrong on "
              << test.grids.count << 'x' << test.grids.height << 'x' << test.grids.width << '\n';
    return 1;
  };
  if (test.steps == 1) {
    return fails("naive", naive_step) + fails("halo", halo_step) + fails("tile", tile_step) +
           fails("tuned", tuned_step);
  }
  return fails("tuned",
               [&](const Pass& pass, const Context& on) { tuned_steps(pass, test.steps, on); });
}

int failures() {
  int count = 0;
  for (const Case& test : kCases) {
    with_state_type(test.grids.dtype, [&]<class F>(F) {
      count += failures<F>(test, Direction::kForward) + failures<F>(test, Direction::kAdjoint);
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
