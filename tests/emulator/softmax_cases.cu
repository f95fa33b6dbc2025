// Runs the tuned softmax on a GPU without clusters, and compares it with the naive formula. Then
// holds the launches for random shapes to the limits of real GPUs.
#include <cstring>
#include <iostream>
#include <random>
#include <vector>

#include "core/for_each.cuh"
#include "driver/buffer.h"
#include "machine/block.h"
#include "machine/memory.h"
#include "ops/softmax/tuned/plan.h"

namespace tno::softmax {
namespace {

using testing::Buffer;
using testing::Bytes;

struct Shape {
  int64_t outer, length, inner;
};

// clang-format off
constexpr Shape kShapes[] = {
    // Direct: rows of whole vectors, rows with edges, and small jobs.
    {70, 8, 1}, {33, 24, 1}, {9, 200, 1}, {3, 2'056, 1},
    {300, 67, 1}, {9, 1'023, 1}, {3, 1'537, 1},
    {1, 1, 1}, {70, 127, 1}, {50, 5, 3}, {2, 100, 33}, {45, 31, 11},
    // Strips, and few rows.
    {1, 250, 21}, {3, 499, 5}, {1, 1'000, 7}, {1, 130, 99}, {3, 1, 2'056}, {3, 2, 808}, {2, 3, 808},
    // Wide strips, whose last run is short if they are transposed.
    {1, 104, 33}, {9, 8, 301}, {5, 40, 99}, {3, 91, 77}, {9, 24, 333},
    // Long rows: on chip, partly so, and read twice.
    {2, 20'001, 1}, {1, 40'000, 1}, {1, 140'003, 1},
    // Columns of vectors: a warp's, a block's, and read twice.
    {800, 3, 16}, {40, 21, 24}, {12, 32, 48}, {1, 256, 72}, {3, 200, 96}, {2, 1'001, 16}, {2, 1'000, 24},
    // The same where rows are not whole vectors.
    {2, 33, 1'258}, {3, 400, 68}, {2, 150, 301}, {2, 701, 67},
    // Short columns, of each length that has code of its own.
    {2, 3, 9'001}, {3, 7, 1'026}, {2, 9, 1'025}, {1, 21, 2'001}, {1, 24, 1'027},
    // Tiles: of rows, of columns, and read twice.
    {6'000, 3, 1}, {1'700, 10, 1}, {600, 29, 1},
    {1'200, 5, 3}, {70, 64, 4}, {17, 21, 201}, {4, 21, 901}, {6, 100, 13}, {4, 1'500, 3}, {1, 5'001, 15},
};
// clang-format on

constexpr GpuInfo kSmallGpu{0, 75, 2, 64 << 10}, kHopper{0, 90, 132, emulator::kMostSharedBytes};

std::ostream& operator<<(std::ostream& out, const Job& job) {
  return out << job.outer << 'x' << job.length << 'x' << job.inner << " of " << size_of(job.dtype)
             << " bytes" << (job.is_backward ? ", backward" : "")
             << (job.is_transposed ? ", transposed" : "");
}

// The operands start `shift` elements into their buffers.
template <class T>
std::vector<T> run_tuned(Job job, const std::vector<T> (&operands)[2], size_t shift) {
  const size_t size = job.count() * sizeof(T), skipped = shift * sizeof(T);
  const Buffer inputs[] = {{"first", skipped + size}, {"second", skipped + size}};
  for (int k = 0; k < 2; ++k) {
    std::memcpy(inputs[k].data() + skipped, operands[k].data(), size);
    job.operands[k] = inputs[k].data() + skipped;
  }
  const Buffer output("result", size);
  job.result = output.data();
  testing::GuardedWorkspace workspace;
  tuned_softmax(job, {nullptr, kSmallGpu, &workspace});
  workspace.require_intact_guards();
  std::vector<T> result(job.count());
  std::memcpy(result.data(), output.read().data(), size);
  return result;
}

template <class T, class Pass>
int failures(Job job) {
  std::mt19937 generator(job.count());
  std::vector<T> operands[2];
  std::vector<double> wide[2], expected(job.count());
  for (int k = 0; k < 2; ++k) {
    for (int64_t i = 0; i < job.count(); ++i) {
      operands[k].push_back(T(std::uniform_real_distribution<float>(0.5, 4)(generator)));
      wide[k].push_back(widen(operands[k].back()));
    }
  }
  TwoPasses<double, Pass> naive{job};
  naive.job.operands[0] = wide[0].data();
  naive.job.operands[1] = wide[1].data();
  naive.job.result = expected.data();
  std::vector<Summary<double>> lines(job.lines());
  for (int64_t line = 0; line < job.lines(); ++line) lines[line] = naive.summarise(line);
  for (int64_t at = 0; at < job.count(); ++at) naive.finish(at, lines.data());

  const std::vector<T> result = run_tuned(job, operands, 0);
  const auto fails_unless = [&](bool holds, const char* what) {
    if (!holds) std::cout << job << ": " << what << '\n';
    return holds ? 0 : 1;
  };
  constexpr double kTolerance = sizeof(T) == 2 ? 4e-3 : sizeof(T) == 4 ? 1e-6 : 1e-13;
  const double floor =
      job.is_backward ? 16 : 0;  // A difference may cancel, but not its terms' errors.
  const auto is_accurate = [&](const std::vector<T>& values) {
    return std::ranges::equal(values, expected, [&](T actual, double wanted) {
      return std::abs(widen(actual) - wanted) <= kTolerance * (std::abs(wanted) + floor);
    });
  };
  const auto has_same_bits_when_misaligned = [&](const std::vector<T>& values) {
    const std::vector<T> shifted = run_tuned(job, operands, 1);
    return std::memcmp(shifted.data(), values.data(), values.size() * sizeof(T)) == 0;
  };
  const int count =
      fails_unless(is_accurate(result), "wrong values") +
      fails_unless(has_same_bits_when_misaligned(result), "other bits when misaligned");
  if (job.inner == 1 || !tuned_takes_transposed(job, kSmallGpu)) return count;

  constexpr int kLast = Pass::kOperands - 1;
  job.is_transposed = true;
  for (int64_t at = 0; at < job.count(); ++at) {
    const int64_t line = at / (job.length * job.inner) * job.inner + at % job.inner;
    operands[kLast][line * job.length + at / job.inner % job.length] = T(wide[kLast][at]);
  }
  const std::vector<T> transposed = run_tuned(job, operands, 0);
  return count + fails_unless(is_accurate(transposed), "wrong values") +
         fails_unless(has_same_bits_when_misaligned(transposed), "other bits when misaligned");
}

// No kernel runs after this: each launch is only held to the GPU's limits.
int plans_past_limits(const GpuInfo& gpu) {
  struct NoMemory : Workspace {
    void* take(size_t /*bytes*/) override { return nullptr; }
  } workspace;
  emulator::only_check_launches(gpu.shared_bytes_per_block, gpu.capability == 90);
  std::mt19937 generator(0);
  const auto size = [&](double bits) {
    const auto drawn = std::llround(std::exp2(std::uniform_real_distribution(0., bits)(generator)));
    return int64_t{generator() % 2 == 0 ? drawn : round_up(drawn, 8)};
  };
  for (int draw = 0; draw < 100'000; ++draw) {
    Job job{static_cast<DType>(generator() % 4), draw % 2 == 0, {}, nullptr, size(16), size(21),
            draw % 5 == 0 ? 1 : size(14)};
    if (job.count() > int64_t{1} << 34) continue;
    job.is_transposed = draw % 3 == 1 && job.inner > 1 && tuned_takes_transposed(job, gpu);
    try {
      tuned_softmax(job, {nullptr, gpu, &workspace});
      // A cluster waits for mail from a member of each team to each block.
      const Tiling tiling = tiling_for(job, gpu);
      if (tiling.split.on_chip && tiling.team < tiling.split.parts)
        throw std::runtime_error("too small a team");
    } catch (const std::exception& error) {
      std::cout << job << ": " << error.what() << '\n';
      return 1;
    }
  }
  return 0;
}

int failures() {
  int count = 0;
  for (const auto [outer, length, inner] : kShapes) {
    for (const DType dtype : {DType::kFloat32, DType::kFloat64, DType::kBFloat16}) {
      with_cuda_dtype(dtype, [&]<class T>(T) {
        count += failures<T, Forward<>>({dtype, false, {}, nullptr, outer, length, inner});
        count += failures<T, Backward>({dtype, true, {}, nullptr, outer, length, inner});
      });
    }
  }
  return count + plans_past_limits(kSmallGpu) + plans_past_limits(kHopper);
}

}  // namespace
}  // namespace tno::softmax

int main() try {
  return tno::softmax::failures() == 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cout << error.what() << '\n';
  return 1;
}
