// Global memory between inaccessible pages, and the running block's shared memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace emulator {

constexpr int kMostSharedBytes = 227 * 1024;
constexpr int kPoison = 0xff;  // Repeated, it is a NaN in every floating-point type.

// The unit of swizzling, and of every asynchronous copy.
constexpr int kChunkBytes = 16;
using Chunk = std::array<uint16_t, kChunkBytes / 2>;

// 256-byte aligned, and ends within 256 bytes of an inaccessible page.
void* map_guarded(size_t bytes);
void unmap_guarded(void* pointer);

void begin_shared(int dynamic_bytes);
void end_shared();
unsigned char* dynamic_shared();
uint32_t shared_address(const void* pointer);
unsigned char* shared_pointer(uint32_t address);
void require_shared(const char* what, const void* pointer, size_t bytes, size_t alignment);
void require_allocated(const char* what, const void* pointer, size_t bytes);
void require_global(const char* what, const void* pointer, size_t bytes, size_t alignment);

// Where a chunk really lies: address bits 7 and up choose its place within `span` bytes.
inline unsigned char* swizzled(const void* pointer, int span) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const uintptr_t row = (address >> 7) & (span / kChunkBytes - 1);
  return reinterpret_cast<unsigned char*>(address ^ (row << 4));
}

// The copy engine and wgmma see what threads wrote to shared memory only after a proxy fence.
void fence_async_proxy();
void async_write(unsigned char* shared, const Chunk& chunk);

// A read that may happen at any time from issue to wait. So it is made at both, and whatever
// differs between the two reads as NaN.
class AsyncRead {
 public:
  void add(const char* what, const unsigned char* shared);
  const std::vector<Chunk>& finish(const char* what);

 private:
  std::vector<const unsigned char*> places_;
  std::vector<Chunk> chunks_;
};

}  // namespace emulator
