// An operand's way through shared memory, where it keeps the order that it has in global memory.
#pragma once

#include "mma/warp_product.cuh"
#include "ops/matmul/portable/tiling.h"

namespace tno::matmul::portable {

using namespace warp_product;

static_assert(kDepthBytes == kSliceBytes);
constexpr int kWordBytes = 4;

// A slice in shared memory: rows of chunks, each row a line or, if Turned, one place in the depth.
template <class T, int Lines, bool Turned>
struct Box {
  static constexpr int kPerChunk = Vector<T>::kSize, kDepth = kSliceBytes / sizeof(T);
  static constexpr bool kTurned = Turned;
  static constexpr int kRows = Turned ? kDepth : Lines;
  static constexpr int kChunks = (Turned ? Lines : kDepth) / kPerChunk;

  static __device__ __forceinline__ int at(int row, int byte) {
    constexpr int kRun = Turned && sizeof(T) == sizeof(float) ? 2 : 1;
    return swizzled<kChunks, kRun>(row, byte / kVectorBytes) + byte % kVectorBytes;
  }
};

// Which bytes of a box a thread copies, `Bytes` at a time: the same place in several rows.
template <class Box, int Bytes>
struct Share {
  static constexpr int kAcross = Box::kChunks * kVectorBytes / Bytes;
  static constexpr int kRowStep = kThreads / kAcross, kPasses = Box::kRows / kRowStep;

  int row = static_cast<int>(threadIdx.x / kAcross);
  int byte = static_cast<int>(threadIdx.x % kAcross * Bytes);

  // The swizzle repeats after eight rows, which leaves few offsets to keep in registers.
  __device__ __forceinline__ int at(int rows_down) const {
    return Box::at(row + rows_down % 8, byte) + rows_down / 8 * 8 * Box::kChunks * kVectorBytes;
  }
};

// With InChunks, the operand is known to allow them.
template <class T, int Lines, bool IsRows, bool InChunks>
class Reader {
 public:
  // cp.async moves nothing smaller than a word, so single 16-bit values pass through registers.
  using Halves = uint32_t[Lines * kSliceBytes / kWordBytes / kThreads][2];

  __device__ __forceinline__ Reader(const Operand& operand, const Tile& tile) : operand_(operand) {
    const View4& view = operand.view;
    const int line = IsRows ? tile.row : tile.column, k = tile.first_slice * kDepth;
    const int row = operand.turned ? k : line, place = operand.turned ? line : k;
    first_ = &view.at<T>(tile.n, tile.c, row, place);
    rows_ = static_cast<int>(view.size.h) - row;
    places_ = static_cast<int>(view.size.w) - place;
    chunks_ = operand.turned ? own_chunks<Across>() : own_chunks<Along>();
  }

  // What lies outside the operand becomes zero.
  __device__ __forceinline__ void start_copy(unsigned char* to, int slice, Halves& halves) const {
    if (InChunks || operand_.access == Access::kChunks) return copy_chunks(to, slice);
    const int k = slice * kDepth;
    const Dims4& stride = operand_.view.stride;
    if (operand_.turned) {
      start_box<Across>(to, {first_ + k * stride.h, rows_ - k, places_}, halves);
    } else {
      start_box<Along>(to, {first_ + k * stride.w, rows_, places_ - k}, halves);
    }
  }

  __device__ __forceinline__ void finish_copy(unsigned char* to, const Halves& halves) const {
    if (!moves_halves()) return;
    operand_.turned ? store_halves<Across>(to, halves) : store_halves<Along>(to, halves);
  }

  // A warp's fragments for one matrix instruction's depth, 16 lines to an entry from `first` on.
  template <int Entries>
  __device__ __forceinline__ void load(uint32_t (&entries)[Entries][4], const unsigned char* box,
                                       int first, int step) const {
    const int lane = static_cast<int>(threadIdx.x % kWarp);
    // Of the four 8 x 8 matrices of an entry, the rows' go down first, and the columns' along.
    const int line_half = IsRows ? lane / 8 % 2 : lane / 16;
    const int depth_half = IsRows ? lane / 16 : lane / 8 % 2;
    constexpr int kStepRows = kDepth / kSlices, kRowBytes = Lines * sizeof(T);
    if (!operand_.turned) {
      box += Along::at(first + 8 * line_half + lane % 8, (2 * step + depth_half) * kVectorBytes);
#pragma unroll
      for (int i = 0; i < Entries; ++i) load_matrices(entries[i], box + 16 * i * kSliceBytes);
      return;
    }
    box += step * kStepRows * kRowBytes;
#pragma unroll
    for (int i = 0; i < Entries; ++i, first += 16) {
      if constexpr (sizeof(T) == 2) {
        const int byte = (first + 8 * line_half) * 2;
        load_matrices<true>(entries[i], box + Across::at(8 * depth_half + lane % 8, byte));
      } else {  // ldmatrix turns only 16-bit values.
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int line = first + 8 * (IsRows ? j % 2 : j / 2) + lane / 4;
          const int deeper = 4 * (IsRows ? j / 2 : j % 2) * kRowBytes;
          entries[i][j] =
              *reinterpret_cast<const uint32_t*>(box + Across::at(lane % 4, line * 4) + deeper);
        }
      }
    }
  }

