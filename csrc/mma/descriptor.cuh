// How wgmma is told where an operand lies in shared memory.
#pragma once

#include <cstdint>

#include "ptx/grid.cuh"

namespace tno {

// Where the copy engine puts byte `offset` of a box: it permutes the 16-byte pieces of each row.
template <int SwizzleBytes>
__device__ __forceinline__ int swizzled(int offset) {
  return offset ^ ((offset >> 3) & (SwizzleBytes - 16));
}

// The swizzle follows the address, not the operand's start. So an operand may begin at any row of
// a box, which is what lets one tile of pixels serve every tap of a convolution.
template <int SwizzleBytes>
class Descriptor {
 public:
  // `group_bytes` leads from one group of eight rows to the next. `leading_bytes` leads to the
  // next piece of a row that is stored in pieces: 16 bytes long unswizzled, else SwizzleBytes.
  // Build it with a whole warp, outside hot loops; the shuffle keeps ptxas from moving it back in.
  __device__ __forceinline__ Descriptor(const void* start, int group_bytes, int leading_bytes = 16)
      : low_(__shfl_sync(~0U, (shared_address(start) & kAddressMask) >> 4, 0) | (leading_bytes >> 4)
                                                                                    << 16),
        high_(group_bytes >> 4 | kMode << 30) {}

  __device__ __forceinline__ uint64_t at(int byte_offset) const {
    return static_cast<uint64_t>(high_) << 32 | (low_ + (byte_offset >> 4));
  }

  __device__ __forceinline__ Descriptor operator+(int byte_offset) const {
    Descriptor moved = *this;
    moved.low_ += byte_offset >> 4;
    return moved;
  }

 private:
  static_assert(SwizzleBytes == 0 || SwizzleBytes == 64 || SwizzleBytes == 128);
  static constexpr uint32_t kMode = SwizzleBytes == 0 ? 0 : 128 / SwizzleBytes;
  static constexpr uint32_t kAddressMask = 0x3FFFF;

  uint32_t low_;
  uint32_t high_;
};

}  // namespace tno
