// Elementwise maps over tensors: describing one, and running it on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>
#include <initializer_list>

#include "core/for_each.h"
#include "core/map.h"

namespace tno {

// The output comes first. The inputs have its dtype and device, and broadcast to its shape.
Map map_of(const char* op,
           std::initializer_list<std::reference_wrapper<const at::Tensor>> operands);

template <class T, int kInputs, class Function>
void map_row(const MapPointers<T, kInputs> at, const int64_t* step, int64_t length,
             const Function function) {
  const auto walk = [&](const auto& step_of) {
    for (int64_t i = 0; i < length; ++i) {
      T values[kInputs];
      for (int k = 1; k <= kInputs; ++k) values[k - 1] = at.operand[k][i * step_of(k)];
      at.operand[0][i * step_of(0)] = evaluate(function, values);
    }
  };
  // With steps known to be 1, the compiler vectorises the loop.
  if (std::all_of(step, step + kInputs + 1, [](int64_t value) { return value == 1; })) {
    walk([](int) { return 1; });
  } else {
    walk([step](int k) { return step[k]; });
  }
}

template <int kInputs, class Function>
void cpu_map(const Map& map, const Function& function) {
  with_cpu_dtype(map.dtype, [&](auto tag) {
    cpu_for_ranges(map.count, 1, [&](int64_t begin, int64_t end) {
      while (begin < end) {
        const int64_t column = begin % map.size[0];
        const int64_t length = std::min(map.size[0] - column, end - begin);
        map_row(locate<decltype(tag), kInputs>(map, begin / map.size[0], column), map.stride[0],
                length, function);
        begin += length;
      }
    });
  });
}

}  // namespace tno
