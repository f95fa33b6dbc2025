#include "machine/tma.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>

#include "machine/block.h"
#include "machine/fault.h"
#include "machine/groups.h"
#include "machine/memory.h"
#include "machine/tensor_core.h"
#include "machine/tensor_map.h"

namespace emulator {
namespace {

constexpr int64_t kMostCount = (1 << 20) - 1;  // Of arrivals, and of bytes in flight.
constexpr uint64_t kInitialised = 0x7ff8ba227ff8ba22;

struct Barrier {
  int64_t count;
  int64_t arrivals_due;
  int64_t bytes_due = 0;
  uint32_t parity = 0;  // Of the phase under way.

  void count_down(int64_t arrivals, int64_t bytes) {
    arrivals_due -= arrivals;
    bytes_due -= bytes;
    require(arrivals_due >= 0, "mbarrier: more than its ", count, " arrivals in one phase");
    require(std::abs(bytes_due) <= kMostCount, "mbarrier: ", bytes_due, " bytes overflow it");
    if (arrivals_due != 0 || bytes_due != 0) return;
    arrivals_due = count;
    parity ^= 1;
  }
};

struct Load {
  Box box;
  Barrier* barrier;
};

struct Store {
  Box box;
  AsyncRead source;
};

std::map<const uint64_t*, Barrier> barriers;
std::vector<Load> loads;
std::vector<Groups<Store>> stores;
int unfinished_stores = 0;

Barrier& barrier_at(const uint64_t* place) {
  const auto found = barriers.find(place);
  require(found != barriers.end(), "mbarrier: used before init");
  require(*place == kInitialised, "mbarrier: its shared memory was overwritten");
  return found->second;
}

Chunk rounded_to_tf32(const Chunk& chunk) {
  auto words = std::bit_cast<std::array<uint32_t, 4>>(chunk);
  for (uint32_t& word : words) word = nearest_tf32(word);
  return std::bit_cast<Chunk>(words);
}

void start_load(Box box, uint64_t* barrier) {
  Chunk poison;
  memset(&poison, kPoison, sizeof poison);
  for (const Piece& piece : box.pieces) async_write(piece.shared, poison);
  loads.push_back({std::move(box), &barrier_at(barrier)});
}

void land(const Load& load) {
  for (const Piece& piece : load.box.pieces) {
    Chunk chunk{};
    if (piece.bytes > 0) memcpy(&chunk, piece.global, piece.bytes);
    async_write(piece.shared, load.box.rounds_to_tf32 ? rounded_to_tf32(chunk) : chunk);
  }
  load.barrier->count_down(0, std::ssize(load.box.pieces) * kChunkBytes);
}

void start_store(const char* what, Box box) {
  Store store{std::move(box), {}};
  for (const Piece& piece : store.box.pieces) store.source.add(what, piece.shared);
  stores[thread_rank()].add(std::move(store));
  ++unfinished_stores;
}

}  // namespace

void begin_tma() {
  barriers.clear();
  loads.clear();
  stores.assign(block_size(), {});
  unfinished_stores = 0;
}

void end_tma() {
  require(loads.empty(), "the block ended with ", loads.size(), " loads in flight");
  require(unfinished_stores == 0, "the block ended without waiting for ", unfinished_stores,
          " stores to read shared memory");
}

bool land_awaited_load() {
  const auto load = std::ranges::find_if(
      loads, [](const Load& candidate) { return is_awaited(candidate.barrier->parity); });
  if (load == loads.end()) return false;
  land(*load);
  loads.erase(load);
  return true;
}

void barrier_init(uint64_t* barrier, uint32_t count) {
  require_shared("mbarrier", barrier, sizeof *barrier, sizeof *barrier);
  require(count >= 1 && count <= kMostCount, "mbarrier: a count of ", count);
  *barrier = kInitialised;
  barriers[barrier] = {count, count};
}

void barrier_arrive(uint64_t* barrier, uint32_t expected_bytes) {
  barrier_at(barrier).count_down(1, -int64_t{expected_bytes});
}

void barrier_wait(uint64_t* barrier, uint32_t parity) {
  require(parity <= 1, "mbarrier: parity ", parity, " is neither 0 nor 1");
  wait_while(barrier_at(barrier).parity, parity, [barrier] {
    const Barrier& state = barrier_at(barrier);
    return text("the mbarrier at shared offset ",
                shared_address(barrier) - shared_address(dynamic_shared()), ", parity ",
                state.parity, " (", state.arrivals_due, " of ", state.count, " arrivals and ",
                state.bytes_due, " bytes due)");
  });
}

void box_load(void* shared, const CUtensorMap* map, std::span<const int32_t> corner,
              uint64_t* barrier) {
  start_load(locate_box("box load", map, corner, shared), barrier);
}

void box_store(const CUtensorMap* map, std::span<const int32_t> corner, const void* shared) {
  require(std::ranges::min(corner) >= 0, "box store: a coordinate is negative");
  Box box = locate_box("box store", map, corner, shared);
  require(!box.rounds_to_tf32, "box store: a TFLOAT32 map is not emulated; use FLOAT32");
  std::erase_if(box.pieces, [](const Piece& piece) { return piece.bytes == 0; });
  start_store("box store", std::move(box));
}

void bulk_store(void* global, const void* shared, uint32_t bytes) {
  require(bytes > 0 && bytes % kChunkBytes == 0, "bulk store: a size of ", bytes, " bytes");
  require_global("bulk store", global, bytes, kChunkBytes);
  require_shared("bulk store", shared, bytes, kChunkBytes);
  Box box{};
  for (uint32_t at = 0; at < bytes; at += kChunkBytes) {
    box.pieces.push_back({shared_pointer(shared_address(shared) + at),
                          static_cast<unsigned char*>(global) + at, kChunkBytes});
  }
  start_store("bulk store", std::move(box));
}

void commit_stores() { stores[thread_rank()].commit(); }

void await_stores(int pending) {
  for (Store& store : stores[thread_rank()].take_all_but(pending)) {
    const Chunk* chunk = store.source.finish("a box store").data();
    for (const Piece& piece : store.box.pieces) memcpy(piece.global, chunk++, piece.bytes);
    --unfinished_stores;
  }
}

}  // namespace emulator
