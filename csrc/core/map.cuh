// Elementwise maps on the GPU.
//
// A map is bound by memory, and a thread that loads one element cannot keep enough bytes in flight
// to fill the bus. So the tuned kernels cut the map into 16-byte packs at the output's boundaries,
// whatever the length of its rows, and keep to so few registers that every thread of a
// multiprocessor has one in flight. An input that is broadcast, strided or aligned otherwise is
// gathered through L1. The first blocks find their addresses, and start their inputs on the way
// from DRAM, while the previous kernel ends.
#pragma once

#include <cstdint>

#include "core/for_each.cuh"
#include "core/full_pack.cuh"
#include "core/map.h"
#include "core/walk.h"
#include "ptx/fetch.cuh"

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

constexpr int kThreads = 256, kResidentBlocks = 8;

// What bounds the registers. Three inputs need more, and some multiprocessors hold fewer threads.
TNO_HOST_DEVICE constexpr int least_resident_blocks([[maybe_unused]] int inputs) {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
  if (inputs < 3) return kResidentBlocks;
#endif
  return kResidentBlocks / 2;
}

// How an operand's share of a pack lies in memory.
enum class Access : uint8_t {
  kFlat,       // Aligned, at the pack's own index.
  kAligned,    // Aligned, within one row.
  kTwoRows,    // In two rows at most.
  kTwoPlanes,  // In many short rows, but two planes at most.
  kAnywhere,
};

__device__ __forceinline__ bool is_one_load(Access access) { return access <= Access::kAligned; }

// The elements before the first whole pack and after the last are loose, and get a thread each, in
// the first blocks. So do all those of a small map, which is bound by the latency of one thread.
struct Packs {
  void* data[Map::kMaxOperands];
  uint32_t head, whole, loose, loose_blocks;
  uint32_t first_wave;                 // In blocks.
  uint32_t extent[Map::kMaxOperands];  // In elements. 0 for an operand that is spread too thinly.
  Traversal traversal;

  template <class T>
  __device__ T* operand(int k) const {
    return static_cast<T*>(data[k]);
  }

  // The number of this thread's pack, which may be past the last.
  __device__ __forceinline__ uint32_t own() const {
    const bool up = traversal == Traversal::kUp;
    return (up ? blockIdx.x - loose_blocks : gridDim.x - 1 - blockIdx.x) * kThreads + threadIdx.x;
  }

  // A broadcast input is fetched by offset and not by use, or all threads would queue for the same
  // few lines.
  template <class T, int kInputs>
  __device__ __forceinline__ void prefetch(uint32_t index) const {
#pragma unroll
    for (int k = 1; k <= kInputs; ++k) {
      if (blockIdx.x >= first_wave || index >= extent[k]) continue;
      prefetch_before_await(operand<T>(k) + index);
    }
  }
};

struct Layout {
  Walk<uint32_t> walk;
  uint32_t row_length, plane_rows;
  Access access[Map::kMaxOperands];
  uint32_t outer_stride[Map::kMaxOperands];  // Of the last dimension, if there are three or more.

  // Replaces the numbers of rows by their offsets in operand k.
  template <int kCount>
  __device__ __forceinline__ void find_rows(int k, uint32_t (&at)[kCount]) const {
    uint32_t rest[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      rest[i] = at[i];
      at[i] = walk.size[1].split(rest[i]) * walk.stride[1][k];
    }
#pragma unroll 1
    for (int dim = 2; dim < walk.rank - 1; ++dim) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) at[i] += walk.size[dim].split(rest[i]) * walk.stride[dim][k];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) at[i] += rest[i] * outer_stride[k];
  }

  __device__ __forceinline__ uint32_t find(int k, uint32_t index) const {
    const uint32_t column = walk.size[0].split(index);
    uint32_t row[] = {index};
    find_rows(k, row);
    return row[0] + column * walk.stride[0][k];
  }
};

// Where a pack lies in an operand that has it in two rows at most.
struct Rows {
  uint32_t first, second;  // Lane 0 as seen from each row.
};

// Steps from lane to lane, which is far cheaper than finding each. `left` counts to the row's end.
template <class T>
__device__ __forceinline__ void gather_short_rows(const T* data, const Layout& layout, int k,
                                                  uint32_t index, uint32_t at, int left,
                                                  FullPack<T>& pack) {
  const Walk<uint32_t>& walk = layout.walk;
  walk.size[0].split(index);
  uint32_t plane = index;
  const uint32_t more_rows = layout.plane_rows - 1 - walk.size[1].split(plane);
  uint32_t next_plane[] = {index + more_rows + 1};
  layout.find_rows(k, next_plane);
  const uint32_t left_in_plane = left + more_rows * layout.row_length, step = walk.stride[0][k];
  const uint32_t to_next_row = walk.stride[1][k] - (layout.row_length - 1) * step;
  pack.fill([&](uint32_t lane) {
    if (lane == left_in_plane) at = next_plane[0];
    const T value = data[at];
    at += left == 1 ? to_next_row : step;
    left = left == 1 ? layout.row_length : left - 1;
    return value;
  });
}

