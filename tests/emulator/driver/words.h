// A line of key=value words.
#pragma once

#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/view.h"

namespace tno::testing {

template <class T>
using Names = std::map<std::string, T>;

const Names<DType> kDTypes{
    {"f32", DType::kFloat32}, {"f16", DType::kFloat16}, {"bf16", DType::kBFloat16}};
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

}  // namespace tno::testing
