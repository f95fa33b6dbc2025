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
#include "core/walk.h"

namespace tno {

template <int kInputs, class Function>
void naive_map(const Map& map, const Function& function, const Context& context) {
  with_cuda_dtype(map.dtype, [&](auto tag) {
    cuda_for_each(context, map.count, MapElement<decltype(tag), kInputs, Function>{map, function});
  });
}

// Most kernels go through memory upwards, and leave the end of their tensors in the L2 cache.
enum class Traversal : uint8_t { kUp, kDown };

namespace streaming {

constexpr int kThreads = 256;
constexpr int kVectorsPerThread = 2;
constexpr int kVectorsPerBlock = kThreads * kVectorsPerThread;

template <class T>
TNO_HOST_DEVICE int misalignment(const T* element) {
  return reinterpret_cast<uintptr_t>(element) % kVectorBytes / sizeof(T);
}

// Going through uint4 keeps a vector of 16-bit values one access and four registers.
template <class T, class ValueOf>
__device__ __forceinline__ uint4 pack(const ValueOf& value_of) {
  Vector<T> vector;
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) vector.values[i] = value_of(i);
  uint4 bits;
  memcpy(&bits, &vector, sizeof bits);
  return bits;
}

template <class T>
__device__ __forceinline__ T lane_of(const uint4& bits, int lane) {
  Vector<T> vector;
  memcpy(&vector, &bits, sizeof bits);
  return vector.values[lane];
}

template <class T, class Step>
__device__ __forceinline__ uint4 load(const T* first, Step step) {
  if (step == 1 && misalignment(first) == 0) return *reinterpret_cast<const uint4*>(first);
  if (step == 0) return pack<T>([value = *first](int) { return value; });
  return pack<T>([&](int i) { return first[i * step]; });
}

// Lanes [begin, end), of which the first goes to `to`.
template <class T, class Step>
__device__ __forceinline__ void store(const uint4& bits, T* to, Step step, int begin = 0,
                                      int end = Vector<T>::kSize) {
  if (end - begin == Vector<T>::kSize && step == 1 && misalignment(to) == 0) {
    *reinterpret_cast<uint4*>(to) = bits;
    return;
  }
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) {
    if (i >= begin && i < end) to[(i - begin) * step] = lane_of<T>(bits, i);
  }
}

// The map is cut into lines: one if the output is dense, and else one for each row. Lines are cut
// into vectors at the output's 16-byte boundaries, so a vector may hang over an end of its line,
// and in a dense output it may run from one row into the next.
struct Tiling {
  Walk<uint32_t> walk;
  void* data[Map::kMaxOperands] = {};
  bool is_linear[Map::kMaxOperands] = {};
  int row_length, line_length;
  Divisor vectors_per_line;
  uint32_t vectors;

  template <class T>
  Tiling(const Map& map, T /*tag*/) : walk(map), row_length(static_cast<int>(map.size[0])) {
    constexpr int kSize = Vector<T>::kSize;
    for (int k = 0; k < Map::kMaxOperands; ++k) {
      data[k] = map.data[k];
      is_linear[k] = tno::is_linear(map, k);
    }
    line_length = is_linear[0] ? static_cast<int>(map.count) : row_length;
    int most_lead = misalignment(static_cast<T*>(data[0]));
    for (int dim = 1; dim < map.rank && !is_linear[0]; ++dim) {
      if (map.stride[dim][0] % kSize != 0) most_lead = kSize - 1;
    }
    const int per_line = ceil_div(line_length + most_lead, kSize);
    vectors_per_line = Divisor(per_line);
    vectors = static_cast<uint32_t>(map.count / line_length * per_line);
  }

  template <class T>
  __device__ T* operand(int k) const {
    return static_cast<T*>(data[k]);
  }
};

// One vector. Its lanes [begin, end) are elements of the map.
template <int kInputs>
struct Place {
  int begin, end;
  int index;                 // Of lane 0, in the map.
  uint32_t at[kInputs + 1];  // Of lane `begin`, in each operand.
  bool in_one_row;
};

