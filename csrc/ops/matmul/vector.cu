// A matrix times a vector, on any GPU.
//
// Bottleneck: reading the matrix once. So threads follow whichever index is contiguous, each with
// several 16-byte loads in flight, and the depth is cut into parts until the GPU is full.
#include "core/for_each.cuh"
#include "core/pack.cuh"
#include "ops/matmul/team.cuh"
#include "ops/matmul/tuned.h"

namespace tno::matmul {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kBlocksPerMultiprocessor = 4;

constexpr int loads_in_flight(int bytes_each) { return std::clamp(32 / bytes_each, 4, 12); }

struct Params {
  View4 matrix, vector, output;  // The first two are lines by depth; the vector has one line.
  Team team;
  // Each part of each job goes to one team, or one block.
  uint32_t tasks;
  Divisor jobs_per_matrix{1}, matrices_across{1}, matrices_down{1};
  int lines_per_job;
  int64_t part_depth;
};

// One job's stretch of the depth.
template <class T>
struct Stretch {
  const T *matrix, *vector;
  int64_t line, depth, output;

  __device__ Stretch(const Params& p, uint32_t task) {
    line = p.jobs_per_matrix.split(task) * p.lines_per_job;
    output = task * p.matrix.size.h + line;
    const uint32_t c = p.matrices_across.split(task), n = p.matrices_down.split(task);
    const int64_t first = task * p.part_depth;
    matrix = &p.matrix.at<T>(n, c, line, first);
    vector = &p.vector.at<T>(n, c, 0, first);
    depth = min(p.part_depth, p.matrix.size.w - first);
  }
};

// Calls use(matrix pack, vector pack) for k = first, first + step, ... with the loads run ahead.
template <int MatrixPack, int VectorPack, class T, class Use>
__device__ __forceinline__ void walk(const Params& p, const Stretch<T>& stretch, int first,
                                     int step, const Use& use) {
  constexpr int kLoads = loads_in_flight(MatrixPack * sizeof(T));
  const auto place = [](const T* start, const View4& view, uint32_t k) {
    const auto bytes = static_cast<uint32_t>(view.stride.w * sizeof(T));
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(start) + uint64_t{k} * bytes);
  };
  const T* matrix = place(stretch.matrix, p.matrix, first);
  const T* vector = place(stretch.vector, p.vector, first);
  // Loads past the end repeat the first, which unlike a branch lets them all fly together.
  const auto take_turn = [&](const auto& is_inside) {
    Pack<T, MatrixPack> values[kLoads];
    Pack<T, VectorPack> factors[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int k = is_inside(i) ? i * step : 0;
      values[i].load_once(place(matrix, p.matrix, k));
      factors[i].load(place(vector, p.vector, k));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      use(is_inside(i) ? values[i] : Pack<T, MatrixPack>{},
          is_inside(i) ? factors[i] : Pack<T, VectorPack>{});
    }
  };
  int64_t left = stretch.depth - first;
#pragma unroll 1
  for (; left > (kLoads - 1) * step; left -= kLoads * step) {
    take_turn([](int) { return true; });
    matrix = place(matrix, p.matrix, kLoads * step);
    vector = place(vector, p.vector, kLoads * step);
  }
  if (left > 0) take_turn([&](int i) { return i * step < static_cast<int>(left); });
}

// The depth is contiguous: a team, of one warp or several if need be, runs along each line.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    along_lines(const __grid_constant__ Params p) {
  __shared__ float warp_sums[kWarps];
  const auto task = static_cast<uint32_t>(p.team.index());
  const Stretch<T> stretch(p, task);
  await_previous_kernel();
  release_next_kernel();
  float sum = 0;
  if (task < p.tasks) {
    walk<N, N>(p, stretch, p.team.member() * N, p.team.size() * N, [&](auto values, auto factors) {
      float piece = 0;
#pragma unroll
      for (int i = 0; i < N; ++i) piece += widen(values[i]) * widen(factors[i]);
      sum += piece;
    });
  }
  sum = p.team.sum(sum, warp_sums);
  if (task < p.tasks && p.team.member() == 0) store_any(p.output, stretch.output, sum);
}

// The lines are contiguous: a team lies across a strip of them, and a block's teams share its
// depth.
template <class T, int N>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    across_lines(const __grid_constant__ Params p) {
  __shared__ float warp_sums[kWarps][kThreads / kWarps * N];
  const int thread = static_cast<int>(threadIdx.x);
  const int strip = p.team.size() * N, teams = kThreads >> p.team.shift;
  Stretch<T> stretch(p, blockIdx.x);
  const int64_t lines = p.matrix.size.h - stretch.line;
  stretch.matrix += p.team.member() * N * p.matrix.stride.h;
  await_previous_kernel();
  release_next_kernel();
  float sums[N] = {};
  if (p.team.member() * N < lines) {
    walk<N, 1>(p, stretch, p.team.index_in_block(), teams, [&](auto values, auto factor) {
#pragma unroll
      for (int i = 0; i < N; ++i) sums[i] += widen(values[i]) * widen(factor[0]);
    });
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sums[i] = p.team.sum_across_teams(sums[i]);
    if (thread % warpSize < p.team.size())
      warp_sums[thread / warpSize][p.team.member() * N + i] = sums[i];
  }
  __syncthreads();
  if (thread >= strip || thread >= lines) return;
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) sum += warp_sums[warp][thread];
  store_any(p.output, stretch.output + thread, sum);
}

