// A thread's share of one line, in global or in shared memory.
#pragma once

#include "ops/softmax/tuned/team.cuh"
#include "ptx/fetch.cuh"

namespace tno::softmax {

enum class Load : uint8_t {
  kPlain,
  kOnce,        // From global memory, sparing the L2 cache for the result.
  kMisaligned,  // From global memory, an element at a time.
};

// `count` items of kLanes neighbouring elements.
template <class T, class Pass, int kLanes>
struct Share {
  using F = Compute<T>;
  // A share that registers cannot hold is swept twice, this many items at a time.
  static constexpr int kChunk = (kLanes > 1 ? 2 : 64 / sizeof(F)) / Pass::kOperands;

  const T* from[Pass::kOperands];
  T* to;
  int from_steps[Pass::kOperands], to_step;
  int count;

  // Fills kMost items of `held`, from element kFirst. There are at least kLeast.
  template <Load kLoad, int kLeast, int kMost, int kFirst = 0, class Elements>
  __device__ __forceinline__ void load(Elements& held) const {
    Pack<T, kLanes> items[kMost][Pass::kOperands];
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
#pragma unroll
      for (int k = 0; k < Pass::kOperands; ++k) {
        const T* item = from[k] + i * from_steps[k];
        items[i][k].fill([](int) { return Elements::kAbsent; });
        if (i >= kLeast && i >= count) continue;
        if constexpr (kLoad == Load::kPlain) items[i][k].load(item);
        if constexpr (kLoad == Load::kOnce) items[i][k].load_once(item);
        if constexpr (kLoad == Load::kMisaligned) items[i][k].fill([&](int j) { return item[j]; });
      }
    }
#pragma unroll
    for (int i = 0; i < kMost * kLanes; ++i) {
#pragma unroll
      for (int k = 0; k < Pass::kOperands; ++k) {
        held.values[kFirst + i][k] = widen_lane(items[i / kLanes][k], i % kLanes);
      }
    }
  }

  // The same for single elements, where the last operand's are neighbours in aligned vectors.
  template <int kMost, class Elements>
  __device__ __forceinline__ void load_run(Elements& held) const {
    constexpr int kLast = Pass::kOperands - 1, kPacked = std::min(kMost, Vector<T>::kSize);
    Pack<T, kPacked> packs[kMost / kPacked];
#pragma unroll
    for (int i = 0; i < kMost; i += kPacked) {
      packs[i / kPacked].fill([](int) { return Elements::kAbsent; });
      if (i < count) packs[i / kPacked].load(from[kLast] + i);
    }
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      if constexpr (kLast > 0) {
        held.values[i][0] = widen(i < count ? from[0][i * from_steps[0]] : T(Elements::kAbsent));
      }
      held.values[i][kLast] = widen_lane(packs[i / kPacked], i % kPacked);
    }
  }

  // Vectors go to global memory.
  template <int kLeast, int kMost, int kFirst = 0, class Elements>
  __device__ __forceinline__ void store(const Elements& held) const {
#pragma unroll
    for (int i = 0; i < kMost; ++i) {
      Pack<T, kLanes> item;
      item.fill([&](int lane) { return held.values[kFirst + i * kLanes + lane][0]; });
      if (i >= kLeast && i >= count) continue;
      kLanes > 1 ? item.store_global(to + i * to_step) : item.store(to + i * to_step);
    }
  }

  // The first sweep, which adds to a summary.
  template <Load kLoad = Load::kPlain>
  __device__ __forceinline__ Summary<F> summarise(Summary<F> own = {kLowest<F>, 0}) const {
    sweep<kLoad>(
        [&](const Share& /*rest*/, auto /*least*/, auto& held) { own = held.added_to(own); });
    return own;
  }

  template <Load kLoad = Load::kPlain>
  __device__ __forceinline__ void finish(const Summary<F>& line) const {
    sweep<kLoad>([&](const Share& rest, auto least, auto& held) {
      held.finish(line);
      rest.template store<least(), kChunk>(held);
    });
  }

  __device__ __forceinline__ void skip(int items) {
#pragma unroll
    for (int k = 0; k < Pass::kOperands; ++k) from[k] += items * from_steps[k];
    to += items * to_step;
    count -= items;
  }

 private:
  // Calls visit(the rest of the share, how much of a chunk it surely has, that chunk).
  template <Load kLoad, class Visit>
  __device__ __forceinline__ void sweep(const Visit& visit) const {
    Share rest = *this;
    const auto visit_next = [&](auto least) {
      Held<Pass, F, kChunk * kLanes> held;
      rest.template load<kLoad, least(), kChunk>(held);
      visit(rest, least, held);
    };
#pragma unroll 1
    for (; rest.count >= kChunk; rest.skip(kChunk))
      visit_next(std::integral_constant<int, kChunk>{});
    if (kChunk > 1 && rest.count > 0) visit_next(std::integral_constant<int, 0>{});
  }
};

