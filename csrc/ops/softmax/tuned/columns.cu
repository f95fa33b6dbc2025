// Bottleneck: memory, which strided lines reach well only side by side. Here a thread takes a
// vector of neighbouring lines and some of their rows. It keeps those in shared memory from their
// summaries to their results, and only the summaries pass between threads.
//
// Rows need not be whole vectors. Those of one warp all start at the same place within a vector, so
// its aligned vectors still hold the same lines in every row, only shifted against other warps'.
#include "ops/softmax/tuned/parts.cuh"
#include "ops/softmax/tuned/rows.cuh"

namespace tno::softmax {
namespace {

enum class Layout : uint8_t { kVectors, kRagged, kTransposed };

struct Plan {
  Job job;
  Columns columns;
  Divisor by_slots, by_team;
  uint32_t slots;  // Of all slabs.
  bool is_aligned;
};

// Which vectors a thread takes. Threads go across, then down, and then on to the next lines.
template <class T, bool kIsRagged>
struct Place {
  static constexpr int kSize = Vector<T>::kSize;
  int x, y;  // In its tile.
  uint32_t group, slot, slab;
  bool exists;
  int column;     // Of the first lane, but for the shift.
  int64_t first;  // In the arrays.
  int shift = 0;
  uint32_t lanes = (1 << kSize) - 1;  // A bit for each that holds a line of this slab and tile.
  bool is_in_halo = false;

  __device__ __forceinline__ Place(const Plan& plan, uint32_t tile, int64_t top) {
    const Job& job = plan.job;
    const Columns& columns = plan.columns;
    const int across_bits = __ffs(columns.across) - 1;
    x = threadIdx.x & (columns.across - 1);
    if constexpr (kIsRagged) {
      group = 0;
      y = (threadIdx.x % kWarp >> across_bits) * (blockDim.x / kWarp) + threadIdx.x / kWarp;
      slot = tile * (columns.across - 2) + x - 1;
      is_in_halo = x == 0 || x == columns.across - 1;
    } else {
      group = threadIdx.x >> across_bits;
      y = plan.by_team.split(group);
      slot = (tile * columns.groups + group) * columns.across + x;
    }
    exists = slot < plan.slots;
    slab = slot;
    column = plan.by_slots.split(slab) * kSize;
    first = (slab * job.length + top + y) * job.inner + column;
    if constexpr (kIsRagged) {
      shift = static_cast<int>(first & (kSize - 1));
      first -= shift;
      const int beyond = column - shift + kSize - static_cast<int>(job.inner);
      lanes = exists ? lanes >> min(max(beyond, 0), kSize) : 0;
      if (column == 0 || x == 0) lanes = lanes >> shift << shift;
    }
  }

  __device__ __forceinline__ bool has_lines() const { return kIsRagged ? lanes != 0 : exists; }