// Cutting so few turns into parts would not repay the launch that adds them.
bool needs_no_parts(int64_t turns, int64_t blocks, const GpuInfo& gpu) {
  return turns <= (2 * blocks > gpu.multiprocessors ? 6 : 3);
}

// A small matrix waits for latency alone. Narrower strips make more blocks, done in fewer turns.
Team narrowed(Team team, const View4& matrix, int pack, const GpuInfo& gpu) {
  const auto [n, c, lines, depth] = matrix.size;
  const auto turns = [&](Team each) {
    return ceil_div(depth * each.size(), kThreads * loads_in_flight(pack * size_of(matrix.dtype)));
  };
  const auto blocks = [&](Team each) { return n * c * ceil_div(lines, each.size() * pack); };
  Team narrow = team;
  while (turns(narrow) > 1 && narrow.size() * pack * size_of(matrix.dtype) > kSectorBytes &&
         2 * blocks(narrow) <= gpu.multiprocessors) {
    --narrow.shift;
  }
  return needs_no_parts(turns(narrow), blocks(narrow), gpu) ? narrow : team;
}

// Few lines leave threads to spare, which make each line's turns fewer.
Team widened(Team team, int64_t threads_wanted, int64_t threads_to_spare) {
  while (team.size() < std::min<int64_t>(threads_wanted, kThreads) &&
         2 * team.size() <= threads_to_spare) {
    ++team.shift;
  }
  return team;
}

template <class T, int N>
void run(Params p, bool along, const Context& context) {
  const auto [n, c, lines, depth] = p.matrix.size;
  const int64_t room = int64_t{context.gpu.multiprocessors} * kBlocksPerMultiprocessor * kThreads;
  const int64_t threads_wanted = ceil_div(depth, N * loads_in_flight(N * sizeof(T)));
  p.team = along ? widened(Team::covering(threads_wanted), threads_wanted, room / (n * c * lines))
                 : narrowed(Team::covering(ceil_div(lines, N)), p.matrix, N, context.gpu);
  p.lines_per_job = along ? 1 : p.team.size() * N;
  const int64_t jobs_per_matrix = ceil_div(lines, p.lines_per_job), jobs = n * c * jobs_per_matrix;
  const int job_threads = along ? p.team.size() : kThreads;
  const int turn =
      loads_in_flight(N * sizeof(T)) * (along ? p.team.size() * N : kThreads / p.team.size());

  const int64_t wanted = std::max<int64_t>(room / (jobs * job_threads), 1);
  const bool stays_whole =
      needs_no_parts(ceil_div(depth, turn), jobs * job_threads / kThreads, context.gpu);
  p.part_depth = round_up(ceil_div(depth, stays_whole ? 1 : wanted), turn);
  const int64_t parts = ceil_div(depth, p.part_depth);
  p.tasks = static_cast<uint32_t>(jobs * parts);
  p.jobs_per_matrix = Divisor(jobs_per_matrix);
  p.matrices_across = Divisor(c);
  p.matrices_down = Divisor(n);

  const View4 output = p.output;
  p.output = first_part(output, parts, context);
  const LaunchShape shape{static_cast<unsigned>(ceil_div(jobs * parts * job_threads, kThreads)),
                          kThreads};
  along ? launch<along_lines<T, N>>(context, shape, p)
        : launch<across_lines<T, N>>(context, shape, p);
  sum_parts(p.output, parts, output, context);
}

}  // namespace

void multiply_vector(const Product& product, const Context& context) {
  Params p{.matrix = product.a, .vector = transposed(product.b), .output = product.output};
  if (product.columns() != 1) std::swap(p.matrix, p.vector);
  const View4& matrix = p.matrix;
  const bool along = runs_along_rows(matrix);
  const int pack = kVectorBytes / size_of(matrix.dtype);
  const bool in_packs = along ? moves_by(matrix, pack) && moves_by(p.vector, pack)
                              : moves_by(transposed(matrix), pack);
  with_element(matrix.dtype, [&]<class T>(T) {
    in_packs ? run<T, Vector<T>::kSize>(p, along, context) : run<T, 1>(p, along, context);
  });
}

}  // namespace tno::matmul
