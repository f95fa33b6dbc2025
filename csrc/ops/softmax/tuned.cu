// Bottleneck: memory. A line is needed three times, for its peak, its total and the result, and
// torch reads a long one three times. Here a block copies a tile of lines into shared memory, works
// on it there and copies it out. Those copies move aligned vectors whatever the lines' length and
// stride. A line too long for one block is shared by a cluster, whose blocks read each other's
// summaries. Only a line too long for a cluster is read twice.
#include <cuda_pipeline.h>

#include "core/divisor.h"
#include "core/for_each.cuh"
#include "core/pack.cuh"
#include "ops/softmax/tiling.h"
#include "ptx/exp.cuh"

namespace tno::softmax {
namespace {

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = ~0U;

// With half the bytes per element, 16-bit types leave no time for digits that they would drop.
struct RoughExp {
  __device__ float operator()(float x) const { return rough_exp(x); }
};

template <class T>
using TunedForward = Forward<std::conditional_t<sizeof(T) == 2, RoughExp, Exp>>;

// Lines that do not fit on chip take a launch for each of the last two, and one between to merge.
enum class Stage : uint8_t { kWhole, kSummarise, kFinish };

struct Plan {
  Job job;
  Tiling tiling;
  Divisor by_parts, by_across, by_columns, by_run_vectors;
  int run_vectors;
  Stage stage;
  void* summaries;  // [line][part]. Merging leaves the line's own in part 0.
};

// One block's tile. It is moved as runs of neighbouring elements: a run for each row, or just one.
struct Tile {
  int64_t first_line, first_element;
  int part, slabs, rows, columns;
  int runs, run_length;
  int origin;  // Of the first element, in shared memory.
};

template <class T>
__device__ __forceinline__ Tile find_tile(const Plan& plan) {
  const Job& job = plan.job;
  const Tiling& tiling = plan.tiling;
  uint32_t rest = blockIdx.x;
  Tile tile;
  tile.part = plan.by_parts.split(rest);
  const int64_t row = int64_t{tile.part} * tiling.rows;
  const int64_t column = int64_t{plan.by_across.split(rest)} * tiling.columns;
  const int64_t slab = int64_t{rest} * tiling.slabs;
  tile.first_line = slab * job.inner + column;
  tile.first_element = (slab * job.length + row) * job.inner + column;
  tile.slabs = min(int64_t{tiling.slabs}, job.outer - slab);
  tile.rows = max(min(int64_t{tiling.rows}, job.length - row), int64_t{0});
  tile.columns = min(int64_t{tiling.columns}, job.inner - column);
  const bool one_run = is_one_run(job, tiling);
  tile.runs = one_run ? min(tile.rows, 1) : tile.slabs * tile.rows;
  tile.run_length = one_run ? tile.slabs * tile.rows * tile.columns : tile.columns;
  tile.origin = tile.first_element & (Vector<T>::kSize - 1);
  return tile;
}

// Calls move(global, shared, begin, end) for each aligned vector whose lanes [begin, end) are the
// tile's. Either bound may lie outside the vector.
template <class T, class Move>
__device__ __forceinline__ void for_each_vector(const Plan& plan, const Tile& tile,
                                                const Move& move) {
  constexpr int kSize = Vector<T>::kSize;
#pragma unroll 2
  for (uint32_t i = threadIdx.x; i < tile.runs * plan.run_vectors; i += blockDim.x) {
    uint32_t run = i;
    const int slot = plan.by_run_vectors.split(run);
    const int start = tile.origin + run * plan.tiling.pitch;
    const int column = slot * kSize - (start & (kSize - 1));
    if (column >= tile.run_length) continue;
    move(tile.first_element + run * plan.job.inner + column, start + column, -column,
         tile.run_length - column);
  }
}

template <class T, int kOperands>
__device__ __forceinline__ void copy_in(const Plan& plan, const Tile& tile, T* held) {
  const int64_t count = plan.job.outer * plan.job.length * plan.job.inner;
  for_each_vector<T>(plan, tile, [&](int64_t global, int shared, int /*begin*/, int /*end*/) {
#pragma unroll
    for (int k = 0; k < kOperands; ++k) {
      const T* from = static_cast<const T*>(plan.job.operands[k]) + global;
      T* to = held + k * plan.tiling.operand_elements + shared;
      if (global + Vector<T>::kSize <= count) {
        __pipeline_memcpy_async(to, from, kVectorBytes);
      } else {
#pragma unroll 1
        for (int i = 0; i < count - global; ++i) to[i] = from[i];
      }
    }
  });
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

template <class T>
__device__ __forceinline__ void copy_out(const Plan& plan, const Tile& tile, const T* held) {
  constexpr int kSize = Vector<T>::kSize;
  for_each_vector<T>(plan, tile, [&](int64_t global, int shared, int begin, int end) {
    T* to = static_cast<T*>(plan.job.result) + global;
    if (begin <= 0 && end >= kSize) {
      // The compiler would split a plain store in four.
      return __stcg(reinterpret_cast<uint4*>(to), *reinterpret_cast<const uint4*>(held + shared));
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (i >= begin && i < end) to[i] = held[shared + i];
    }
  });
}

// The summary of what `width` neighbouring lanes hold, for each of them.
template <class Pass, class F>
__device__ __forceinline__ Summary<F> merge_lanes(Summary<F> own, int width) {
  if (width == 1) return own;
  if constexpr (Pass::kHasPeak) {
    F peak = own.peak;
    for (int gap = width / 2; gap > 0; gap /= 2) {
      peak = fmax(peak, __shfl_xor_sync(kWholeWarp, peak, gap));
    }
    own = {peak, own.total * Pass::term({own.peak}, peak)};
  }
  for (int gap = width / 2; gap > 0; gap /= 2) {
    own.total += __shfl_xor_sync(kWholeWarp, own.total, gap);
  }
  return own;
}

// The same for any number of threads. A block may call it only once with more than a warp.
template <class Pass, class F>
__device__ __forceinline__ Summary<F> merge_threads(Summary<F> own, int width) {
  __shared__ Summary<F> of_warps[kMostThreads / kWarp];
  own = merge_lanes<Pass>(own, min(width, kWarp));
  if (width <= kWarp) return own;
  const int warp = threadIdx.x / kWarp, warps = width / kWarp;
  if (threadIdx.x % kWarp == 0) of_warps[warp] = own;
  __syncthreads();
  return merge_lanes<Pass>(of_warps[(warp & -warps) + (threadIdx.x & (warps - 1))], warps);
}

// The same for a line's parts in a cluster, given at least as many threads. Another block may still
// be reading afterwards, so leave_cluster() must follow.
template <class Pass, class F>
__device__ __forceinline__ Summary<F> merge_cluster(Summary<F> own, int line, int y, int parts) {
#if TNO_HOPPER_PASS
  __shared__ Summary<F> of_lines[kFewestColumns];
  if (y == 0) of_lines[line] = own;
  __cluster_barrier_arrive();
  __cluster_barrier_wait();
  own = *static_cast<Summary<F>*>(__cluster_map_shared_rank(of_lines + line, y & (parts - 1)));
  own = merge_lanes<Pass>(own, parts);
  __cluster_barrier_arrive_relaxed();  // The shuffles have waited for the read.
#endif
  return own;
}

__device__ __forceinline__ void leave_cluster() {
#if TNO_HOPPER_PASS
  __cluster_barrier_wait();
#endif
}

// A thread's share of one line in shared memory: `count` items of kLanes elements, `step` apart.
template <class T, class Pass, int kLanes>
struct Share {
  using F = Compute<T>;
  // Where T holds them unrounded, the exponentials replace the input and are not worked out twice.
  static constexpr bool kKeepsTerms = Pass::kHasPeak && std::is_same_v<T, F>;
  T* first;
  int count, step, operand_elements;

  // Calls visit(item, values), where values[lane] holds each operand's element.
  template <class Visit>
  __device__ __forceinline__ void for_each_item(const Visit& visit) const {
    constexpr int kTogether = kLanes > 1 ? 2 / Pass::kOperands : 4;
    T* item = first;
    int left = count;
#pragma unroll 1
    for (; left >= kTogether; left -= kTogether) visit_next<kTogether>(item, visit);
#pragma unroll 1
    for (; kTogether > 1 && left > 0; --left) visit_next<1>(item, visit);
  }

  // All the loads come first, because the compiler may not move one above a visit's store.
  template <int kItems, class Visit>
  __device__ __forceinline__ void visit_next(T*& item, const Visit& visit) const {
    Pack<T, kLanes> packs[kItems][Pass::kOperands];
#pragma unroll
    for (int i = 0; i < kItems; ++i) {
      for (int k = 0; k < Pass::kOperands; ++k)
        packs[i][k].load(item + i * step + k * operand_elements);
    }
#pragma unroll
    for (int i = 0; i < kItems; ++i, item += step) {
      F values[kLanes][Pass::kOperands];
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        for (int k = 0; k < Pass::kOperands; ++k) values[lane][k] = widen(packs[i][k][lane]);
      }
      visit(item, values);
    }
  }

  __device__ __forceinline__ Summary<F> summarise() const {
    Summary<F> own{kLowest<F>, 0};
    if constexpr (Pass::kHasPeak) {
      for_each_item([&](T*, const auto& values) {
        for (const auto& x : values) own.peak = fmax(own.peak, x[0]);
      });
    }
    for_each_item([&]([[maybe_unused]] T* item, const auto& values) {
      F terms[kLanes], total = terms[0] = Pass::term(values[0], own.peak);
#pragma unroll
      for (int lane = 1; lane < kLanes; ++lane)
        total += terms[lane] = Pass::term(values[lane], own.peak);
      own.total += total;
      if constexpr (kKeepsTerms) write(item, [&](int lane) { return terms[lane]; });
    });
    return own;
  }

  __device__ __forceinline__ void finish(F own_peak, const Summary<F>& line) const {
    const F scale = kKeepsTerms ? Pass::result({own_peak}, line) : 0;
    for_each_item([&](T* item, const auto& values) {
      write(item, [&](int lane) {
        return kKeepsTerms ? values[lane][0] * scale : Pass::result(values[lane], line);
      });
    });
  }

  template <class ValueOf>
  static __device__ __forceinline__ void write(T* item, const ValueOf& value_of) {
    Pack<T, kLanes> pack;
    pack.fill([&](int lane) { return narrow<T>(value_of(lane)); });
    pack.store(item);
  }
};

template <class T, class Pass, int kLanes>
__global__ void __launch_bounds__(kMostThreads, sizeof(T) == 8 ? 2 : 3)
    softmax_kernel(const __grid_constant__ Plan plan) {
  using F = Compute<T>;
  const Tiling& tiling = plan.tiling;
  T* held = reinterpret_cast<T*>(dynamic_shared_memory());
  const Tile tile = find_tile<T>(plan);
  await_previous_kernel();
  release_next_kernel();
  copy_in<T, Pass::kOperands>(plan, tile, held);
  __syncthreads();

  const int width = tiling.threads_per_line, shift = __ffs(width) - 1;
  const int y = threadIdx.x & (width - 1), own_line = threadIdx.x >> shift;
  const int items = (tile.rows / kLanes - y + width - 1) >> shift;
  const int item_step = kLanes * tiling.pitch;
  const bool in_cluster = plan.stage == Stage::kWhole && tiling.parts > 1;
  for (int done = 0; done < tile.slabs * tiling.columns; done += blockDim.x >> shift) {
    uint32_t slab = done + own_line;
    const int column = plan.by_columns.split(slab);
    const bool live = slab < tile.slabs && column < tile.columns;
    const Share<T, Pass, kLanes> share{
        held + tile.origin + slab * tiling.rows * tiling.pitch + column + y * item_step,
        live ? items : 0, width * item_step, tiling.operand_elements};
    const auto stored = [&] {
      return static_cast<Summary<F>*>(plan.summaries) + (tile.first_line + column) * tiling.parts;
    };

    const Summary<F> own = share.summarise();
    Summary<F> line = merge_threads<Pass>(own, width);
    if (plan.stage == Stage::kSummarise) {
      if (live && y == 0) stored()[tile.part] = line;
      return;
    }
    if (plan.stage == Stage::kFinish && live) line = stored()[0];
    if (in_cluster) line = merge_cluster<Pass>(line, own_line, y, static_cast<int>(tiling.parts));
    share.finish(own.peak, line);
  }
  __syncthreads();
  copy_out(plan, tile, held);
  if (in_cluster) leave_cluster();
}

// A warp for each line.
template <class Pass, class F>
struct MergeParts {
  Summary<F>* summaries;
  int64_t parts;

