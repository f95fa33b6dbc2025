// Plans a pass over the windows of a big image, each tied to one pixel of a small one. Pooling
// and upsampling, forward and backward, are all such passes; core/windows.cuh has their kernels.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>

#include "core/cells.h"
#include "core/context.h"
#include "core/divisor.h"
#include "core/view.h"

namespace tno::windows {

constexpr int kThreads = 256;
constexpr int kMostCells = 256;  // In a window, so that a position fits a byte.

// The last rows and columns of the big image may belong to no window.
struct Images {
  View4 big, small;
  // One byte for each small element: row * window.w + column. May be absent; its dtype is not read.
  View4 positions;
  Window window;

  // Whether neighbours in memory are channels, or else columns. A broadcast has no say.
  bool channels_inner() const {
    const View4& lead = big.stride.c == 0 || big.stride.w == 0 ? small : big;
    return lead.size.c > 1 && lead.stride.c < lead.stride.w;
  }
};

inline const char* why_not_tuned(const Window& window) {
  return window.h * window.w <= kMostCells ? nullptr : "only windows of up to 256 cells are tuned";
}

enum class Direction : uint8_t { kReduce, kExpand };

struct Place {
  uint32_t n, c, y, x;
};

// A view whose offsets all fit in 31 bits.
struct Image {
  void* data;
  Place stride;

  template <class T>
  TNO_HOST_DEVICE T* at(const Place& place) const {
    return static_cast<T*>(data) +
           (place.n * stride.n + place.c * stride.c + place.y * stride.y + place.x * stride.x);
  }
};

// An item is one access to the image that is written; in an expansion, repeated down some rows.
struct Plan {
  Image big, small, positions;
  bool channels_inner, takes_2x2_kernel;
  int lanes;          // Elements in one access to the big image.
  bool gather_small;  // The small image is read element by element.
  uint32_t items;
  Divisor channels, rows, columns;  // How many items lie along each.
  uint32_t big_height, small_height, small_width, window_height, window_width;
  Divisor window_columns;

