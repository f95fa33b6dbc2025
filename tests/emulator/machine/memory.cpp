#include "machine/memory.h"

#include <link.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <iostream>
#include <map>
#include <span>

#include "core/portable.h"
#include "machine/block.h"
#include "machine/fault.h"

namespace emulator {
namespace {

using Bytes = std::span<unsigned char>;

constexpr size_t kGuardBytes = size_t{1} << 20;
constexpr size_t kLargestPage = size_t{1} << 16;
constexpr uint32_t kFirstDynamicAddress = 1024;  // The hardware reserves what lies below.
constexpr uint32_t kFirstStaticAddress = 1U << 18;
constexpr size_t kSwizzleRepeat = 1024;

struct Mapping {
  Bytes whole, usable;
};

std::map<const void*, Mapping, std::greater<>> mappings;
Bytes dynamic;
std::vector<unsigned char> async_view;  // `dynamic`, as of the last proxy fence.
bool fence_pending = false;
bool race_reported = false;

bool holds(Bytes region, const void* pointer, size_t bytes) {
  const auto* first = static_cast<const unsigned char*>(pointer);
  return first >= region.data() && first + bytes <= region.data() + region.size();
}

Bytes shared_arena() {
  constexpr size_t kBytes = kFirstDynamicAddress + kMostSharedBytes;
  static const Bytes arena{static_cast<unsigned char*>(map_guarded(kBytes)), kBytes};
  return arena;
}

// __shared__ stands for thread_local, which gathers all such variables in one segment. Nothing
// else in the program may be thread_local.
Bytes static_shared() {
  static const Bytes segment = [] {
    Bytes found;
    const auto inspect = [](dl_phdr_info* program, size_t /*size*/, void* result) {
      for (const auto& header : std::span(program->dlpi_phdr, program->dlpi_phnum)) {
        if (header.p_type != PT_TLS) continue;
        auto* data = static_cast<unsigned char*>(program->dlpi_tls_data);
        *static_cast<Bytes*>(result) = {data, header.p_memsz};
      }
      return 1;  // The executable comes first; stop there.
    };
    dl_iterate_phdr(inspect, &found);
    return found;
  }();
  return segment;
}

void require_aligned(const char* what, const void* pointer, size_t alignment) {
  const size_t excess = reinterpret_cast<uintptr_t>(pointer) % alignment;
  require(excess == 0, what, ": address is ", excess, " past a multiple of ", alignment);
}

}  // namespace

void* map_guarded(size_t bytes) {
  const size_t open = tno::round_up(bytes, kLargestPage);
  const size_t whole = open + 2 * kGuardBytes;
  void* start = mmap(nullptr, whole, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  auto* first = static_cast<unsigned char*>(start);
  require(start != MAP_FAILED && mprotect(first + kGuardBytes, open, PROT_READ | PROT_WRITE) == 0,
          "cannot map ", bytes, " bytes");
  unsigned char* usable = first + kGuardBytes + open - tno::round_up(bytes, 256);
  mappings[usable] = {{first, whole}, {usable, bytes}};
  return usable;
}

void unmap_guarded(void* pointer) {
  const Bytes whole = mappings.at(pointer).whole;
  munmap(whole.data(), whole.size());
  mappings.erase(pointer);
}

void begin_shared(int dynamic_bytes) {
  dynamic = shared_arena().last(tno::round_up(dynamic_bytes, kSwizzleRepeat)).first(dynamic_bytes);
  std::ranges::fill(shared_arena(), kPoison);
  std::ranges::fill(static_shared(), kPoison);
  async_view.assign(dynamic_bytes, kPoison);
  fence_pending = race_reported = false;
}

void end_shared() {
  const Bytes arena = shared_arena();
  const Bytes before{dynamic.data() - kFirstDynamicAddress, dynamic.data()};
  const Bytes after{dynamic.data() + dynamic.size(), arena.data() + arena.size()};
  for (const Bytes band : {before, after}) {
    for (const unsigned char& byte : band) {
      require(byte == kPoison, "shared memory was written at offset ", &byte - dynamic.data(),
              ", outside the launch's ", dynamic.size(), " bytes");
    }
  }
}

unsigned char* dynamic_shared() { return dynamic.data(); }

uint32_t shared_address(const void* pointer) {
  const auto* byte = static_cast<const unsigned char*>(pointer);
  if (holds(static_shared(), pointer, 1)) {
    return kFirstStaticAddress + (byte - static_shared().data());
  }
  require(holds(shared_arena(), pointer, 0), "shared_address of a pointer to other memory");
  return kFirstDynamicAddress + (byte - dynamic.data());
}

unsigned char* shared_pointer(uint32_t address) {
  return dynamic.data() - kFirstDynamicAddress + address;
}

void require_shared(const char* what, const void* pointer, size_t bytes, size_t alignment) {
  require(holds(dynamic, pointer, bytes) || holds(static_shared(), pointer, bytes), what, ": ",
          bytes, " bytes at offset ", static_cast<const unsigned char*>(pointer) - dynamic.data(),
          " are outside the launch's ", dynamic.size(), " bytes of shared memory");
  require_aligned(what, pointer, alignment);
}

void require_allocated(const char* what, const void* pointer, size_t bytes) {
  const auto nearest = mappings.lower_bound(pointer);
  require(nearest != mappings.end() && holds(nearest->second.usable, pointer, bytes), what, ": ",
          bytes, " bytes at ", pointer, " are outside every allocation");
}

void require_global(const char* what, const void* pointer, size_t bytes, size_t alignment) {
  require(awaited_previous_kernel(), what, " comes before await_previous_kernel()");
  require_allocated(what, pointer, bytes);
  require_aligned(what, pointer, alignment);
}

// The copy waits for the next asynchronous read, so that a block's worth of fences costs one.
void fence_async_proxy() { fence_pending = true; }

void async_write(unsigned char* shared, const Chunk& chunk) {
  memcpy(shared, &chunk, kChunkBytes);
  if (holds(dynamic, shared, kChunkBytes)) {
    memcpy(&async_view[shared - dynamic.data()], &chunk, kChunkBytes);
  }
}

void AsyncRead::add(const char* what, const unsigned char* shared) {
  require_shared(what, shared, kChunkBytes, kChunkBytes);
  if (fence_pending) std::ranges::copy(dynamic, async_view.begin());
  fence_pending = false;
  const bool is_dynamic = holds(dynamic, shared, kChunkBytes);
  places_.push_back(shared);
  memcpy(&chunks_.emplace_back(), is_dynamic ? &async_view[shared - dynamic.data()] : shared,
         kChunkBytes);
}

const std::vector<Chunk>& AsyncRead::finish(const char* what) {
  for (size_t i = 0; i < chunks_.size(); ++i) {
    if (memcmp(&chunks_[i], places_[i], kChunkBytes) == 0) continue;
    memset(&chunks_[i], kPoison, kChunkBytes);
    // Not a fault in itself: a kernel may compute rows that it throws away.
    if (race_reported) continue;
    race_reported = true;
    std::cerr << "note: " << where() << ": " << what << " reads NaN at shared offset "
              << places_[i] - dynamic.data()
              << ", which changed in flight or was written with no fence_async_proxy()\n";
  }
  return chunks_;
}

}  // namespace emulator