// Starts copying a vector from an address that is aligned only for its elements.
template <class T>
__device__ __forceinline__ void fetch_misaligned(T* shared, const T* global) {
  if constexpr (sizeof(T) == 2) {
    VectorOf<T> vector;
    vector.fill([&](int lane) { return global[lane]; });
    vector.store(shared);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fetch_word(reinterpret_cast<uint32_t*>(shared) + i,
                 reinterpret_cast<const uint32_t*>(global) + i);
    }
  }
}

// Copies the vector at `first`, which reaches past the end of an array of `count` elements.
template <class T>
__device__ __forceinline__ void copy_last_vector(T* shared, const T* array, int64_t first,
                                                 int64_t count) {
  VectorOf<T> vector;
  vector.fill([&](int lane) { return array[min(first + lane, count - 1)]; });
  vector.store(shared);
}

// Starts copying vectors to shared memory, for this thread's own use after await_fetches().
template <class T, class Index>
__device__ __forceinline__ void fetch_vectors(const T* from, Index from_step, T* to, int to_step,
                                              int count, bool is_aligned) {
  if (is_aligned) {
#pragma unroll 4
    for (int i = 0; i < count; ++i) fetch_vector(to + i * to_step, from + i * from_step);
    return;
  }
#pragma unroll 2
  for (int i = 0; i < count; ++i) fetch_misaligned(to + i * to_step, from + i * from_step);
}

// The share that starts at element `first` of all the job's arrays.
template <class T, class Pass, int kLanes>
__device__ __forceinline__ Share<T, Pass, kLanes> global_share(const Job& job, int64_t first,
                                                               int step, int count) {
  Share<T, Pass, kLanes> share{{}, static_cast<T*>(job.result) + first, {}, step, count};
#pragma unroll
  for (int k = 0; k < Pass::kOperands; ++k) {
    share.from[k] = static_cast<const T*>(job.operands[k]) + first;
    share.from_steps[k] = step;
  }
  return share;
}

// A row is a head of less than a vector, a body of the result's aligned vectors, and a tail.
template <class T>
struct Row {
  static constexpr int kSize = Vector<T>::kSize;
  int64_t body, vectors;
  int head, tail;

  __device__ __forceinline__ Row(int64_t row, int64_t length) {
    head = static_cast<int>(-row * length & (kSize - 1));
    body = row * length + head;
    vectors = static_cast<uint64_t>(length - head) / kSize;
    tail = static_cast<int>((length - head) & (kSize - 1));
  }

  // An element of the head, and one of the tail, for each of the first members of a team.
  template <class Pass>
  __device__ __forceinline__ auto head_share(const Job& job, int member) const {
    return global_share<T, Pass, 1>(job, body - head + member, 0, member < head);
  }
  template <class Pass>
  __device__ __forceinline__ auto tail_share(const Job& job, int member) const {
    return global_share<T, Pass, 1>(job, body + vectors * kSize + member, 0, member < tail);
  }
};

}  // namespace tno::softmax
