// One block's work on one tile.
#pragma once

#include "core/launch.cuh"
#include "core/pack.cuh"
#include "mma/split.cuh"
#include "ops/matmul/portable/operand.cuh"

namespace tno::matmul::portable {

struct Params {
  Operand rows, columns;
  View4 output;  // Every part.
  Jobs jobs;
  int group_bytes, group_slices;
  int64_t steps;  // Matrix instructions along the whole depth, which may be less than a slice.
};

template <class Shape, bool InChunks>
class Block {
 public:
  __device__ __forceinline__ Block(const Params& p, uint32_t job)
      : p_(p), tile_(own_share(p, job)), rows_(p.rows, tile_), columns_(p.columns, tile_) {}

  // Fails if it meets a value that is too faint to split, or a result as faint.
  __device__ __forceinline__ bool multiply_on_tensor_cores() const {
    return p_.steps < kSlices ? multiply<true>() : multiply<false>();
  }

  // A shallow product needs no ring, and skips the steps that would multiply only zeros.
  template <bool IsShallow>
  __device__ __forceinline__ bool multiply() const {
    Sums<Shape> sums;
    FaintValues faint;
    const auto copy_slice = [&](unsigned char* stage, int slice) { copy(stage, slice); };
    const auto load = [&](const unsigned char* stage, int step) {
      Fragments<Shape> fragments;
      rows_.load(fragments.rows, stage, Shape::first_row(), step);
      columns_.load(fragments.columns, stage + Shape::kRowBytes, Shape::first_column(), step);
      return fragments;
    };
    const auto inspect = [&](const unsigned char* stage, int) {
      if constexpr (Shape::kStrict) look_through(stage, faint);
    };
    unsigned char* const ring = memory_of(group_);
    if constexpr (IsShallow) {
      copy_and_wait(ring, 0);
#pragma unroll 1
      for (int step = 0; step < p_.steps; ++step) sums.add(load(ring, step));
      inspect(ring, 0);
      __syncthreads();
    } else {
      run_steps(sums, ring, tile_.slices, copy_slice, load, inspect);
    }

    const int lane = static_cast<int>(threadIdx.x % kWarp);
    const int row = Shape::first_row() + lane / 4, column = Shape::first_column() + lane % 4 * 2;
    sums.for_each_product([&](int m, int n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) faint.note(sums.at(m, n, i));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        store_pair(&results_of(group_)[row + 16 * m + 8 * half][column + 8 * n],
                   sums.at(m, n, 2 * half), sums.at(m, n, 2 * half + 1));
      }
    });
    if constexpr (Shape::kStrict) return !__syncthreads_or(faint.seen());
    __syncthreads();
    return true;
  }

  // In float32 arithmetic, which is several times slower but keeps the bits of any value.
  __device__ __forceinline__ void multiply_plainly() const {
    constexpr int kThreadsAcross = 16, kThreadsDown = kThreads / kThreadsAcross;
    constexpr int kAcross = Shape::kColumns / kThreadsAcross;
    constexpr int kCount = Shape::kRows / kThreadsDown * kAcross;
    const auto row = [](int i) {
      return threadIdx.x / kThreadsAcross + i / kAcross * kThreadsDown;
    };
    const auto column = [](int i) {
      return threadIdx.x % kThreadsAcross + i % kAcross * kThreadsAcross;
    };
    unsigned char* const stage = memory_of(group_);
    float sums[kCount] = {};
#pragma unroll 1
    for (int slice = 0; slice < tile_.slices; ++slice) {
      copy_and_wait(stage, slice);
      float partial[kCount] = {};
#pragma unroll 1
      for (int k = 0; k < kSliceBytes / static_cast<int>(sizeof(float)); ++k) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          partial[i] += rows_.value(stage, row(i), k) *
                        columns_.value(stage + Shape::kRowBytes, column(i), k);
        }
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] += partial[i];
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) results_of(group_)[row(i)][column(i)] = sums[i];
    __syncthreads();
  }

  __device__ __forceinline__ void store() const {
    if (sizeof(T) == sizeof(float) || p_.jobs.parts() > 1) return store_as<float>();
    store_as<T>();
  }

 private:
  using T = typename Shape::Element;
  using Rows = Reader<T, Shape::kRows, true, InChunks>;
  using Columns = Reader<T, Shape::kColumns, false, InChunks>;

  using ResultsRow = float[Shape::kColumns + kResultsGap];

  static constexpr bool kGrouped = takes_groups(Shape::kRows, Shape::kColumns, Shape::kStrict);

  // The shuffle tells the compiler that it is the same across the warp.
  static __device__ __forceinline__ unsigned own_group() {
    return kGrouped ? __shfl_sync(~0U, threadIdx.y, 0) : 0;
  }

  // The groups keep step, so all take as many slices. Any beyond the depth read as zeros.
  __device__ __forceinline__ Tile own_share(const Params& p, uint32_t job) const {
    Tile tile = p.jobs[job];
    tile.first_slice += static_cast<int>(group_) * p.group_slices;
    tile.slices = std::min(tile.slices, int{p.group_slices});
    return tile;
  }

  __device__ __forceinline__ unsigned char* memory_of(unsigned group) const {
    return dynamic_shared_memory() + group * p_.group_bytes;
  }

  __device__ __forceinline__ ResultsRow* results_of(unsigned group) const {
    return reinterpret_cast<ResultsRow*>(memory_of(group));
  }

  __device__ __forceinline__ void copy(unsigned char* stage, int slice) const {
    typename Rows::Halves of_rows;
    typename Columns::Halves of_columns;
    rows_.start_copy(stage, slice, of_rows);
    columns_.start_copy(stage + Shape::kRowBytes, slice, of_columns);
    rows_.finish_copy(stage, of_rows);
    columns_.finish_copy(stage + Shape::kRowBytes, of_columns);
  }

  __device__ __forceinline__ void copy_and_wait(unsigned char* stage, int slice) const {
    copy(stage, slice);
    commit_copies();
    await_copies<0>();
    __syncthreads();
  }

  static __device__ __forceinline__ void look_through(const unsigned char* stage,
                                                      FaintValues& faint) {
#pragma unroll
    for (int first = 0; first < Shape::kStageBytes; first += kThreads * kVectorBytes) {
      Pack<float, Vector<float>::kSize> pack;
      pack.load(reinterpret_cast<const float*>(stage + first + threadIdx.x * kVectorBytes));
#pragma unroll
      for (int i = 0; i < Vector<float>::kSize; ++i) faint.note(pack[i]);
    }
  }

  template <class Out>
  __device__ __forceinline__ void store_as() const {
    const View4& output = p_.output;
    constexpr int kPack = Vector<Out>::kSize;
    if (output.stride.w == 1 && output.stride.h % kPack == 0) return store_packs<Out, kPack>();
    store_packs<Out, 1>();
  }

  template <class Out, int N>
  __device__ __forceinline__ void store_packs() const {
    constexpr int kAcross = Shape::kColumns / N, kRowStep = kThreads / kAcross;
    const View4& output = p_.output;
    const int first = static_cast<int>(group_ * kRowStep + threadIdx.x / kAcross);
    const int column = static_cast<int>(threadIdx.x % kAcross * N);
    if (tile_.column + column >= output.size.w) return;
    const int rows = min(Shape::kRows, static_cast<int>(output.size.h) - tile_.row);
    Out* to = &output.at<Out>(tile_.output_n, tile_.c, tile_.row + first, tile_.column + column);
    const auto store_rows = [&](unsigned groups) {
      const int step = static_cast<int>(groups) * kRowStep;
#pragma unroll 4
      for (int row = first; row < rows; row += step, to += step * output.stride.h) {
        total<Out, N>(groups, row, column).store_global(to);
      }
    };
    kGrouped&& blockDim.y > 1 ? store_rows(blockDim.y) : store_rows(1);
  }

  template <class Out, int N>
  __device__ __forceinline__ Pack<Out, N> total(unsigned groups, int row, int column) const {
    constexpr int kRead = std::min(N, Vector<float>::kSize);
    float sums[N] = {};
#pragma unroll 1
    for (unsigned group = 0; group < groups; ++group) {
#pragma unroll
      for (int first = 0; first < N; first += kRead) {
        Pack<float, kRead> terms;
        terms.load(&results_of(group)[row][column + first]);
#pragma unroll
        for (int i = 0; i < kRead; ++i) sums[first + i] += terms[i];
      }
    }
    Pack<Out, N> pack;
    pack.fill([&](int i) { return sums[i]; });
    return pack;
  }

  const Params& p_;
  unsigned group_ = own_group();
  Tile tile_;
  Rows rows_;
  Columns columns_;
};

}  // namespace tno::matmul::portable
