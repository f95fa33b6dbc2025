// Elementwise maps on the GPU.
//
// A map is bound by memory, and a thread that loads one element cannot keep enough bytes in flight
// to fill the bus. So the tuned kernel moves 16-byte vectors, and issues all of a thread's loads
// before it uses any. Vectors follow the output's alignment; an input that is aligned otherwise,
// strided or broadcast is gathered through L1, which still fetches each of its bytes once.
#pragma once

#include <cstdint>

#include "core/for_each.cuh"
#include "core/map.h"

namespace tno {

template <int kInputs, class Function>
void naive_map(const Map& map, const Function& function, const Context& context) {
  with_cuda_dtype(map.dtype, [&](auto tag) {
    cuda_for_each(context, map.count, MapElement<decltype(tag), kInputs, Function>{map, function});
  });
}

namespace streaming {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 2;
constexpr int kVectorsPerBlock = kThreads * kVectorsPerThread;

// Each row of the map is cut into vectors, the first of which starts `lead` elements early.
struct Tiling {
  int lead;
  int64_t vectors_per_row;
  int64_t vectors;
};

template <class T>
__device__ __forceinline__ bool is_one_access(const T* first, int64_t step) {
  return step == 1 && reinterpret_cast<uintptr_t>(first) % kVectorBytes == 0;
}

// Going through uint4 keeps a vector of 16-bit values one access and four registers.
template <class T>
__device__ __forceinline__ uint4 load(const T* first, int64_t step) {
  if (is_one_access(first, step)) return *reinterpret_cast<const uint4*>(first);
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) vector.values[i] = first[i * step];
  uint4 bits;
  memcpy(&bits, &vector, sizeof bits);
  return bits;
}

template <class T, int kInputs, class Function>
__device__ __forceinline__ void evaluate_and_store(const Function& function,
                                                   const uint4 (&loaded)[kInputs], T* first,
                                                   int64_t step) {
  Vector<T> inputs[kInputs], result;
  memcpy(inputs, loaded, sizeof inputs);
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) {
    T values[kInputs];
#pragma unroll
    for (int k = 0; k < kInputs; ++k) values[k] = inputs[k].values[i];
    result.values[i] = evaluate(function, values);
  }
  if (is_one_access(first, step)) {
    uint4 bits;
    memcpy(&bits, &result, sizeof bits);
    *reinterpret_cast<uint4*>(first) = bits;
  } else {
#pragma unroll
    for (int i = 0; i < Vector<T>::kSize; ++i) first[i * step] = result.values[i];
  }
}

// A block's share of a map of rank 1, away from both ends: no division and no bounds.
template <class T, int kInputs, class Function>
__device__ __forceinline__ void map_interior(const Map& map, const Function& function,
                                             int64_t block_column) {
  const auto element = [&](int k, int v) {
    const int64_t column = block_column + (v * kThreads + threadIdx.x) * Vector<T>::kSize;
    return static_cast<T*>(map.data[k]) + column * map.stride[0][k];
  };
  uint4 loaded[kVectorsPerThread][kInputs];
#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
#pragma unroll
    for (int k = 1; k <= kInputs; ++k) loaded[v][k - 1] = load(element(k, v), map.stride[0][k]);
  }
#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
    evaluate_and_store(function, loaded[v], element(0, v), map.stride[0][0]);
  }
}

// Any one vector, which may hang over either end of its row.
template <class T, int kInputs, class Function>
__device__ __forceinline__ void map_vector(const Map& map, const Tiling& tiling,
                                           const Function& function, int64_t vector) {
  constexpr int kSize = Vector<T>::kSize;
  const int64_t column = vector % tiling.vectors_per_row * kSize - tiling.lead;
  const auto at = locate<T, kInputs>(map, vector / tiling.vectors_per_row, column);
  const int64_t* step = map.stride[0];
  if (column >= 0 && column + kSize <= map.size[0]) {
    uint4 loaded[kInputs];
#pragma unroll
    for (int k = 1; k <= kInputs; ++k) loaded[k - 1] = load(at.operand[k], step[k]);
    return evaluate_and_store(function, loaded, at.operand[0], step[0]);
  }
#pragma unroll 1
  for (int i = column < 0 ? tiling.lead : 0; i < kSize && column + i < map.size[0]; ++i) {
    T values[kInputs];
#pragma unroll
    for (int k = 1; k <= kInputs; ++k) values[k - 1] = at.operand[k][i * step[k]];
    at.operand[0][i * step[0]] = evaluate(function, values);
  }
}

template <class T, int kInputs, class Function>
__global__ void __launch_bounds__(kThreads)
    map_kernel(const __grid_constant__ Map map, const Tiling tiling, const Function function) {
  constexpr int kSize = Vector<T>::kSize;
  await_previous_kernel();
  release_next_kernel();
  const int64_t first = int64_t{blockIdx.x} * kVectorsPerBlock;
  const int64_t column = first * kSize - tiling.lead;
  if (map.rank == 1 && column >= 0 && column + kVectorsPerBlock * kSize <= map.count) {
    return map_interior<T, kInputs>(map, function, column);
  }
#pragma unroll 1
  for (int v = 0; v < kVectorsPerThread; ++v) {
    const int64_t vector = first + v * kThreads + threadIdx.x;
    if (vector < tiling.vectors) map_vector<T, kInputs>(map, tiling, function, vector);
  }
}

}  // namespace streaming

template <int kInputs, class Function>
void tuned_map(const Map& map, const Function& function, const Context& context) {
  if (map.count == 0) return;
  with_cuda_dtype(map.dtype, [&](auto tag) {
    using T = decltype(tag);
    streaming::Tiling tiling{};
    tiling.lead = reinterpret_cast<uintptr_t>(map.data[0]) % kVectorBytes / sizeof(T);
    tiling.vectors_per_row = ceil_div(map.size[0] + tiling.lead, Vector<T>::kSize);
    tiling.vectors = map.count / map.size[0] * tiling.vectors_per_row;
    // One grid covers 2^40 vectors, more than any GPU holds.
    const auto blocks =
        static_cast<unsigned>(ceil_div(tiling.vectors, streaming::kVectorsPerBlock));
    launch<streaming::map_kernel<T, kInputs, Function>>(context, {blocks, streaming::kThreads}, map,
                                                        tiling, function);
  });
}

}  // namespace tno
