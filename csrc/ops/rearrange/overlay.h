// A block laid over a dense tensor: an insert, or either of its gradients.
#pragma once

#include <cstdint>
#include <span>

#include "core/context.h"
#include "core/view.h"

namespace tno::rearrange {

struct Overlay {
  static constexpr int kMaxRank = 6;

  // The block covers [begin, end) of a dimension of the output.
  struct Side {
    int64_t size, begin, end, block_stride;
  };

  DType dtype;
  void* output;       // Dense, with side 0 innermost.
  const void* under;  // With the output's strides. Null stands for zeros, here and for the block.
  const void* block;
  int rank = 0;
  Side sides[kMaxRank] = {};

  // Adds the next dimension outwards, as part of the last if it can. False if there is no room.
  bool append(const Side& next) {
    if (Side* last = sides + (rank > 0 ? rank - 1 : 0);
        rank > 0 && last->end - last->begin == last->size &&
        next.block_stride == last->block_stride * last->size) {
      const int64_t scale = last->size;
      *last = {next.size * scale, next.begin * scale, next.end * scale, last->block_stride};
      return true;
    }
    if (rank == kMaxRank) return false;
    sides[rank++] = next;
    return true;
  }

  int64_t count() const {
    int64_t count = 1;
    for (int dim = 0; dim < rank; ++dim) count *= sides[dim].size;
    return count;
  }

  // Whether the tuned kernel takes it. A large block in another layout is better left to a
  // transpose.
  bool fits_kernel() const {
    constexpr int64_t kSmall = 1 << 17;
    int64_t reach = 0;
    for (int dim = 0; dim < rank; ++dim) reach += sides[dim].size * sides[dim].block_stride;
    return rank > 0 && (sides[0].block_stride <= 1 || count() <= kSmall) &&
           count() < INT32_MAX / 2 && reach < INT32_MAX && is_vector_aligned(output) &&
           is_vector_aligned(under);
  }
};

// One or two of one dtype, in one launch.
void tuned_overlays(std::span<const Overlay> overlays, const Context& context);

}  // namespace tno::rearrange