  __device__ __forceinline__ T value(const unsigned char* box, int line, int k) const {
    constexpr int kBytes = sizeof(T);
    return *reinterpret_cast<const T*>(
        box + (operand_.turned ? Across::at(k, line * kBytes) : Along::at(line, k * kBytes)));
  }

 private:
  using Along = Box<T, Lines, false>;
  using Across = Box<T, Lines, true>;
  static constexpr int kDepth = Along::kDepth;

  // A box's corner, and how much of the operand is left from there.
  struct Source {
    const T* corner;
    int rows, places;
  };

  __device__ __forceinline__ bool moves_halves() const {
    return !InChunks && sizeof(T) < kWordBytes && operand_.access == Access::kHalves;
  }

  template <class B>
  __device__ __forceinline__ void start_box(unsigned char* to, const Source& from,
                                            Halves& halves) const {
    moves_halves() ? load_halves<B>(from, halves) : copy_words<B>(to, from);
  }

  // A thread's chunks in the first slice. Each pass of the block covers the next bytes of the box
  // in either order, so the copies need no branch.
  struct Chunks {
    const T* source;
    int offset;
    int depth;   // What is left of it, from the first chunk on.
    int passes;  // Those that stay within the operand's lines.
  };

  template <class B>
  __device__ __forceinline__ Chunks own_chunks() const {
    using S = Share<B, kVectorBytes>;
    const S own;
    const int place = own.byte / static_cast<int>(sizeof(T));
    const int rows = rows_ - own.row, places = places_ - place;
    const T* const source = first_ + own.row * operand_.view.stride.h + place;
    if (B::kTurned) return {source, B::at(own.row, own.byte), rows, places > 0 ? S::kPasses : 0};
    return {source, B::at(own.row, own.byte), places, ceil_div(rows, S::kRowStep)};
  }

  __device__ __forceinline__ void copy_chunks(unsigned char* to, int slice) const {
    using Down = Share<Along, kVectorBytes>;
    constexpr int kDeeper = Share<Across, kVectorBytes>::kRowStep;
    const bool turned = operand_.turned;
    const int64_t stride = operand_.view.stride.h;
    const int64_t pass_stride = stride * (turned ? kDeeper : Down::kRowStep);
    const int depth = chunks_.depth - slice * kDepth;
    const int passes = min(chunks_.passes, turned      ? (depth + kDeeper - 1) / kDeeper
                                           : depth > 0 ? Down::kPasses
                                                       : 0);
    const T* source = chunks_.source + slice * (turned ? kDepth * stride : kDepth);
    const auto copy = [&]<bool Reread>() {
#pragma unroll
      for (int pass = 0; pass < Down::kPasses; ++pass, source += pass_stride) {
        unsigned char* const chunk = to + chunks_.offset + pass * kThreads * kVectorBytes;
        copy_async<kVectorBytes, Reread>(chunk, source, pass < passes);
      }
    };
    if (operand_.is_reread) return copy.template operator()<true>();
    copy.template operator()<false>();
  }

  template <class B>
  __device__ __forceinline__ void copy_words(unsigned char* to, const Source& from) const {
    using S = Share<B, kWordBytes>;
    const S own;
    const Dims4& stride = operand_.view.stride;
    const int place = own.byte / static_cast<int>(sizeof(T));
    const int rows = place < from.places ? from.rows - own.row : 0;
    const T* source = from.corner + own.row * stride.h + place * stride.w;
#pragma unroll
    for (int row = 0; row < B::kRows; row += S::kRowStep, source += S::kRowStep * stride.h) {
      copy_async<kWordBytes>(to + own.at(row), source, row < rows);
    }
  }

  template <class B>
  __device__ __forceinline__ void load_halves(const Source& from, Halves& halves) const {
    using S = Share<B, kWordBytes>;
    const S own;
    const Dims4& stride = operand_.view.stride;
    const int place = own.byte / 2;
    const auto* source =
        reinterpret_cast<const uint16_t*>(from.corner) + own.row * stride.h + place * stride.w;
#pragma unroll
    for (int pass = 0; pass < S::kPasses; ++pass, source += S::kRowStep * stride.h) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int rows = place + i < from.places ? from.rows - own.row : 0;
        halves[pass][i] = pass * S::kRowStep < rows ? __ldg(source + i * stride.w) : 0;
      }
    }
  }

  template <class B>
  static __device__ __forceinline__ void store_halves(unsigned char* to, const Halves& halves) {
    using S = Share<B, kWordBytes>;
    const S own;
#pragma unroll
    for (int pass = 0; pass < S::kPasses; ++pass) {
      *reinterpret_cast<uint32_t*>(to + own.at(pass * S::kRowStep)) =
          __byte_perm(halves[pass][0], halves[pass][1], 0x5410);
    }
  }

  const Operand& operand_;
  const T* first_;
  int rows_, places_;
  Chunks chunks_;
};

}  // namespace tno::matmul::portable