  // The item's number along each dimension. Neighbouring items are neighbours in memory.
  template <bool kChannelsInner>
  TNO_HOST_DEVICE Place locate(uint32_t item) const {
    Place place{};
    if (kChannelsInner) place.c = channels.split(item);
    place.x = columns.split(item);
    place.y = rows.split(item);
    if (!kChannelsInner) place.c = channels.split(item);
    place.n = item;
    return place;
  }
};

// Along a row, two big elements share a small one.
TNO_HOST_DEVICE constexpr int small_lanes(bool channels_inner, int lanes) {
  return channels_inner || lanes == 1 ? lanes : lanes / 2;
}

// The narrower its accesses, the more work a thread takes, so that enough bytes are in flight.
TNO_HOST_DEVICE constexpr int expand_window_rows(int access_bytes) {
  return access_bytes == kVectorBytes ? 1 : 4;
}

// An upsampled row is even, so only a misaligned buffer would be written element by element.
constexpr bool has_expand_2x2(bool routed, bool channels_inner, int lanes) {
  return routed || channels_inner || lanes > 1;
}

using Axis = int64_t Dims4::*;
constexpr Axis kAxes[] = {&Dims4::n, &Dims4::c, &Dims4::h, &Dims4::w};

inline bool allows_lanes(const View4& view, int element_bytes, Axis inner, int lanes) {
  if (lanes == 1 || !view.present()) return true;
  const auto access_bytes = static_cast<uintptr_t>(lanes) * element_bytes;
  if (reinterpret_cast<uintptr_t>(view.data) % access_bytes != 0) return false;
  return std::all_of(std::begin(kAxes), std::end(kAxes), [&](Axis axis) {
    if (axis == inner) return view.stride.*axis == 1 && view.size.*axis % lanes == 0;
    return view.size.*axis == 1 || view.stride.*axis % lanes == 0;
  });
}

namespace detail {

inline Place to_place(const Dims4& dims) {
  return {static_cast<uint32_t>(dims.n), static_cast<uint32_t>(dims.c),
          static_cast<uint32_t>(dims.h), static_cast<uint32_t>(dims.w)};
}

// How an image is cut into items.
struct Items {
  Dims4 count;
  int lanes;
  bool gather_small;
};

inline Axis inner_axis(const Images& images) {
  return images.channels_inner() ? &Dims4::c : &Dims4::w;
}

inline Items items_of_2x2(const Images& images, bool expand) {
  const bool channels_inner = images.channels_inner();
  const Axis inner = inner_axis(images);
  const int bytes = size_of(images.big.dtype);
  const auto small_allows = [&](int lanes) {
    return allows_lanes(images.small, bytes, inner, small_lanes(channels_inner, lanes));
  };

  int lanes = kVectorBytes / bytes;
  while (!allows_lanes(images.big, bytes, inner, lanes) || !(expand || small_allows(lanes)) ||
         !allows_lanes(images.positions, 1, inner, small_lanes(channels_inner, lanes))) {
    lanes /= 2;
  }
  Dims4 count = expand ? images.big.size : images.small.size;
  if (expand) count.h = ceil_div(count.h, 2 * expand_window_rows(lanes * bytes));
  count.*inner /= expand ? lanes : small_lanes(channels_inner, lanes);
  return {count, lanes, !small_allows(lanes)};
}

inline Items items_of_any(const Images& images, bool expand, const GpuInfo& gpu) {
  const Axis inner = inner_axis(images);
  const int bytes = size_of(images.big.dtype), most = kVectorBytes / bytes;
  const bool small_allows = images.channels_inner() &&
                            allows_lanes(images.small, bytes, inner, most) &&
                            allows_lanes(images.positions, 1, inner, most);
  // A thread folds its windows one after another, so while threads are plenty each takes one.
  constexpr int64_t kPlentyPerMultiprocessor = 1024;
  const bool folds_packs =
      small_allows && images.small.numel() > kPlentyPerMultiprocessor * gpu.multiprocessors;
  const int lanes =
      allows_lanes(images.big, bytes, inner, most) && (expand || folds_packs) ? most : 1;
  Dims4 count = expand ? images.big.size : images.small.size;
  if (expand) count.h = ceil_div(count.h, images.window.h);
  count.*inner /= lanes;
  return {count, lanes, true};
}

inline Plan make_plan(const Images& images, Direction direction, const GpuInfo& gpu) {
  const auto& [big, small, positions, window] = images;
  const bool expand = direction == Direction::kExpand;
  Items items = window.is_2x2() ? items_of_2x2(images, expand) : Items{};
  const bool is_routed = positions.present();
  const bool takes_2x2_kernel =
      window.is_2x2() &&
      (!expand || has_expand_2x2(is_routed, images.channels_inner(), items.lanes));
  if (!takes_2x2_kernel) items = items_of_any(images, expand, gpu);
  const Place count = to_place(items.count);
  return {{big.data, to_place(big.stride)},
          {small.data, to_place(small.stride)},
          {positions.data, to_place(positions.stride)},
          images.channels_inner(),
          takes_2x2_kernel,
          items.lanes,
          items.gather_small,
          count.n * count.c * count.y * count.x,
          Divisor(count.c),
          Divisor(count.y),
          Divisor(count.x),
          to_place(big.size).y,
          to_place(small.size).y,
          to_place(small.size).x,
          static_cast<uint32_t>(window.h),
          static_cast<uint32_t>(window.w),
          Divisor(static_cast<uint32_t>(window.w))};
}

inline int64_t last_offset(const View4& view) {
  return view.offset(view.size.n - 1, view.size.c - 1, view.size.h - 1, view.size.w - 1);
}

// Leaves the first `count` steps of the axis in `head`, and the rest in `tail`.
inline void cut(View4& head, View4& tail, int element_bytes, Axis axis, int64_t count) {
  if (!head.present()) return;
  head.size.*axis = count;
  tail.size.*axis -= count;
  tail.data = static_cast<char*>(tail.data) + count * tail.stride.*axis * element_bytes;
}

// The axis that reaches furthest in memory. The 1 makes one with no stride count by its length.
inline Axis axis_to_cut(const Images& images) {
  const auto weight = [&](Axis axis) {
    return (images.small.size.*axis - 1) *
           (1 + std::max(images.big.stride.*axis, images.small.stride.*axis));
  };
  return *std::max_element(std::begin(kAxes), std::end(kAxes),
                           [&](Axis a, Axis b) { return weight(a) < weight(b); });
}

}  // namespace detail

// Calls run(plan) once, or for each piece of an image too large for 32-bit offsets.
template <class Run>
// NOLINTNEXTLINE(misc-no-recursion): each level halves the image.
void for_each_plan(const Images& images, Direction direction, const GpuInfo& gpu, const Run& run) {
  if (images.small.numel() == 0) return;
  const int64_t reach = std::max(
      {images.big.numel(), detail::last_offset(images.big), detail::last_offset(images.small)});
  if (reach < std::numeric_limits<int32_t>::max()) {
    return run(detail::make_plan(images, direction, gpu));
  }
  if (images.small.numel() == 1) {
    throw std::length_error("the cells of one window lie more than 2^31 elements apart");
  }

  const Axis axis = detail::axis_to_cut(images);
  int64_t half = images.small.size.*axis / 2;
  if (half > kVectorBytes) half -= half % kVectorBytes;  // Keeps the second piece aligned.
  const int64_t window = Dims4{1, 1, images.window.h, images.window.w}.*axis;
  const int bytes = size_of(images.big.dtype);
  Images head = images;
  Images tail = images;
  detail::cut(head.big, tail.big, bytes, axis, half * window);
  detail::cut(head.small, tail.small, bytes, axis, half);
  detail::cut(head.positions, tail.positions, 1, axis, half);
  for_each_plan(head, direction, gpu, run);
  for_each_plan(tail, direction, gpu, run);
}

}  // namespace tno::windows
