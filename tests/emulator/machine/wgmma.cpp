#include "machine/wgmma.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "machine/block.h"
#include "machine/fault.h"
#include "machine/groups.h"
#include "machine/memory.h"

namespace emulator {
namespace {

constexpr int kWarpgroupSize = 128;
constexpr int kRows = 64;
constexpr int kDepth = 16;  // In 16-bit elements, the only kind that can be transposed.

struct Registers {
  float* d;
  const uint32_t* a;
  std::array<uint32_t, 4> a_at_issue;
};

struct Product {
  WgmmaInstruction instruction;
  AsyncRead a, b;
  std::array<Registers, kWarpgroupSize> registers;
};

struct Warpgroup {
  std::deque<Product> running;
  uint32_t finished = 0;
  uint32_t awaited = 0;
  int waiting = 0;
};

struct Issuer {
  Groups<uint32_t> groups;  // Products, by their number in the warpgroup.
  uint32_t issued = 0;
  bool fenced = false;
};

std::vector<Warpgroup> warpgroups;
std::vector<Issuer> issuers;

struct Descriptor {
  uint32_t start, leading, stride;
  int span;  // Of the swizzle; one chunk where there is none.

  explicit Descriptor(uint64_t bits)
      : start(field(bits, 0)),
        leading(field(bits, 16)),
        stride(field(bits, 32)),
        span(std::array{16, 128, 64, 32}[bits >> 62]) {
    require((bits >> 49 & 7) == 0, "wgmma: a descriptor's base offset is not emulated");
    require((bits & 0x3ff1c000c000c000) == 0, "wgmma: a descriptor has reserved bits set");
  }

  static uint32_t field(uint64_t bits, int first) { return (bits >> first & 0x3fff) << 4; }

  // A line's first or second 16 bytes along K.
  uint32_t k_major(int line, int half) const {
    const uint32_t step = span == kChunkBytes ? leading : kChunkBytes;
    return start + line / 8 * stride + line % 8 * span + half * step;
  }

  // Element k of eight lines in a row. Without a swizzle the two offsets trade places.
  uint32_t mn_major(int octet, int k) const {
    if (span == kChunkBytes) return start + octet * stride + k % 8 * span + k / 8 * leading;
    const int octets = span / kChunkBytes;
    return start + octet % octets * kChunkBytes + octet / octets * leading + k % 8 * span +
           k / 8 * stride;
  }
};

AsyncRead start_reading(const char* what, uint64_t bits, int lines, bool transposed) {
  const Descriptor descriptor(bits);
  AsyncRead read;
  for (int i = 0; i < 2 * lines; ++i) {
    const uint32_t address =
        transposed ? descriptor.mn_major(i / kDepth, i % kDepth) : descriptor.k_major(i / 2, i % 2);
    read.add(what, swizzled(shared_pointer(address), descriptor.span));
  }
  return read;
}

std::vector<Line> as_lines(const std::vector<Chunk>& chunks, bool transposed) {
  std::vector<Line> lines(chunks.size() / 2);
  for (size_t line = 0; line < lines.size(); ++line) {
    if (!transposed) {
      memcpy(&lines[line], &chunks[2 * line], sizeof(Line));
      continue;
    }
    for (int k = 0; k < kDepth; ++k) {
      lines[line][k / 2] |= uint32_t{chunks[line / 8 * kDepth + k][line % 8]} << (k % 2 * 16);
    }
  }
  return lines;
}

std::vector<Line> a_from_registers(const Product& product) {
  std::vector<Line> a(kRows);
  for (int thread = 0; thread < kWarpgroupSize; ++thread) {
    const Registers& mine = product.registers[thread];
    require(std::ranges::equal(mine.a_at_issue, std::span(mine.a, 4)),
            "wgmma: A's registers changed or went out of scope before the wait");
    place_a_fragment(thread, mine.a, a);
  }
  return a;
}

void finish(Product& product) {
  const WgmmaInstruction& instruction = product.instruction;
  const auto a = product.registers[0].a != nullptr
                     ? a_from_registers(product)
                     : as_lines(product.a.finish("wgmma's A"), instruction.a_transposed);
  const auto b = as_lines(product.b.finish("wgmma's B"), instruction.b_transposed);
  static float sums[kRows * 256];
  multiply(instruction.type, a, b, sums);
  for (int thread = 0; thread < kWarpgroupSize; ++thread) {
    take_sums(thread, sums, instruction.columns, instruction.accumulate,
              product.registers[thread].d);
  }
}

Warpgroup& my_warpgroup() {
  const size_t index = thread_rank() / kWarpgroupSize;
  require(index < warpgroups.size(), "wgmma needs four whole warps from a multiple of four");
  return warpgroups[index];
}

}  // namespace

void begin_wgmma() {
  warpgroups.assign(block_size() / kWarpgroupSize, {});
  issuers.assign(block_size(), {});
}

void end_wgmma() {
  for (const Warpgroup& group : warpgroups) {
    require(group.running.empty(), "the block ended without waiting for a wgmma");
  }
}

void wgmma_fence() {
  issuers[thread_rank()].fenced = true;
  meet_warp("wgmma.fence", kWholeWarp, nullptr, nullptr);
}

void wgmma(const WgmmaInstruction& instruction, float* d, const uint32_t* a_registers) {
  Warpgroup& group = my_warpgroup();
  Issuer& me = issuers[thread_rank()];
  require(me.fenced, "wgmma comes before any wgmma_fence()");
  const size_t place = me.issued - group.finished;
  if (place == group.running.size()) {
    Product& first = group.running.emplace_back();
    first.instruction = instruction;
    first.b =
        start_reading("wgmma's B", instruction.b, instruction.columns, instruction.b_transposed);
    if (a_registers == nullptr) {
      first.a = start_reading("wgmma's A", instruction.a, kRows, instruction.a_transposed);
    }
  }
  Product& product = group.running[place];
  require(product.instruction == instruction, "wgmma: the warpgroup's threads disagree on the ",
          "shape, a descriptor or whether to accumulate");
  Registers& mine = product.registers[thread_rank() % kWarpgroupSize];
  mine = {d, a_registers, {}};
  if (a_registers != nullptr) std::copy_n(a_registers, 4, mine.a_at_issue.begin());
  me.groups.add(me.issued++);
}

void wgmma_commit() { issuers[thread_rank()].groups.commit(); }

void wgmma_wait(int pending) {
  const std::vector<uint32_t> due = issuers[thread_rank()].groups.take_all_but(pending);
  if (due.empty()) return;
  Warpgroup& group = my_warpgroup();
  require(group.waiting == 0 || group.awaited == due.back(),
          "wgmma_wait: the warpgroup's threads wait for different products");
  group.awaited = due.back();
  if (++group.waiting < kWarpgroupSize) {
    wait_while(group.finished, group.finished,
               [] { return "the rest of their warpgroup at wgmma_wait"; });
    return;
  }
  group.waiting = 0;
  for (; group.finished <= group.awaited; ++group.finished) {
    finish(group.running.front());
    group.running.pop_front();
  }
}

}  // namespace emulator
