// The two tuned passes over windows: reduce (big image to small) and expand (small to big).
//
// A Rule of reduce has a Fold<F>, which is offered each cell of a window in row order with its
// position, and then holds the `value`. If Rule::kHasPositions it also names a `position`.
#pragma once

#include <cstdint>

#include "core/windows_2x2.cuh"
#include "core/windows_any.cuh"

namespace tno::windows {

// Calls body(Shape{}) with the plan's layout and width.
template <class T, int kLanes = kVectorBytes / sizeof(T), class Body>
void with_shape(const Plan& plan, const Body& body) {
  if constexpr (kLanes > 1) {
    if (plan.lanes < kLanes) return with_shape<T, kLanes / 2>(plan, body);
  }
  if (plan.channels_inner) return body(Shape<T, true, kLanes>{});
  return body(Shape<T, false, kLanes>{});
}

template <auto Kernel>
void launch_plan(const Plan& plan, const Context& context, int items_per_thread = 1) {
  const uint32_t threads = ceil_div(plan.items, items_per_thread);
  // Smaller blocks spread a small image over more multiprocessors.
  const bool fills_gpu = threads / kThreads >= static_cast<uint32_t>(context.gpu.multiprocessors);
  const uint32_t block = fills_gpu ? kThreads : kThreads / 2;
  launch<Kernel>(context, {ceil_div(threads, block), block}, plan);
}

template <class T, class Rule>
void reduce(const Images& images, const Context& context) {
  for_each_plan(images, Direction::kReduce, context.gpu, [&](const Plan& plan) {
    if (plan.takes_2x2_kernel) {
      with_shape<T>(plan, [&]<class S>(S) {
        launch_plan<reduce_2x2_kernel<S, Rule>>(plan, context, S::kReduceItems);
      });
    } else if (plan.lanes == 1) {
      launch_plan<reduce_any_kernel<T, 1, Rule>>(plan, context);
    } else {
      launch_plan<reduce_any_kernel<T, kVectorBytes / sizeof(T), Rule>>(plan, context);
    }
  });
}

// Values are only moved, so types of one size share their kernels.
template <bool kRouted>
void expand(const Images& images, const Context& context) {
  for_each_plan(images, Direction::kExpand, context.gpu, [&](const Plan& plan) {
    const auto run = [&]<class T>(T) {
      if (plan.takes_2x2_kernel) {
        with_shape<T>(plan, [&]<class S>(S) {
          if constexpr (has_expand_2x2(kRouted, S::kChannelsInner, S::kBig)) {
            launch_plan<expand_2x2_kernel<S, kRouted>>(plan, context);
          }
        });
      } else if (plan.lanes == 1) {
        launch_plan<expand_any_kernel<T, 1, kRouted>>(plan, context);
      } else {
        launch_plan<expand_any_kernel<T, kVectorBytes / sizeof(T), kRouted>>(plan, context);
      }
    };
    const int bytes = size_of(images.big.dtype);
    if (bytes == 2) return run(uint16_t{});
    if (bytes == 4) return run(uint32_t{});
    return run(uint64_t{});
  });
}

}  // namespace tno::windows