  __device__ void operator()(int64_t thread) const {
    Summary<F>* line = summaries + thread / kWarp * parts;
    const int lane = thread % kWarp;
    F peak = kLowest<F>;
    for (int64_t i = lane; i < parts; i += kWarp) peak = fmax(peak, line[i].peak);
    double total = 0;
    for (int64_t i = lane; i < parts; i += kWarp) {
      total += line[i].total * (Pass::kHasPeak ? std::exp(line[i].peak - peak) : 1);
    }
    const Summary<F> merged = merge_lanes<Pass>(Summary<F>{peak, static_cast<F>(total)}, kWarp);
    if (lane == 0) line[0] = merged;
  }
};

template <class T, class Pass>
void run(const Job& job, const Context& context) {
  constexpr int kSize = Vector<T>::kSize;
  const Tiling tiling = tiling_for(job, context.gpu);
  const int run_length =
      tiling.columns * (is_one_run(job, tiling) ? tiling.slabs * tiling.rows : 1);
  const bool aligned = job.inner % kSize == 0 || tiling.reads_vectors;
  const int run_vectors = ceil_div(run_length + (aligned ? 0 : kSize - 1), kSize);
  Plan plan{job,
            tiling,
            Divisor(static_cast<uint32_t>(tiling.parts)),
            Divisor(static_cast<uint32_t>(tiling.across)),
            Divisor(tiling.columns),
            Divisor(run_vectors),
            run_vectors};
  const auto launch_stage = [&](Stage stage) {
    plan.stage = stage;
    const LaunchShape shape{static_cast<unsigned>(tiling.tiles),
                            static_cast<unsigned>(tiling.threads), tiling.shared_bytes,
                            tiling.on_chip ? static_cast<unsigned>(tiling.parts) : 1};
    if (tiling.reads_vectors) return launch<softmax_kernel<T, Pass, kSize>>(context, shape, plan);
    launch<softmax_kernel<T, Pass, 1>>(context, shape, plan);
  };
  if (tiling.on_chip) return launch_stage(Stage::kWhole);

  using Part = Summary<Compute<T>>;
  plan.summaries = context.workspace->take(job.lines() * tiling.parts * sizeof(Part));
  launch_stage(Stage::kSummarise);
  cuda_for_each(context, job.lines() * kWarp,
                MergeParts<Pass, Compute<T>>{static_cast<Part*>(plan.summaries), tiling.parts});
  launch_stage(Stage::kFinish);
}

}  // namespace

void tuned_softmax(const Job& job, const Context& context) {
  with_cuda_dtype(job.dtype, [&]<class T>(T) {
    job.is_backward ? run<T, Backward>(job, context) : run<T, TunedForward<T>>(job, context);
  });
}

}  // namespace tno::softmax
