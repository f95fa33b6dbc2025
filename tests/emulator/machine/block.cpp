#include "machine/block.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <span>
#include <utility>

#include "core/portable.h"
#include "machine/fault.h"
#include "machine/fibre.h"
#include "machine/memory.h"
#include "machine/mma_sync.h"
#include "machine/tma.h"
#include "machine/wgmma.h"

namespace emulator {
namespace {

constexpr int kNamedBarriers = 16;

struct Meeting {
  const char* what;
  uint32_t mask;
  void* mine;
  void (*combine)(const Lanes&);
  uint32_t over;
};

struct Thread {
  bool alive = false;
  const uint32_t* word = nullptr;
  uint32_t value = 0;
  const std::function<std::string()>* describe = nullptr;
  Meeting* meeting = nullptr;

  bool waiting() const { return word != nullptr && *word == value; }
};

struct Warp {
  uint32_t alive = 0;
  uint32_t meeting = 0;
};

struct NamedBarrier {
  int expected = 0;
  int arrived = 0;
  uint32_t generation = 0;
};

struct Block {
  std::array<Thread, kMostThreads> threads;
  std::array<Warp, kMostThreads / kWarpSize> warps;
  std::array<NamedBarrier, kNamedBarriers> barriers;
  int alive = 0;
  int votes = 0;
  int last_votes = 0;
  bool awaited = false;
  bool beside_previous = false;
  std::string fault;
};

std::string kernel_name;
size_t checked_shared_bytes = 0;
unsigned most_cluster_blocks = 8;
const std::function<void()>* kernel_body = nullptr;
std::deque<Fibre> fibres;
Block block;
int running = -1;

void end_meeting_if_complete(int warp_index, const Meeting& meeting) {
  Warp& warp = block.warps[warp_index];
  const uint32_t members = meeting.mask & warp.alive;
  if ((members & ~warp.meeting) != 0) return;
  std::array<Meeting*, kWarpSize> present{};
  Lanes lanes{};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if ((members >> lane & 1) == 0) continue;
    Meeting* other = block.threads[warp_index * kWarpSize + lane].meeting;
    if (other->mask != meeting.mask) return;
    require(other->combine == meeting.combine, "the warp diverged: ", meeting.what, " meets lane ",
            lane, "'s ", other->what);
    present[lane] = other;
    lanes[lane] = other->mine;
  }
  if (meeting.combine != nullptr) meeting.combine(lanes);
  warp.meeting &= ~members;
  for (Meeting* other : present) {
    if (other != nullptr) other->over = 1;
  }
}

void open_block_barrier_if_complete() {
  NamedBarrier& barrier = block.barriers[0];
  if (barrier.arrived < block.alive) return;
  block.last_votes = std::exchange(block.votes, 0);
  barrier.arrived = 0;
  ++barrier.generation;
}

// Barriers and warp instructions do not wait for threads that have returned.
void retire_thread() {
  const int warp_index = running / kWarpSize;
  Warp& warp = block.warps[warp_index];
  block.threads[running].alive = false;
  warp.alive &= ~(1U << running % kWarpSize);
  --block.alive;
  open_block_barrier_if_complete();
  for (int lane = 0; lane < kWarpSize && warp.meeting != 0; ++lane) {
    if ((warp.meeting >> lane & 1) == 0) continue;
    end_meeting_if_complete(warp_index, *block.threads[warp_index * kWarpSize + lane].meeting);
  }
}

// An exception cannot leave its fibre's stack, so the message is carried out.
void thread_main() {
  try {
    (*kernel_body)();
    retire_thread();
  } catch (const std::exception& error) {
    block.fault = error.what();
  }
}

bool run_thread(int rank) {
  Thread& thread = block.threads[rank];
  if (!thread.alive || thread.waiting()) return false;
  thread.word = nullptr;
  running = rank;
  threadIdx = {rank % blockDim.x, rank / blockDim.x % blockDim.y, rank / blockDim.x / blockDim.y};
  fibres[rank].resume();
  require(block.fault.empty(), block.fault);
  running = -1;
  return true;
}

bool run_warp(int warp, bool reversed) {
  for (bool ever = false;; ever = true) {
    bool ran = false;
    for (int i = 0; i < kWarpSize; ++i) {
      ran |= run_thread(warp * kWarpSize + (reversed ? kWarpSize - 1 - i : i));
    }
    if (!ran) return ever;
  }
}

std::string who_waits() {
  const auto state = [](int rank) {
    const Thread& thread = block.threads[rank];
    return thread.alive ? "wait on " + (*thread.describe)() : "have returned";
  };
  std::string report;
  for (int first = 0, last = 0; first < block_size(); first = ++last) {
    while (last + 1 < block_size() && state(last + 1) == state(first)) ++last;
    report += text("\n  threads ", first, " to ", last, " ", state(first));
  }
  return report;
}

void run_block(int shared_bytes, bool reversed) {
  block = {};
  block.alive = block_size();
  for (int rank = 0; rank < block.alive; ++rank) {
    block.threads[rank].alive = true;
    block.warps[rank / kWarpSize].alive |= 1U << rank % kWarpSize;
    fibres[rank].rewind();
  }
  begin_shared(shared_bytes);
  begin_copies();
  begin_tma();
  begin_wgmma();
  const int warps = tno::ceil_div(block_size(), kWarpSize);
  while (block.alive > 0) {
    bool ran = false;
    for (int i = 0; i < warps; ++i) ran |= run_warp(reversed ? warps - 1 - i : i, reversed);
    if (!ran && !land_awaited_load()) throw std::runtime_error("deadlock" + who_waits());
  }
  end_wgmma();
  end_tma();
  end_shared();
}

void require_launchable(dim3 blocks, dim3 threads, size_t shared_bytes) {
  const uint64_t size = uint64_t{threads.x} * threads.y * threads.z;
  require(size >= 1 && size <= kMostThreads && threads.z <= 64, "cannot launch blocks of ",
          threads.x, " x ", threads.y, " x ", threads.z, " threads");
  require(std::min({blocks.x, blocks.y, blocks.z}) >= 1 && blocks.x <= INT32_MAX &&
              std::max(blocks.y, blocks.z) <= UINT16_MAX,
          "cannot launch a grid of ", blocks.x, " x ", blocks.y, " x ", blocks.z, " blocks");
  require(shared_bytes <= kMostSharedBytes, "cannot launch with ", shared_bytes,
          " bytes of shared memory; the most is ", kMostSharedBytes);
}

}  // namespace

