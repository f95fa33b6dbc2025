// Which tuned kernel takes a job, and how it is cut up. The sizes were measured on an H100.
#include "ops/softmax/tuned/plan.h"

#include <numeric>
#include <optional>

#include "ops/softmax/tuned/sizes.h"

namespace tno::softmax {
namespace {

// The direct kernel

// Up to here, the other kernels' longer start costs more than reaching single elements does.
constexpr int64_t kSmallJob = 8192;  // Elements for each multiprocessor.

std::optional<Items> items_for(const Job& job, const GpuInfo& gpu) {
  const bool is_small = job.count() <= kSmallJob * gpu.multiprocessors;
  if (job.inner == 1 && job.length % lanes_of(job) == 0) return Items::kVectors;
  if (job.inner == 1 && job.length >= (is_small ? 256 : 8 * lanes_of(job)))
    return Items::kVectorsAndEdges;
  if (is_small) return Items::kElements;
  return {};
}

// Nothing for lines that are too long, or that would be reached a few bytes at a time.
std::optional<Teams> teams_for(const Job& job, const GpuInfo& gpu) {
  const std::optional<Items> kind = items_for(job, gpu);
  if (!kind) return {};
  const int lanes = kind == Items::kElements ? 1 : lanes_of(job);
  const int64_t items = job.length / lanes,
                most = most_items(size_of(job.dtype), job.is_backward, *kind);
  // Two vectors each keep the most loads in flight, as long as several blocks fit side by side.
  const int64_t usual = lanes > 1 && items <= kMostThreads ? 2 : most;
  const auto threads_taking = [&](int64_t elements) {
    return ceil_div(items, std::clamp<int64_t>(elements / lanes, 1, usual));
  };
  const int64_t elements = elements_per_thread(job, gpu);
  int64_t threads = threads_taking(elements), most_threads = kMostThreads;
  if (threads > kWarp) {
    // A barrier between warps takes as long as a few more elements.
    threads = std::max<int64_t>(threads_taking(std::max<int64_t>(elements, 8)), kWarp);
  }
  if (kind == Items::kVectorsAndEdges) {
    threads = std::max<int64_t>(threads, lanes);
  } else if (kind == Items::kVectors) {
    threads = std::max(threads, std::min<int64_t>(items, 2));  // Two fill a sector.
  } else if (job.inner == 1) {
    // With more elements each, a warp's accesses would spread over too many cache lines.
    threads =
        std::max(threads, std::min<int64_t>(ceil_div(items, std::min(lanes_of(job), 4)), kWarp));
  } else {
    constexpr int64_t kCacheLines = 13'000;  // Each thread of a team reaches another.
    most_threads = std::clamp<int64_t>(
        power_at_most(kCacheLines * gpu.multiprocessors / job.count()), 1, most_threads);
  }
  if (items > most * most_threads) return {};
  const int team = team_of_at_least(std::min(threads, most_threads));
  // Blocks start at a fixed rate, which small ones with a few elements each would not keep up with.
  const bool are_many =
      kind == Items::kElements && job.lines() * team > 1024 * int64_t{gpu.multiprocessors};
  return Teams{*kind, static_cast<int>(ceil_div(items, team)), team,
               std::max((are_many ? 256 : 128) / team, 1)};
}

// For a small job's strided lines that are too long for a few threads each.
std::optional<Teams> strip_for(const Job& job, const GpuInfo& gpu) {
  const int64_t share = job.count() / gpu.multiprocessors;
  // A warp of the columns kernel holds shorter ones, if they are whole vectors of 4 or more.
  const bool has_vectors =
      lanes_of(job) >= 4 && (!job.is_transposed || job.inner % lanes_of(job) == 0);
  if (job.inner == 1 || share >= kSmallJob || job.length <= (has_vectors ? 80 : kWarp)) return {};

  const bool is_tiny = 3 * share < kSmallJob;
  const int lines = is_tiny || job.is_transposed || job.length > kMostThreads ? 8 : 16;
  const auto team = static_cast<int>(std::min<int64_t>(
      round_up(ceil_div(job.length, is_tiny ? 4 : 8), kWarp / lines), kMostThreads / lines));
  const int64_t items = ceil_div(job.length, team);
  if (items > most_items(size_of(job.dtype), job.is_backward, Items::kStrip)) return {};
  return Teams{Items::kStrip, static_cast<int>(items), team, lines};
}

// Long rows

RowParts row_parts_for(const Job& job, const GpuInfo& gpu) {
  constexpr int kTwoBlocksFit = 110 * kKilobyte;
  constexpr int kMostPartBytes =
      256 * kKilobyte;  // The L2 cache holds the rest of all blocks' parts.
  const int64_t bytes = line_bytes(job);
  const bool on_chip = bytes <= int64_t{most_parts_on_chip(gpu)} * kMostPartBytes;
  RowParts rows{split_for(bytes, bytes_per_block(job, gpu, kUsualBytes), on_chip, gpu)};
  rows.vectors = static_cast<int>(ceil_div(job.length / lanes_of(job), rows.split.parts));

  const int item_bytes = kVectorBytes * operands_of(job), part_bytes = rows.vectors * item_bytes;
  const int64_t thread_bytes = bytes_per_thread(job, gpu, 32, size_of(job.dtype) == 2 ? 128 : 256);
  rows.threads = static_cast<int>(
      std::clamp<int64_t>(power_at_least(part_bytes / thread_bytes), 2 * kWarp, kMostThreads));
  // A block that fills its multiprocessor beats two that read more than a third twice.
  const bool fills = part_bytes > kTwoBlocksFit * 3 / 2 && size_of(job.dtype) > 2;
  const int room =
      std::min(fills ? part_bytes : kTwoBlocksFit, gpu.shared_bytes_per_block - kReservedBytes);
  rows.held_items =
      std::min(ceil_div(rows.vectors, rows.threads), room / item_bytes / rows.threads);
  rows.split.held_bytes = rows.held_items * rows.threads * item_bytes;
  rows.split.mail_bytes = mail_bytes_for(job, rows.split, 1);
  return rows;
}

// Columns

bool suits_few_rows(const Job& job, const GpuInfo& gpu) {
  constexpr int64_t kTinyJob = 1024;  // Elements for each multiprocessor: then each takes a thread.
  return job.count() > kTinyJob * gpu.multiprocessors && job.length <= kFewRows &&
         job.inner % lanes_of(job) == 0 && !job.is_transposed &&
         job.inner * kFewRows <= INT32_MAX && job.lines() / lanes_of(job) <= INT32_MAX / 2;
}

bool suits_short_columns(const Job& job) {
  constexpr int kFewestColumns = 1024;  // With fewer, each slab's last warp repeats too many.
  // Transposed lines of whole vectors would start in too few banks.
  const bool suits_layout = (job.is_transposed ? job.length : job.inner) % lanes_of(job) != 0;
  return suits_layout && job.length <= kLongestShortColumn && size_of(job.dtype) <= 4 &&
         job.inner >= kFewestColumns && job.inner * kLongestShortColumn <= INT32_MAX;
}

bool suits_columns(const Job& job, const GpuInfo& gpu) {
  const int lanes = lanes_of(job);
  if (job.inner <= lanes || job.inner > INT32_MAX / 2 || job.lines() / lanes > INT32_MAX / 4)
    return false;
  if (job.is_transposed)
    return job.inner % lanes == 0 && job.length % lanes == 0 && job.length >= kLineVectors * lanes;
  // A warp for each shift needs several rows, and the vectors at a row's ends are slow.
  return job.inner % lanes == 0 ||
         (job.length > 3 * lanes && job.inner >= kLineVectors * lanes && !slab_fits_tile(job, gpu));
}

// A thread has a vector of summaries to merge, which takes as long as several rows do.
int64_t column_bytes_per_thread(const Job& job, const GpuInfo& gpu) {
  return bytes_per_thread(job, gpu, 128, 256);
}

// Lines that the warps of a block or a cluster share. `shifts` is how many a row's start can have.
void share_among_warps(const Job& job, const GpuInfo& gpu, int shifts, Columns& columns) {
  const int lanes = lanes_of(job);
  const int64_t vector_bytes = line_bytes(job) * lanes;
  const int64_t most_bytes =
      int64_t{most_parts_on_chip(gpu)} * (gpu.shared_bytes_per_block - 5 * kReservedBytes);
  int64_t block_bytes = bytes_per_block(job, gpu, kUsualBytes);
  if (job.is_transposed) {
    columns.across = kLineVectors;
  } else if (job.inner % (2 * lanes) != 0 && job.inner >= kLineVectors * lanes) {
    // Tiles share the sectors at their sides, so they are wide. That takes a warp for each lane,
    // which should have several rows.
    const int64_t least_bytes = int64_t{4} * kKilobyte * lanes;
    block_bytes =
        std::min<int64_t>(std::max(bytes_per_block(job, gpu, 2 * kUsualBytes), least_bytes),
                          gpu.shared_bytes_per_block / 2);
    columns.across = kWarp * vector_bytes <= block_bytes ? kWarp : kWarp / 2;
    if (shifts == 1 && columns.across * vector_bytes > most_bytes) columns.across = kLineVectors;
  } else {
    // Half a cache line across beats reading twice, and a few rounds of large blocks.
    const int64_t bytes = kLineVectors * vector_bytes, most_parts = most_parts_on_chip(gpu);
    const int64_t blocks = job.lines() / lanes / kLineVectors * most_parts;
    const bool are_few =
        bytes > most_parts * kUsualBytes && blocks <= int64_t{2} * gpu.multiprocessors;
    const bool halves = (are_few || bytes > most_bytes) && bytes / 2 <= most_bytes;
    columns.across = halves ? kLineVectors / 2 : kLineVectors;
  }
  const int64_t bytes = columns.across * vector_bytes;
  columns.split = split_for(bytes, block_bytes, bytes <= most_bytes, gpu);
  // There is a thread to merge each line, and a transposed square takes two warps.
  const auto warps = static_cast<int>(std::clamp<int64_t>(
      ceil_div(bytes / columns.split.parts, column_bytes_per_thread(job, gpu) * kWarp),
      std::max(columns.across * lanes / kWarp, 2), kMostThreads / kWarp));
  columns.team = round_up(warps, job.is_transposed ? 2 : shifts) * kWarp / columns.across;
}

Columns columns_for(const Job& job, const GpuInfo& gpu) {
  constexpr int kWarpRows = kWarp / kLineVectors;
  const int lanes = lanes_of(job), least_shift = static_cast<int>(std::gcd(job.inner, lanes));
  const int64_t vector_bytes = line_bytes(job) * lanes;
  const int64_t thread_bytes = column_bytes_per_thread(job, gpu);
  Columns columns{{1, true}, static_cast<int>(ceil_div(job.inner + lanes - least_shift, lanes))};
  if (least_shift == lanes && !job.is_transposed && vector_bytes <= kWarpRows * thread_bytes) {
    columns.team = static_cast<int>(
        std::min<int64_t>(power_at_most(2 * vector_bytes / thread_bytes | 1), kWarpRows));
    columns.across = kWarp / columns.team;
    columns.groups = 4;
  } else {
    share_among_warps(job, gpu, lanes / least_shift, columns);
  }
  columns.rows = static_cast<int>(ceil_div(job.length, columns.split.parts));
  if (job.is_transposed) columns.rows = round_up(columns.rows, kLineVectors * lanes);

  const int across = columns.groups * columns.across, lines = columns.across * lanes;
  columns.rows_bytes = columns.rows * across * kVectorBytes * operands_of(job);
  const int warps = columns.groups == 1 ? across * columns.team / kWarp : 0;
  columns.split.held_bytes = columns.rows_bytes + warps * (lines + across) * summary_bytes(job);
  columns.split.mail_bytes = mail_bytes_for(job, columns.split, lines);
  return columns;
}

// Strips again, where they beat a trip through shared memory

constexpr int64_t kModestJob = kSmallJob * 3 / 4, kLargeJob = 4 * kSmallJob;

// As in most channels-last images.
bool has_lines_in_vectors(const Job& job) {
  return job.is_transposed && job.length % lanes_of(job) == 0;
}

bool suits_wide_strip(const Job& job, int64_t share) {
  if (job.inner < kWarp || job.count() > INT32_MAX / 2) return false;
  if (!has_lines_in_vectors(job)) {
    return (job.is_transposed || job.inner % lanes_of(job) != 0) && share > kModestJob &&
           share <= kLargeJob && job.length >= 16 && !suits_short_columns(job);
  }
  // The longer the lines, the fewer fit a block, and the less of each row it writes.
  if (share > kLargeJob)
    return job.length >= 16 && job.length <= (size_of(job.dtype) == 2 ? 256 : 128);
  // A thread or two for each short line end a small job sooner.
  if (share <= kModestJob / 4) return job.length > 96;
  if (share <= kModestJob) return job.length > 48;
  return share > kSmallJob || job.length > 16;
}

std::optional<Teams> wide_strip_for(const Job& job, const GpuInfo& gpu) {
  const int64_t share = job.count() / gpu.multiprocessors;
  if (!suits_wide_strip(job, share)) return {};
  const int size = size_of(job.dtype);
  const bool takes_more = size == 2 || (size == 4 && !job.is_transposed);
  const int items = takes_more && share > kModestJob && job.length > 16 ? 16 : 8;
  const int64_t team = ceil_div(job.length, items);

  // Blocks start at a fixed rate, and where rows are ragged they share sectors with their
  // neighbours. Against that, each further line of a transposed operand is another cache line.
  const bool shares_many = share > kLargeJob && job.inner * size % kSectorBytes != 0;
  const int least_threads = job.is_transposed ? (shares_many ? 4 : 2) * kWarp : kMostThreads;
  int lines = 2 * share < kSmallJob ? 8 : 16;
  while (lines < kWarp && lines * team < least_threads) lines *= 2;
  if (lines * team > kMostThreads && lines > 8) lines /= 2;
  if (lines * team > kMostThreads || (lines == 8 && !has_lines_in_vectors(job))) return {};
  return Teams{Items::kStrip, items, round_up(static_cast<int>(team), kWarp / lines), lines,
               has_lines_in_vectors(job)};
}

}  // namespace

bool tuned_takes_transposed(Job job, const GpuInfo& gpu) {
  job.is_transposed = true;
  // With room for only one block on each multiprocessor, a copy first is faster.
  return wide_strip_for(job, gpu) || teams_for(job, gpu) || strip_for(job, gpu) ||
         suits_short_columns(job) || suits_columns(job, gpu) ||
         tiling_for(job, gpu).split.held_bytes <= gpu.shared_bytes_per_block / 2;
}

void tuned_softmax(const Job& job, const Context& context) {
  const GpuInfo& gpu = context.gpu;
  if (suits_few_rows(job, gpu)) return softmax_of_few_rows(job, context);
  if (const auto strip = wide_strip_for(job, gpu)) return direct_softmax(job, *strip, context);
  if (const auto teams = teams_for(job, gpu)) return direct_softmax(job, *teams, context);
  if (const auto strip = strip_for(job, gpu)) return direct_softmax(job, *strip, context);
  if (job.inner == 1 && job.length > kMostThreads)
    return softmax_of_long_rows(job, row_parts_for(job, gpu), context);
  if (suits_short_columns(job)) return softmax_of_short_columns(job, context);
  if (suits_columns(job, gpu)) return softmax_of_columns(job, columns_for(job, gpu), context);
  softmax_of_tiles(job, tiling_for(job, gpu), context);
}

}  // namespace tno::softmax
