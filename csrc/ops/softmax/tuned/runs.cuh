// Moves a tile between global and shared memory in aligned vectors, whatever its shape.
#pragma once

#include "core/divisor.h"
#include "ops/softmax/tuned/share.cuh"

namespace tno::softmax {

// Which threads move which of a tile's runs of neighbouring elements. All the runs of a thread
// start at the same place in a `period` of elements, so it works out where their edges are only
// once.
struct Movers {
  Divisor by_threads;
  int threads;  // For each run.
  int runs;     // At a time.

  Movers(const Staging& staging, int rows, int vectors, int period, int block) {
    const bool is_ragged = staging.stride % period != 0;
    const int side_by_side = team_of_at_least(std::min(vectors, kWarp));
    runs = staging.is_one_run ? 1 : std::min(rows, block / side_by_side);
    if (is_ragged && !staging.is_one_run && runs < rows) runs = std::max(runs / period, 1) * period;
    threads = block / runs;
    by_threads = Divisor(threads);
  }
};

// A run for each row of a tile, or one for them all.
template <class T>
class Runs {
 public:
  __device__ __forceinline__ Runs(const Staging& staging, const Movers& movers, int64_t first,
                                  int rows, int columns)
      : staging_(staging), movers_(movers), origin_(static_cast<int>(first & (kSize - 1))) {
    uint32_t run = threadIdx.x;
    member_ = movers.by_threads.split(run);
    const int runs = staging.is_one_run ? 1 : rows;
    const bool idle = static_cast<int>(run) >= movers.runs || rows == 0 || columns == 0;
    runs_left_ = idle ? 0 : runs - static_cast<int>(run);
    length_ = staging.is_one_run ? rows * columns : columns;
    global_ = first + run * staging.stride;
    shared_ = origin_ + run * staging.pitch;
    end_ = first + (runs - 1) * staging.stride + length_;
  }

  // Where the first element goes in shared memory.
  __device__ __forceinline__ int origin() const { return origin_; }

  // Brings the runs' neighbours along, where they share a vector. `count` is the array's size.
  __device__ __forceinline__ void start_loading(const T* array, int64_t count, T* shared) const {
    const int first = member_ * kSize - (shared_ & (kSize - 1)), step = movers_.threads * kSize;
    const bool is_aligned = reinterpret_cast<uintptr_t>(array) % kVectorBytes == 0;
    if (is_aligned && end_ <= (count & -kSize)) {
      return for_each_place(first, length_, step,
                            [&](int64_t from, int to) { fetch_vector(shared + to, array + from); });
    }
    for_each_place(first, length_, step, [&](int64_t from, int to) {
      if (from + kSize <= count) {
        return is_aligned ? fetch_vector(shared + to, array + from)
                          : fetch_misaligned(shared + to, array + from);
      }
      copy_last_vector(shared + to, array, from, count);
    });
  }

  // The tile before may have stored up to the first sector of each run. If the next tile overlaps
  // this one from column `next`, this one stores up to the first sector from there.
  __device__ __forceinline__ void store(const T* shared, T* array, bool follows, int next) const {
    const int to_sector = static_cast<int>(-global_ & (2 * kSize - 1));
    const int begin = follows ? to_sector : 0, end = next > 0 ? next + to_sector : length_;
    const int head = min(-(shared_ + begin) & (kSize - 1), end - begin);
    const int tail = (end - begin - head) & (kSize - 1);
    for_each_place(begin + head + member_ * kSize, end - tail, movers_.threads * kSize,
                   [&](int64_t to, int from) {
                     VectorOf<T> vector;
                     vector.load(shared + from);
                     vector.store_global(array + to);
                   });
#pragma unroll 1
    for (int edge = member_; edge < head + tail; edge += movers_.threads) {
      for_each_run(edge < head ? begin + edge : edge + end - head - tail,
                   [&](int64_t to, int from) { array[to] = shared[from]; });
    }
  }

 private:
  static constexpr int kSize = Vector<T>::kSize;

  // Calls move(index in the array, index in shared memory) for one place in this thread's runs.
  template <class Move>
  __device__ __forceinline__ void for_each_run(int place, const Move& move) const {
    const int64_t global_step = movers_.runs * staging_.stride;
    const int shared_step = movers_.runs * staging_.pitch;
    int64_t global = global_ + place;
    int shared = shared_ + place;
#pragma unroll 1
    for (int left = runs_left_; left > 0; left -= movers_.runs) {
      move(global, shared);
      global += global_step;
      shared += shared_step;
    }
  }

  template <class Move>
  __device__ __forceinline__ void for_each_place(int first, int end, int step,
                                                 const Move& move) const {
    if (runs_left_ > movers_.runs) {
#pragma unroll 1
      for (int place = first; place < end; place += step) for_each_run(place, move);
    } else if (runs_left_ > 0) {
#pragma unroll 2
      for (int place = first; place < end; place += step) move(global_ + place, shared_ + place);
    }
  }

  const Staging& staging_;
  const Movers& movers_;
  int origin_, member_, runs_left_, length_;
  int64_t global_;  // Where this thread's first run starts,
  int shared_;      // in each memory.
  int64_t end_;     // Of the tile's last run.
};

}  // namespace tno::softmax