void only_check_launches(int shared_bytes, bool has_clusters) {
  checked_shared_bytes = shared_bytes;
  most_cluster_blocks = has_clusters ? 8 : 1;
}

void require_whole_clusters(dim3 blocks, unsigned cluster_blocks) {
  require(cluster_blocks <= most_cluster_blocks && blocks.x % cluster_blocks == 0, "cannot launch ",
          blocks.x, " blocks in clusters of ", cluster_blocks);
}

void run_grid(const std::string& name, dim3 blocks, dim3 threads, size_t shared_bytes,
              const std::function<void()>& kernel) {
  static const bool lists_launches = std::getenv("LIST_LAUNCHES") != nullptr;
  if (lists_launches)
    std::printf("%ux%ux%u blocks of %s\n", blocks.x, blocks.y, blocks.z, name.c_str());
  kernel_name = name;
  kernel_body = &kernel;
  gridDim = blocks;
  blockDim = threads;
  blockIdx = {};
  running = -1;
  try {
    require_launchable(blocks, threads, shared_bytes);
    if (checked_shared_bytes != 0) {
      return require(shared_bytes <= checked_shared_bytes, "cannot launch with ", shared_bytes,
                     " bytes of shared memory");
    }
    while (std::ssize(fibres) < block_size()) fibres.emplace_back(thread_main);
    bool awaited = false;
    for (uint64_t i = 0; i < uint64_t{blocks.x} * blocks.y * blocks.z; ++i) {
      blockIdx = {static_cast<unsigned>(i % blocks.x),
                  static_cast<unsigned>(i / blocks.x % blocks.y),
                  static_cast<unsigned>(i / blocks.x / blocks.y)};
      run_block(static_cast<int>(shared_bytes), i % 2 == 1);
      awaited |= block.awaited;
    }
    require(awaited, "the kernel never calls await_previous_kernel()");
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(where() + ": " + error.what());
  }
}

int thread_rank() { return running; }
int block_size() { return static_cast<int>(blockDim.x * blockDim.y * blockDim.z); }

std::string where() {
  return text(kernel_name, ", block (", blockIdx.x, ", ", blockIdx.y, ", ", blockIdx.z, ")",
              running < 0 ? "" : text(", thread ", running));
}

void await_previous_kernel() { block.awaited = true; }
void work_beside_previous_kernel() { block.beside_previous = true; }
bool awaited_previous_kernel() { return block.awaited || block.beside_previous; }

void wait_while(const uint32_t& word, uint32_t value,
                const std::function<std::string()>& describe) {
  if (word != value) return;
  Thread& thread = block.threads[running];
  thread.word = &word;
  thread.value = value;
  thread.describe = &describe;
  fibres[running].yield();
}

bool is_awaited(const uint32_t& word) {
  return std::ranges::any_of(std::span(block.threads).first(block_size()),
                             [&](const Thread& thread) { return thread.word == &word; });
}

void meet_warp(const char* what, uint32_t mask, void* mine, void (*combine)(const Lanes&)) {
  const uint32_t lane_bit = 1U << running % kWarpSize;
  require((mask & lane_bit) != 0, what, ": the mask leaves out the calling lane");
  Meeting meeting{what, mask, mine, combine, 0};
  block.threads[running].meeting = &meeting;
  block.warps[running / kWarpSize].meeting |= lane_bit;
  end_meeting_if_complete(running / kWarpSize, meeting);
  wait_while(meeting.over, 0, [what] { return text("the rest of their warp at ", what); });
}

int sync_block(bool vote) {
  NamedBarrier& barrier = block.barriers[0];
  const uint32_t generation = barrier.generation;
  block.votes += vote ? 1 : 0;
  ++barrier.arrived;
  open_block_barrier_if_complete();
  wait_while(barrier.generation, generation, [] { return "__syncthreads"; });
  return block.last_votes;
}

void named_barrier(int id, int threads, bool waits) {
  require(id >= 1 && id < kNamedBarriers, "named barrier ", id, " is not one of 1 to 15");
  require(threads > 0 && threads % kWarpSize == 0, "named barrier ", id, " counts ", threads,
          " threads, which is not a number of whole warps");
  meet_warp("a named barrier", kWholeWarp, nullptr, nullptr);
  NamedBarrier& barrier = block.barriers[id];
  require(barrier.arrived == 0 || barrier.expected == threads, "named barrier ", id,
          " is in use for both ", barrier.expected, " and ", threads, " threads");
  const uint32_t generation = barrier.generation;
  barrier.expected = threads;
  if (++barrier.arrived == threads) {
    barrier.arrived = 0;
    ++barrier.generation;
  }
  if (!waits) return;
  wait_while(barrier.generation, generation, [id, &barrier] {
    return text("named barrier ", id, " (", barrier.arrived, " of ", barrier.expected, " arrived)");
  });
}

}  // namespace emulator
