#include "driver/case.h"

#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <utility>

#include "driver/buffer.h"

namespace tno::testing {
namespace {

template <class T>
using Names = std::map<std::string, T>;

const Names<DType> kDTypes{
    {"f32", DType::kFloat32}, {"f16", DType::kFloat16}, {"bf16", DType::kBFloat16}};
const Names<Layout> kLayouts{{"nhwc", Layout::kChannelsLast},
                             {"nchw", Layout::kContiguous},
                             {"shifted", Layout::kShifted},
                             {"sliced", Layout::kSliced}};
const Names<ActivationKind> kActivations{{"identity", ActivationKind::kIdentity},
                                         {"relu", ActivationKind::kRelu},
                                         {"leaky_relu", ActivationKind::kLeakyRelu},
                                         {"tanh", ActivationKind::kTanh},
                                         {"sigmoid", ActivationKind::kSigmoid}};
const Names<bool> kSwitches{{"0", false}, {"1", true}};

// Each key is taken once, so that what is left over is a mistake.
class Words {
 public:
  explicit Words(const std::string& line) {
    std::istringstream in(line);
    for (std::string word; in >> word;) {
      const size_t equals = word.find('=');
      if (equals == std::string::npos) throw std::invalid_argument("not key=value: " + word);
      values_[word.substr(0, equals)] = word.substr(equals + 1);
    }
  }

  std::string text(const std::string& key, const std::string& otherwise) {
    const auto entry = values_.extract(key);
    return entry.empty() ? otherwise : entry.mapped();
  }

  template <class T>
  T named(const std::string& key, const Names<T>& names, T otherwise) {
    const std::string name = text(key, "");
    if (name.empty()) return otherwise;
    if (names.count(name) == 0) throw std::invalid_argument("unknown " + key + ": " + name);
    return names.at(name);
  }

  // "3x5", or "3" for 3x3.
  std::pair<int, int> pair(const std::string& key, int otherwise) {
    const std::string both = text(key, std::to_string(otherwise));
    const size_t cross = both.find('x');
    return {whole(key, both.substr(0, cross)), whole(key, both.substr(cross + 1))};
  }

  int number(const std::string& key, int otherwise) {
    return whole(key, text(key, std::to_string(otherwise)));
  }

  void require_all_taken() const {
    if (!values_.empty()) throw std::invalid_argument("unknown key: " + values_.begin()->first);
  }

 private:
  static int whole(const std::string& key, const std::string& digits) {
    if (digits.empty() || digits.find_first_not_of("0123456789") != std::string::npos) {
      throw std::invalid_argument(key + " needs a whole number, got: " + digits);
    }
    return std::stoi(digits);
  }

  Names<std::string> values_;
};

conv2d::Problem parse_problem(Words& words) {
  conv2d::Problem problem{};
  problem.dtype = words.named("dtype", kDTypes, DType::kBFloat16);
  const auto [height, width] = words.pair("size", 8);
  problem.input = {words.number("batch", 1), words.number("in", 64), height, width};
  problem.out_channels = words.number("out", 64);
  problem.kernel = words.number("kernel", 3);
  const auto [top, left] = words.pair("padding", problem.kernel / 2);
  problem.pad_top = top;
  problem.pad_left = left;
  problem.fusion.upsample = words.named("upsample", kSwitches, false);
  problem.fusion.pool = words.named("pool", kSwitches, false);
  // The slope is a power of two, so that results stay exact.
  problem.fusion.activation = {words.named("activation", kActivations, ActivationKind::kIdentity),
                               0.25};
  const int scale = problem.fusion.upsample ? 2 : 1;
  problem.conv_height = scale * height + 2 * top - problem.kernel + 1;
  problem.conv_width = scale * width + 2 * left - problem.kernel + 1;
  const Dims4 output = problem.output();
  if (output.n * output.c * problem.input.c == 0 || output.h < 1 || output.w < 1) {
    throw std::invalid_argument("the case is empty");
  }
  return problem;
}

int device_attribute(cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, 0));
  return value;
}

}  // namespace

Case parse_case(const std::string& line) {
  Words words(line);
  Case test{};
  test.problem = parse_problem(words);
  const DType dtype = test.problem.dtype;
  const Layout layout = words.named("layout", kLayouts, Layout::kChannelsLast);
  test.input = {words.named("input_dtype", kDTypes, dtype),
                words.named("input_layout", kLayouts, layout)};
  test.weight = {words.named("weight_dtype", kDTypes, dtype),
                 words.named("weight_layout", kLayouts, layout)};
  test.output = {dtype, words.named("output_layout", kLayouts, layout)};
  test.bias = words.named("bias", kSwitches, true);
  test.positions = words.named("positions", kSwitches, true) && test.problem.fusion.pool;
  test.nan_pixel = words.named("nan", kSwitches, false);
  const std::string gradients = words.text("gradients", "iwb");
  if (gradients != "none" && gradients.find_first_not_of("iwb") != std::string::npos) {
    throw std::invalid_argument("gradients needs letters from iwb, or none; got: " + gradients);
  }
  test.input_gradient = gradients.find('i') != std::string::npos;
  test.weight_gradient = gradients.find('w') != std::string::npos;
  test.bias_gradient = gradients.find('b') != std::string::npos && test.bias;
  test.multiprocessors = words.number("sms", 0);
  test.family = words.text("family", "");
  words.require_all_taken();
  return test;
}

std::vector<std::string> case_lines(const std::vector<std::string>& arguments) {
  std::vector<std::string> lines;
  std::string words;
  for (const std::string& argument : arguments) {
    if (argument.find('=') != std::string::npos) {
      words += (words.empty() ? "" : " ") + argument;
      continue;
    }
    std::ifstream file(argument);
    if (!file) throw std::invalid_argument("cannot read " + argument);
    for (std::string line; std::getline(file >> std::ws, line);) {
      if (line[0] != '#') lines.push_back(line);
    }
  }
  if (!words.empty()) lines.push_back(words);
  if (lines.empty()) throw std::invalid_argument("give key=value words or a file of cases");
  return lines;
}

Placement place(const Dims4& size, const Storage& storage) {
  View4 view = channels_last_view(nullptr, storage.dtype, size);
  if (storage.layout == Layout::kContiguous) {
    view.stride = {size.c * size.h * size.w, size.h * size.w, size.w, 1};
  } else if (storage.layout == Layout::kSliced) {
    const Dims4 whole{size.n, size.c + 8, size.h + 1, size.w + 2};
    view.stride = channels_last_view(nullptr, storage.dtype, whole).stride;
  }
  const int64_t first = storage.layout == Layout::kShifted ? 3 : 0;
  return {view, first, first + view.offset(size.n - 1, size.c - 1, size.h - 1, size.w - 1) + 1};
}

GpuInfo gpu_for(const Case& test) {
  return {0,
          device_attribute(cudaDevAttrComputeCapabilityMajor) * 10 +
              device_attribute(cudaDevAttrComputeCapabilityMinor),
          test.multiprocessors > 0 ? test.multiprocessors
                                   : device_attribute(cudaDevAttrMultiProcessorCount),
          device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)};
}

}  // namespace tno::testing
