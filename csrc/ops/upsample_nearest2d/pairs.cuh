// Doubles the width of a dense NCHW image whose rows are not whole vectors.
//
// Bottleneck: instructions, if each element is found by itself. But the output is one run of pairs,
// each an input element twice over, so a thread finds only the pairs of one aligned vector.
#pragma once

#include <cstdint>

#include "core/divisor.h"
#include "core/launch.cuh"
#include "core/pack.cuh"
#include "core/view.h"

namespace tno::upsample {

constexpr int kPairThreads = 256;

struct Pairs {
  const void* input;
  void* output;
  uint32_t count, in_row;
  Divisor by_row, by_repeats;
};

template <class T>
__global__ void __launch_bounds__(kPairThreads) pairs_kernel(const Pairs pairs) {
  constexpr int kLanes = kVectorBytes / sizeof(T), kPairs = kLanes / 2;
  const uint32_t first = (blockIdx.x * kPairThreads + threadIdx.x) * kPairs;
  await_previous_kernel();
  release_next_kernel();
  T values[kPairs];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    uint32_t row = min(first + i, pairs.count - 1);
    const uint32_t column = pairs.by_row.split(row);
    pairs.by_repeats.split(row);
    values[i] = static_cast<const T*>(pairs.input)[row * pairs.in_row + column];
  }
  T* const to = static_cast<T*>(pairs.output) + 2 * first;
  if (first + kPairs <= pairs.count) {
    Pack<T, kLanes> vector;
    vector.fill([&](int lane) { return values[lane / 2]; });
    return vector.store_global(to);
  }
#pragma unroll
  for (int lane = 0; lane < kLanes - 2; ++lane) {
    if (first + lane / 2 < pairs.count) to[lane] = values[lane / 2];
  }
}

// The output is aligned, and has fewer than 2^31 elements.
template <class T>
void write_pairs(const View4& input, const View4& output, const Context& context) {
  const auto width = static_cast<uint32_t>(input.size.w);
  const auto repeats = static_cast<uint32_t>(output.size.h / input.size.h);
  const auto count = static_cast<uint32_t>(output.numel() / 2);
  constexpr uint32_t kBlockPairs = kPairThreads * kVectorBytes / (2 * sizeof(T));
  launch<pairs_kernel<T>>(
      context, {ceil_div(count, kBlockPairs), kPairThreads},
      Pairs{input.data, output.data, count, width, Divisor(width), Divisor(repeats)});
}

}  // namespace tno::upsample
