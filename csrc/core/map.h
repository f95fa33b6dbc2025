// Elementwise maps: output[i] = function(inputs[i]...), for any strides, broadcasts included.
// The function takes and returns Compute<T>. binding/map.h describes tensors this way and runs a
// map on the CPU; core/map.cuh runs one on the GPU.
#pragma once

#include <cstdint>

#include "core/index.h"

namespace tno {

// Dimensions that can be walked as one have been merged, so dense operands have rank 1.
struct Map {
  static constexpr int kMaxRank = 16;
  static constexpr int kMaxOperands = 4;  // Operand 0 is the output.

  DType dtype;
  int rank;  // At least 1. Dimension 0 is the innermost.
  int64_t count;
  void* data[kMaxOperands];
  int64_t size[kMaxRank];
  int64_t stride[kMaxRank][kMaxOperands];
};

// Where one element lies in each operand.
template <class T, int kInputs>
struct MapPointers {
  T* operand[kInputs + 1];
};

// The element at `column` of dimension 0, in the row-th combination of the other dimensions.
template <class T, int kInputs>
TNO_HOST_DEVICE MapPointers<T, kInputs> locate(const Map& map, int64_t row, int64_t column) {
  MapPointers<T, kInputs> at;
  for (int k = 0; k <= kInputs; ++k) {
    at.operand[k] = static_cast<T*>(map.data[k]) + column * map.stride[0][k];
  }
  for (int dim = 1; dim < map.rank; ++dim) {
    const int64_t digit = row % map.size[dim];
    row /= map.size[dim];
    for (int k = 0; k <= kInputs; ++k) at.operand[k] += digit * map.stride[dim][k];
  }
  return at;
}

// function(values[0], values[1], ...), computed in Compute<T>.
template <class T, int kInputs, class Function>
TNO_HOST_DEVICE T evaluate(const Function& function, const T (&values)[kInputs]) {
  static_assert(kInputs >= 1 && kInputs < Map::kMaxOperands);
  if constexpr (kInputs == 1) {
    return narrow<T>(function(widen(values[0])));
  } else if constexpr (kInputs == 2) {
    return narrow<T>(function(widen(values[0]), widen(values[1])));
  } else {
    return narrow<T>(function(widen(values[0]), widen(values[1]), widen(values[2])));
  }
}

// One output element.
template <class T, int kInputs, class Function>
struct MapElement {
  Map map;
  Function function;

  TNO_HOST_DEVICE void operator()(int64_t index) const {
    const auto at = locate<T, kInputs>(map, index / map.size[0], index % map.size[0]);
    T values[kInputs];
    for (int k = 0; k < kInputs; ++k) values[k] = *at.operand[k + 1];
    *at.operand[0] = evaluate(function, values);
  }
};

}  // namespace tno
