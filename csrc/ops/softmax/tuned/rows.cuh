// A thread's rows of a vector of neighbouring lines, in shared memory.
#pragma once

#include "core/element.cuh"
#include "ops/softmax/tuned/share.cuh"

namespace tno::softmax {

// The larger in each lane, leaving out NaN. One instruction compares two 16-bit values.
template <class T>
__device__ __forceinline__ VectorOf<T> larger(VectorOf<T> a, const VectorOf<T>& b) {
  if constexpr (sizeof(T) == 2) {
    using Pair = PairOf<T>;
    Pair ours[4], theirs[4];
    memcpy(static_cast<void*>(ours), &a, sizeof a);
    memcpy(static_cast<void*>(theirs), &b, sizeof b);
#pragma unroll
    for (int i = 0; i < 4; ++i) ours[i] = __hmax2(ours[i], theirs[i]);
    memcpy(static_cast<void*>(&a), ours, sizeof a);
  } else {
    a.fill([&](int lane) { return fmax(a[lane], b[lane]); });
  }
  return a;
}

template <class T, class Pass>
struct Rows {
  using F = Compute<T>;
  static constexpr int kSize = Vector<T>::kSize;
  using Summaries = Summary<F>[kSize];

  T* first;
  int count, step, operand_step;

  __device__ __forceinline__ void summarise(Summaries& own) const {
    VectorOf<T> peaks;
    peaks.fill([](int) { return -std::numeric_limits<F>::infinity(); });
    if constexpr (Pass::kHasPeak) {
#pragma unroll 4
      for (int row = 0; row < count; ++row) {
        VectorOf<T> vector;
        vector.load(first + row * step);
        peaks = larger(peaks, vector);
      }
    }
#pragma unroll
    for (int j = 0; j < kSize; ++j) own[j] = {F(fmax(widen_lane(peaks, j), kLowest<F>)), 0};
    for_each_row([&](const auto& values) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) own[j].total += Pass::term(values[j], own[j].peak);
    });
  }

  // Stores the results of the lanes whose bits are set.
  __device__ __forceinline__ void finish(const Summaries& lines, T* to, int64_t to_step,
                                         uint32_t lanes) const {
    F scales[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      if constexpr (sizeof(T) == 2) {
        scales[j] = __fdividef(1, lines[j].total);
      } else {
        scales[j] = 1 / lines[j].total;
      }
    }
    for_each_row([&](const auto& values) {
      VectorOf<T> result;
      result.fill([&](int j) {
        return Pass::kHasPeak ? Pass::term(values[j], lines[j].peak) * scales[j]
                              : Pass::result(values[j], lines[j]);
      });
      if (lanes + 1 == 1 << kSize) {
        result.store_global(to);
      } else {
#pragma unroll
        for (int j = 0; j < kSize; ++j) {
          if ((lanes >> j & 1) != 0) to[j] = result[j];
        }
      }
      to += to_step;
    });
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_row(const Visit& visit) const {
    const T* row = first;
#pragma unroll 2
    for (int left = count; left > 0; --left, row += step) {
      F values[kSize][Pass::kOperands];
#pragma unroll
      for (int k = 0; k < Pass::kOperands; ++k) {
        VectorOf<T> vector;
        vector.load(row + k * operand_step);
#pragma unroll
        for (int j = 0; j < kSize; ++j) values[j][k] = widen_lane(vector, j);
      }
      visit(values);
    }
  }
};

// Lanes that are a multiple of `across` apart have the same lines. The lines' shuffles do not
// depend on each other, so they go out together.
template <class Pass, class F, int kSize>
__device__ __forceinline__ void merge_warp(Summary<F> (&lines)[kSize], int across) {
  if (across == kWarp) return;
  if constexpr (Pass::kHasPeak) {
    F peaks[kSize];
#pragma unroll
    for (int j = 0; j < kSize; ++j) peaks[j] = lines[j].peak;
#pragma unroll 1
    for (int gap = across; gap < kWarp; gap *= 2) {
#pragma unroll
      for (F& peak : peaks) peak = fmax(peak, __shfl_xor_sync(kWholeWarp, peak, gap));
    }
#pragma unroll
    for (int j = 0; j < kSize; ++j) lines[j] = {peaks[j], total_under<Pass>(peaks[j], lines[j])};
  }
#pragma unroll 1
  for (int gap = across; gap < kWarp; gap *= 2) {
#pragma unroll
    for (Summary<F>& line : lines) line.total += __shfl_xor_sync(kWholeWarp, line.total, gap);
  }
}

// A transposed operand comes in squares, a cache line from each of a cache line of lines. They land
// among the rows that they hold, and are turned there.
template <class T>
struct Squares {
  static constexpr int kSize = Vector<T>::kSize, kAcross = kLineVectors;
  static constexpr int kSide = kAcross * kSize;

  T* tile;
  int height;

  // `from` is the top of the first line.
  __device__ __forceinline__ void fetch(const T* from, int64_t length, int lines,
                                        bool is_aligned) const {
    const int vector = threadIdx.x % kAcross, count = (height - vector * kSize + kSide - 1) / kSide;
#pragma unroll 1
    for (int line = threadIdx.x / kAcross; line < lines; line += blockDim.x / kAcross) {
      fetch_vectors(from + line * length + vector * kSize, kSide, landing(line, vector),
                    kSide * kSide, count, is_aligned);
    }
  }

  // All threads call this, once all squares have landed. Each turns a vector of vectors at a time.
  __device__ __forceinline__ void turn() const {
    const int column = threadIdx.x % kAcross * kSize, step = blockDim.x / kAcross * kSize;
#pragma unroll 1
    for (int done = 0; done < height; done += step) {
      const int row = done + threadIdx.x / kAcross * kSize;
      const T* const from = landing(column, row % kSide / kSize) + row / kSide * kSide * kSide;
      VectorOf<T> lines[kSize];
#pragma unroll
      for (int j = 0; j < kSize && row < height; ++j) lines[j].load(from + j * kSide);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kSize && row < height; ++i) {
        VectorOf<T> vector;
        vector.fill([&](int j) { return lines[j][i]; });
        vector.store(tile + (row + i) * kSide + column);
      }
    }
  }

 private:
  // In the first square. Vectors that neighbouring threads turn land in different banks.
  __device__ __forceinline__ T* landing(int line, int vector) const {
    return tile + line * kSide + (vector ^ line / kSize) * kSize;
  }
};

}  // namespace tno::softmax
