// Draws work of every kind and size, and plans it for each of several GPUs. No kernel runs: each
// launch is only held to the GPU's limits. Prints the families that each GPU chose.
#include <algorithm>
#include <array>
#include <cmath>
#include <iostream>
#include <map>
#include <random>
#include <set>
#include <sstream>

#include "driver/case.h"
#include "machine/block.h"
#include "ops/heat_steps/formula.h"
#include "ops/matmul/tuned.h"
#include "ops/softmax/formula.h"

namespace tno::testing {
namespace {

struct Card {
  const char* name;
  GpuInfo gpu;
};

// From the table of limits in the CUDA Programming Guide.
constexpr std::array kCards{Card{"T4", {0, 75, 40, 64 * 1024}},
                            Card{"A100", {0, 80, 108, 163 * 1024}},
                            Card{"RTX 4090", {0, 89, 128, 99 * 1024}},
                            Card{"B200", {0, 100, 148, 227 * 1024}},
                            Card{"RTX 5090", {0, 120, 170, 99 * 1024}},
                            Card{"H100", {0, 90, 132, 227 * 1024}},
                            Card{"H20", {0, 90, 78, 227 * 1024}},
                            Card{"a seventh of an H100", {0, 90, 16, 227 * 1024}}};

alignas(256) unsigned char never_touched[256];

struct NoMemory : Workspace {
  void* take(size_t /*bytes*/) override { return never_touched; }
};

std::string draw_line(std::mt19937& random) {
  const auto any = [&](std::initializer_list<int> values) {
    return values.begin()[random() % values.size()];
  };
  const auto channels = [&] { return any({1, 2, 3, 4, 7, 8, 16, 24, 64, 67, 256, 1024}); };
  const auto side = [&] { return any({2, 3, 7, 32, 57, 224, 1080}); };
  const int kernel = any({1, 3, 3, 3, 5, 5, 7, 11, 13}), kind = any({0, 1, 2, 3});
  const int groups = kind == 0 ? any({2, 16}) : 1, dilation = kind == 1 ? any({1, 2, 4, 12}) : 1;
  std::ostringstream line;
  line << "batch=" << any({1, 3, 64}) << " in=" << channels() * groups
       << " out=" << channels() * groups << " size=" << side() << 'x' << side()
       << " groups=" << groups << " kernel=" << kernel << " dilation=" << dilation
       << " padding=" << kernel / 2 * dilation << " stride=" << (kind < 2 ? any({1, 2, 4, 5}) : 1)
       << " layout=" << (any({0, 1}) != 0 ? "nchw" : "nhwc")
       << std::array{" dtype=bf16", " dtype=f32", " dtype=f32 strict=1"}[any({0, 1, 2})];
  if (kind == 2) line << " activation=relu " << (any({0, 1}) != 0 ? "pool=1" : "upsample=1");
  return line.str();
}

void plan_both_passes(const Case& test, const GpuInfo& gpu) {
  const auto view = [](const Dims4& size, const Storage& storage) {
    View4 placed = place(size, storage).view;
    placed.data = never_touched;
    return placed;
  };
  const conv2d::Problem& problem = test.problem;
  const View4 input = view(problem.input, test.input), output = view(problem.output(), test.output);
  const View4 weight = view(test.weight_size(), test.weight);
  const View4 bias = view(test.bias_size(), test.weight);
  NoMemory workspace;
  const Context context{nullptr, gpu, &workspace};
  tuned_forward(problem, {input, weight, bias, output, never_touched}, context);
  tuned_backward(problem, {output, input, weight, output, never_touched, input, weight, bias},
                 context);
  tuned_backward(problem, {output, input, weight, output, never_touched, {}, weight, bias},
                 context);
}

// Each of these draws a case, describes it, and plans it. It returns the family, or null for none.

const char* plan_convolution(std::mt19937& random, const GpuInfo& gpu, std::ostream& description) {
  constexpr int64_t kMostElements = int64_t{1} << 30;
  const std::string line = draw_line(random);
  description << line;
  const Case test = parse_case(line);
  const Dims4& size = test.problem.input;
  if (size.n * size.h * size.w * (size.c + test.problem.out_channels) > kMostElements)
    return nullptr;
  const conv2d::Choice choice = conv2d::choose(test.problem, gpu);
  if (choice.family == conv2d::Family::kNone) return nullptr;
  plan_both_passes(test, gpu);
  return choice.text;
}

// Three sizes, any of which may be very long, with a product of at most 2^bits.
std::array<int64_t, 3> draw_sizes(std::mt19937& random, double bits, std::ostream& description) {
  std::array<int64_t, 3> sizes{};
  for (int64_t& size : sizes) {
    const double own = std::uniform_real_distribution(0., std::min(bits, 26.))(random);
    size = static_cast<int64_t>(std::exp2(own));
    if (size > 8 && random() % 2 == 0) size = size / 8 * 8;
    bits -= own;
  }
  std::ranges::shuffle(sizes, random);
  description << sizes[0] << 'x' << sizes[1] << 'x' << sizes[2];
  return sizes;
}

DType draw_dtype(std::mt19937& random, std::ostream& description) {
  const auto dtype = static_cast<DType>(random() % 4);
  description << size_of(dtype) << "-byte ";
  return dtype;
}

const char* plan_matmul(std::mt19937& random, const GpuInfo& gpu, std::ostream& description) {
  const DType dtype = draw_dtype(random, description);
  const int64_t batch = std::array{1, 1, 1, 12, 70'000}[random() % 5];
  description << "matmul, " << batch << " of ";
  const auto [rows, depth, columns] = draw_sizes(random, 40 - std::log2(batch), description);
  const auto matrices = [&](int64_t h, int64_t w, bool transposed) {
    return View4{
        never_touched, dtype, {1, batch, h, w}, {0, h * w, transposed ? 1 : w, transposed ? h : 1}};
  };
  const uint32_t bits = random();
  const bool allow_tf32 = (bits & 4) != 0;
  const matmul::Product product =
      matmul::folded({matrices(rows, depth, (bits & 1) != 0),
                      matrices(depth, columns, (bits & 2) != 0), matrices(rows, columns, false)});
  const matmul::Choice choice = matmul::choose(product, allow_tf32, gpu);
  if (choice.family == matmul::Family::kNone) return nullptr;
  NoMemory workspace;
  matmul::tuned(product, choice, allow_tf32, {nullptr, gpu, &workspace});
  return choice.text;
}

const char* plan_softmax(std::mt19937& random, const GpuInfo& gpu, std::ostream& description) {
  const DType dtype = draw_dtype(random, description);
  description << "softmax, ";
  const auto [outer, length, inner] = draw_sizes(random, 33, description);
  const bool by_rows = random() % 2 == 0, is_backward = random() % 2 == 0;
  NoMemory workspace;
  softmax::tuned_softmax({dtype,
                          is_backward,
                          {never_touched, never_touched},
                          never_touched,
                          by_rows ? outer * inner : outer,
                          length,
                          by_rows ? 1 : inner},
                         {nullptr, gpu, &workspace});
  return "tuned";
}

const char* plan_heat(std::mt19937& random, const GpuInfo& gpu, std::ostream& description) {
  const DType dtype = random() % 2 == 0 ? DType::kFloat32 : DType::kFloat64;
  const int steps = std::array{1, 2, 5, 40, 1'000}[random() % 5];
  description << size_of(dtype) << "-byte heat, " << steps << " steps of ";
  const auto [count, height, width] = draw_sizes(random, 31, description);
  const heat::Grids grids{dtype, count, height + 2, width + 2};
  const heat::Pass pass{grids, static_cast<heat::Direction>(random() % 2), never_touched,
                        never_touched};
  NoMemory workspace;
  const Context context{nullptr, gpu, &workspace};
  heat::halo_step(pass, context);
  heat::tile_step(pass, context);
  if (heat::try_tuned_at_once(pass, steps, context)) return "resident";
  heat::tuned_steps(pass, heat::tuned_depth(grids, steps, gpu), context);
  return "tuned";
}

bool all_fit(const Card& card, decltype(plan_heat)* plan) {
  constexpr int kDraws = 4000;
  emulator::only_check_launches(card.gpu.shared_bytes_per_block, card.gpu.capability >= 90);
  std::mt19937 random;
  std::set<std::string> families;
  for (int draw = 0; draw < kDraws; ++draw) {
    std::ostringstream description;
    try {
      if (const char* family = plan(random, card.gpu, description)) families.insert(family);
    } catch (const std::exception& error) {
      std::cout << card.name << ", " << description.str() << ": " << error.what() << '\n';
      return false;
    }
  }
  std::cout << card.name << ':';
  for (const std::string& family : families) std::cout << ' ' << family;
  std::cout << '\n';
  return true;
}

}  // namespace
}  // namespace tno::testing

int main(int argc, char** argv) {
  using namespace tno::testing;
  const std::map<std::string, decltype(plan_heat)*> plans{{"conv", plan_convolution},
                                                          {"matmul", plan_matmul},
                                                          {"softmax", plan_softmax},
                                                          {"heat", plan_heat}};
  const auto plan = plans.find(argc == 2 ? argv[1] : "");
  if (plan == plans.end()) {
    std::cerr << "usage: fit_cases conv|matmul|softmax|heat\n";
    return 2;
  }
  return std::ranges::all_of(kCards, [&](const Card& card) { return all_fit(card, plan->second); })
             ? 0
             : 1;
}