template <class T>
__device__ __forceinline__ void gather(const T* data, const Layout& layout, int k, uint32_t index,
                                       const Rows& rows, int left, FullPack<T>& pack) {
  constexpr int kLanes = Vector<T>::kSize, kLongRow = 512;
  const uint32_t step = layout.walk.stride[0][k];
  if (layout.access[k] == Access::kAnywhere) {
    return pack.fill([&](int i) { return data[layout.find(k, index + i)]; });
  }
  if (layout.access[k] == Access::kTwoPlanes) {
    return gather_short_rows(data, layout, k, index, rows.first, left, pack);
  }
  if (step == 0) {
    const T first = data[rows.first], last = data[rows.second];
    return pack.fill([&](int i) { return i < left ? first : last; });
  }
  // In a shorter row most warps would meet an end, and so take both paths.
  const bool is_long = layout.row_length >= kLongRow;
  if (sizeof(T) == 2 && step == 1 && is_long && left >= 2 * kLanes &&
      layout.row_length - left >= kLanes) {
    return load_from_two_packs(data + rows.first, pack);
  }
  pack.fill([&](int i) { return data[(i < left ? rows.first : rows.second) + i * step]; });
}

template <class T>
__device__ __forceinline__ void scatter(const FullPack<T>& pack, T* data, const Layout& layout,
                                        uint32_t index) {
  if (layout.access[0] == Access::kFlat) return pack.store(data + index);
  if (layout.access[0] == Access::kAligned) return pack.store_global(data + layout.find(0, index));
#pragma unroll
  for (int i = 0; i < Vector<T>::kSize; ++i) data[layout.find(0, index + i)] = pack[i];
}

template <class T, int kInputs, class Function>
__device__ __forceinline__ FullPack<T> evaluate_pack(const Function& function,
                                                     const FullPack<T> (&inputs)[kInputs]) {
  FullPack<T> result;
  result.fill([&](int i) {
    T values[kInputs];
#pragma unroll
    for (int k = 0; k < kInputs; ++k) values[k] = inputs[k][i];
    return evaluate(function, values);
  });
  return result;
}

// find(index, at) gives an element's offset in each operand.
template <class T, int kInputs, class Function, class Find>
__device__ __forceinline__ void map_loose(const Packs& packs, const Function& function,
                                          const Find& find) {
  const uint32_t own = blockIdx.x * kThreads + threadIdx.x, nth = min(own, packs.loose - 1);
  uint32_t at[kInputs + 1];
  const uint32_t index = nth < packs.head ? nth : nth + packs.whole * Vector<T>::kSize;
  packs.prefetch<T, kInputs>(index);
  find(index, at);
  await_previous_kernel();
  release_next_kernel();
  if (own != nth) return;
  T values[kInputs];
#pragma unroll
  for (int k = 1; k <= kInputs; ++k) values[k - 1] = packs.operand<T>(k)[at[k]];
  packs.operand<T>(0)[at[0]] = evaluate(function, values);
}

// Every operand is flat.
template <class T, int kInputs, class Function>
__global__ void __launch_bounds__(kThreads)
    flat_map_kernel(const Packs packs, const Function function) {
  if (blockIdx.x < packs.loose_blocks) {
    return map_loose<T, kInputs>(packs, function, [](uint32_t index, auto& at) {
      for (uint32_t& offset : at) offset = index;
    });
  }
  const uint32_t pack = packs.own(), index = packs.head + pack * Vector<T>::kSize;
  packs.prefetch<T, kInputs>(index);
  await_previous_kernel();
  release_next_kernel();
  if (pack >= packs.whole) return;
  FullPack<T> inputs[kInputs];
#pragma unroll
  for (int k = 1; k <= kInputs; ++k) inputs[k - 1].load(packs.operand<T>(k) + index);
  evaluate_pack(function, inputs).store(packs.operand<T>(0) + index);
}