  // Among a warp's summaries, where a gap after each vector of them spreads them over the banks.
  __device__ __forceinline__ int summary_of(int lane) const {
    return x * (kSize + 1) + lane - shift - (lane < shift);
  }
};

// A thread for each of the block's lines merges the warps' summaries, and then the parts'.
template <class Pass, class Place, class F, int kSize>
__device__ __forceinline__ void merge_block(const Plan& plan, const Parts& parts,
                                            const Place& place, int part,
                                            Summary<F> (&own)[kSize]) {
  const int across = plan.columns.across, pitch = across * (kSize + 1);
  auto* const of_warps =
      reinterpret_cast<Summary<F>*>(dynamic_shared_memory() + plan.columns.rows_bytes);
  const uint32_t lanes = static_cast<int>(threadIdx.x % kWarp) < across ? place.lanes : 0;
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    if ((lanes >> j & 1) != 0) of_warps[threadIdx.x / kWarp * pitch + place.summary_of(j)] = own[j];
  }
  __syncthreads();
  parts.await_mailboxes();
  if (const int lane = threadIdx.x >> (__ffs(across) - 1); lane < kSize) {
    Summary<F>* const of_line = of_warps + place.x * (kSize + 1) + lane;
    Summary<F> merged = merge_all<Pass>(of_line, blockDim.x / kWarp, pitch);
    merged = parts.merge_alone<Pass>(merged, threadIdx.x, part);
    const int column = place.column + lane;
    if (parts.stage != Stage::kWhole && place.exists && column < plan.job.inner) {
      Summary<F>* const stored = parts.stored<F>(place.slab * plan.job.inner + column);
      if (parts.stage == Stage::kSummarise && !place.is_in_halo) stored[part] = merged;
      if (parts.stage == Stage::kFinish) merged = stored[0];
    }
    *of_line = merged;
  }
  __syncthreads();
  if (place.is_in_halo) return;
#pragma unroll
  for (int j = 0; j < kSize; ++j) own[j] = of_warps[place.summary_of(j)];
}

template <class T, class Pass, Layout kLayout>
__global__ void __launch_bounds__(kMostThreads, 2)
    columns_kernel(const __grid_constant__ Plan plan, const __grid_constant__ Parts parts) {
  constexpr bool kIsRagged = kLayout == Layout::kRagged;
  constexpr int kSize = Vector<T>::kSize;
  constexpr int kInRows = Pass::kOperands - (kLayout == Layout::kTransposed);
  const Job& job = plan.job;
  const Columns& columns = plan.columns;
  uint32_t number = 0;
  const int part = parts.find(number);
  const int64_t top = int64_t{part} * columns.rows;
  const int height = max(min(job.length - top, int64_t{columns.rows}), int64_t{0});
  const Place<T, kIsRagged> place(plan, number, top);
  uint32_t count = height - place.y + columns.team - 1;
  plan.by_team.split(count);

  const int pitch = columns.across * kSize, tile_size = columns.rows * pitch;
  T* const tile =
      reinterpret_cast<T*>(dynamic_shared_memory()) + place.group * Pass::kOperands * tile_size;
  const Rows<T, Pass> rows{tile + place.y * pitch + place.x * kSize,
                           place.has_lines() ? static_cast<int>(count) : 0, columns.team * pitch,
                           tile_size};
  const int64_t stride = columns.team * job.inner, last = place.first + (rows.count - 1) * stride;
  const bool overhangs = kIsRagged && rows.count > 0 && last + kSize > job.count();
  const auto operand = [&](int k) { return static_cast<const T*>(job.operands[k]); };
  parts.open_mailbox();
  await_previous_kernel();
  release_next_kernel();

#pragma unroll
  for (int k = 0; k < kInRows; ++k) {
    T* const to = rows.first + k * tile_size;
    const int whole = rows.count - overhangs;
    fetch_vectors(operand(k) + place.first, stride, to, rows.step, whole, plan.is_aligned);
    if (overhangs) copy_last_vector(to + whole * rows.step, operand(k), last, job.count());
  }
  if constexpr (kLayout == Layout::kTransposed) {
    const Squares<T> squares{tile + kInRows * tile_size, height};
    const int64_t line = int64_t{number} * pitch;
    squares.fetch(operand(kInRows) + line * job.length + top, job.length,
                  min(job.lines() - line, int64_t{pitch}), plan.is_aligned);
    await_fetches();
    __syncthreads();
    squares.turn();
    __syncthreads();
  } else {
    await_fetches();
  }

  Summary<Compute<T>> lines[kSize] = {};
  if (parts.stage != Stage::kFinish) {
    rows.summarise(lines);
    merge_warp<Pass>(lines, columns.across);
  }
  if (columns.groups == 1) merge_block<Pass>(plan, parts, place, part, lines);
  if (parts.stage == Stage::kSummarise || place.is_in_halo) return;
  rows.finish(lines, static_cast<T*>(job.result) + place.first, stride, place.lanes);
}

template <Layout kLayout>
void launch_columns(const Plan& plan, const Context& context) {
  const Columns& columns = plan.columns;
  const int across = columns.groups * columns.across;
  const int64_t tiles =
      ceil_div(int64_t{plan.slots}, across - (kLayout == Layout::kRagged ? 2 : 0));
  with_tuned_pass(plan.job, [&]<class T, class Pass>(T, Pass) {
    launch_parts<columns_kernel<T, Pass, kLayout>, T, Pass>(plan, columns.split, tiles,
                                                            across * columns.team, context);
  });
}

}  // namespace

void softmax_of_columns(const Job& job, const Columns& columns, const Context& context) {
  const Plan plan{job,
                  columns,
                  Divisor(columns.slots),
                  Divisor(columns.team),
                  static_cast<uint32_t>(job.outer * columns.slots),
                  has_aligned_operands(job)};
  if (job.is_transposed) return launch_columns<Layout::kTransposed>(plan, context);
  if (job.inner % lanes_of(job) != 0) return launch_columns<Layout::kRagged>(plan, context);
  launch_columns<Layout::kVectors>(plan, context);
}

}  // namespace tno::softmax