template <class T, int kInputs>
__device__ __forceinline__ Place<kInputs> place_of(const Tiling& tiling, uint32_t vector) {
  constexpr int kSize = Vector<T>::kSize;
  Place<kInputs> place{};
  if (vector >= tiling.vectors) return place;
  uint32_t line = vector;
  int column = static_cast<int>(tiling.vectors_per_line.split(line)) * kSize;
  const bool one_line = tiling.is_linear[0];
  if (one_line) column -= misalignment(tiling.operand<T>(0));
  const uint32_t start = line * tiling.line_length;
  const int in_row = tiling.walk.find(one_line ? max(column, 0) : start, place.at);
  if (!one_line) {
    column -= misalignment(tiling.operand<T>(0) + place.at[0]);
#pragma unroll
    for (int k = 0; k <= kInputs; ++k) place.at[k] += max(column, 0) * tiling.walk.stride[0][k];
  }
  place.begin = max(-column, 0);
  place.end = min(tiling.line_length - column, kSize);
  place.index = static_cast<int>(start) + column;
  place.in_one_row = in_row + kSize <= tiling.row_length;
  return place;
}

template <class T, int kInputs>
__device__ __forceinline__ uint4 load_input(const Tiling& tiling, const Place<kInputs>& place,
                                            int k) {
  constexpr int kSize = Vector<T>::kSize;
  const Walk<uint32_t>& walk = tiling.walk;
  if (place.end <= place.begin) return {};
  if (place.end - place.begin == kSize && (place.in_one_row || tiling.is_linear[k])) {
    return load(tiling.operand<T>(k) + place.at[k], walk.stride[0][k]);
  }
  // Each lane is found by itself. Those that hang over repeat the nearest element.
  uint32_t rest[kSize], at[kSize] = {};
#pragma unroll
  for (int i = 0; i < kSize; ++i) rest[i] = place.index + min(max(i, place.begin), place.end - 1);
#pragma unroll 1
  for (int dim = 0; dim < walk.rank; ++dim) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] += walk.size[dim].split(rest[i]) * walk.stride[dim][k];
  }
  return pack<T>([&](int i) { return tiling.operand<T>(k)[at[i]]; });
}

template <class T, int kInputs, class Function>
__global__ void __launch_bounds__(kThreads)
    map_kernel(const __grid_constant__ Tiling tiling, const Function function,
               const Traversal traversal) {
  constexpr int kSize = Vector<T>::kSize;
  const uint32_t* step = tiling.walk.stride[0];
  const uint32_t block = traversal == Traversal::kUp ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const uint32_t first = block * kVectorsPerBlock;
  const int column = static_cast<int>(first * kSize) - misalignment(tiling.operand<T>(0));
  Place<kInputs> places[kVectorsPerThread];
  uint4 loaded[kVectorsPerThread][kInputs];
  await_previous_kernel();
  release_next_kernel();

  if (tiling.walk.rank == 1 && column >= 0 &&
      column + kVectorsPerBlock * kSize <= tiling.row_length) {
    // The usual case: dense operands, away from both ends, need no division and no bounds.
#pragma unroll
    for (int v = 0; v < kVectorsPerThread; ++v) {
      const uint32_t index = column + (v * kThreads + threadIdx.x) * kSize;
      places[v] = {0, kSize, 0, {index * step[0]}, true};
#pragma unroll
      for (int k = 1; k <= kInputs; ++k) {
        loaded[v][k - 1] = load(tiling.operand<T>(k) + index * step[k], step[k]);
      }
    }
  } else {
#pragma unroll
    for (int v = 0; v < kVectorsPerThread; ++v) {
      places[v] = place_of<T, kInputs>(tiling, first + v * kThreads + threadIdx.x);
    }
#pragma unroll
    for (int k = 1; k <= kInputs; ++k) {
#pragma unroll
      for (int v = 0; v < kVectorsPerThread; ++v) {
        loaded[v][k - 1] = load_input<T>(tiling, places[v], k);
      }
    }
  }

#pragma unroll
  for (int v = 0; v < kVectorsPerThread; ++v) {
    const uint4 result = pack<T>([&](int i) {
      T values[kInputs];
#pragma unroll
      for (int k = 0; k < kInputs; ++k) values[k] = lane_of<T>(loaded[v][k], i);
      return evaluate(function, values);
    });
    store(result, tiling.operand<T>(0) + places[v].at[0], step[0], places[v].begin, places[v].end);
  }
}

}  // namespace streaming

template <int kInputs, class Function>
void tuned_map(const Map& map, const Function& function, const Context& context,
               Traversal traversal = Traversal::kUp) {
  if (map.count == 0) return;
  for_short_pieces(map, [&](const Map& piece) {
    with_cuda_dtype(piece.dtype, [&]<class T>(T tag) {
      const streaming::Tiling tiling(piece, tag);
      const unsigned blocks = ceil_div(tiling.vectors, streaming::kVectorsPerBlock);
      launch<streaming::map_kernel<T, kInputs, Function>>(context, {blocks, streaming::kThreads},
                                                          tiling, function, traversal);
    });
  });
}

}  // namespace tno