template <class T, int kInputs, class Function>
__global__ void __launch_bounds__(kThreads, least_resident_blocks(kInputs))
    gathering_map_kernel(const Packs packs, const __grid_constant__ Layout layout,
                         const Function function) {
  if (blockIdx.x < packs.loose_blocks) {
    return map_loose<T, kInputs>(packs, function,
                                 [&](uint32_t index, auto& at) { layout.walk.find(index, at); });
  }
  const uint32_t pack = packs.own(), index = packs.head + pack * Vector<T>::kSize;
  packs.prefetch<T, kInputs>(index);
  uint32_t row = index;
  const uint32_t column = layout.walk.size[0].split(row);
  const int left = static_cast<int>(layout.row_length - column);
  Rows rows[kInputs];
#pragma unroll
  for (int k = 1; k <= kInputs; ++k) {
    rows[k - 1] = {index, index};
    if (layout.access[k] == Access::kFlat) continue;
    uint32_t starts[] = {row, row + (left < Vector<T>::kSize)};
    layout.find_rows(k, starts);
    rows[k - 1] = {starts[0] + column * layout.walk.stride[0][k],
                   starts[1] - left * layout.walk.stride[0][k]};
  }
  await_previous_kernel();
  release_next_kernel();
  if (pack >= packs.whole) return;
  FullPack<T> inputs[kInputs];
#pragma unroll
  for (int k = 1; k <= kInputs; ++k) {
    if (is_one_load(layout.access[k])) inputs[k - 1].load(packs.operand<T>(k) + rows[k - 1].first);
  }
#pragma unroll
  for (int k = 1; k <= kInputs; ++k) {
    if (is_one_load(layout.access[k])) continue;
    gather(packs.operand<T>(k), layout, k, index, rows[k - 1], left, inputs[k - 1]);
  }
  scatter(evaluate_pack(function, inputs), packs.operand<T>(0), layout, index);
}

inline Packs packs_of(const Map& map, Traversal traversal, const GpuInfo& gpu) {
  constexpr int64_t kLooseForEachMultiprocessor = 1024;
  const int lanes = kVectorBytes / size_of(map.dtype);
  Packs packs{.first_wave = static_cast<uint32_t>(gpu.multiprocessors * kResidentBlocks),
              .traversal = traversal};
  std::ranges::copy(map.data, packs.data);
  for (int k = 1; k < Map::kMaxOperands; ++k) {
    int64_t extent = 1;
    for (int dim = 0; dim < map.rank; ++dim) extent += (map.size[dim] - 1) * map.stride[dim][k];
    packs.extent[k] = extent <= map.count ? extent : 0;
  }
  if (map.count > kLooseForEachMultiprocessor * gpu.multiprocessors) {
    const int to_boundary = (lanes - misalignment(map.data[0], size_of(map.dtype))) % lanes;
    packs.head = is_contiguous(map, 0) ? to_boundary : 0;
    packs.whole = (map.count - packs.head) / lanes;
  }
  packs.loose = map.count - packs.whole * lanes;
  packs.loose_blocks = ceil_div(packs.loose, kThreads);
  return packs;
}

inline Access access_of(const Map& map, int k, uint32_t head) {
  const int bytes = size_of(map.dtype), lanes = kVectorBytes / bytes;
  const bool starts_aligned = (misalignment(map.data[k], bytes) + head) % lanes == 0;
  if (starts_aligned && is_contiguous(map, k)) return Access::kFlat;
  if (map.size[0] < lanes) {
    return map.size[0] * map.size[1] < lanes ? Access::kAnywhere : Access::kTwoPlanes;
  }
  const bool in_one_row = map.rank == 1 || (head == 0 && map.size[0] % lanes == 0);
  bool aligned = starts_aligned && in_one_row && map.stride[0][k] == 1;
  for (int dim = 1; dim < map.rank; ++dim) aligned &= map.stride[dim][k] % lanes == 0;
  return aligned ? Access::kAligned : Access::kTwoRows;
}

template <class T, int kInputs, class Function>
void launch_map(const Map& map, const Packs& packs, const Function& function,
                const Context& context) {
  const LaunchShape shape{packs.loose_blocks + ceil_div(packs.whole, kThreads), kThreads};
  bool all_flat = true;
  for (int k = 0; k <= kInputs; ++k) all_flat &= access_of(map, k, packs.head) == Access::kFlat;
  if (all_flat)
    return launch<flat_map_kernel<T, kInputs, Function>>(context, shape, packs, function);
  Layout layout{Walk<uint32_t>(map), static_cast<uint32_t>(map.size[0]),
                static_cast<uint32_t>(map.size[1])};
  for (int k = 0; k <= kInputs; ++k) {
    layout.access[k] = access_of(map, k, packs.head);
    layout.outer_stride[k] = map.rank > 2 ? layout.walk.stride[map.rank - 1][k] : 0;
  }
  launch<gathering_map_kernel<T, kInputs, Function>>(context, shape, packs, layout, function);
}

}  // namespace streaming

template <int kInputs, class Function>
void tuned_map(const Map& map, const Function& function, const Context& context,
               Traversal traversal = Traversal::kUp) {
  if (map.count == 0) return;
  for_short_pieces(map, [&](const Map& piece) {
    const streaming::Packs packs = streaming::packs_of(piece, traversal, context.gpu);
    with_cuda_dtype(piece.dtype, [&]<class T>(T) {
      streaming::launch_map<T, kInputs>(piece, packs, function, context);
    });
  });
}

}  // namespace tno
