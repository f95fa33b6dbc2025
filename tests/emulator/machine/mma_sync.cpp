#include "machine/mma_sync.h"

#include <algorithm>
#include <cstring>

#include "machine/block.h"
#include "machine/fault.h"
#include "machine/groups.h"
#include "machine/memory.h"

namespace emulator {
namespace {

struct Fragments {
  Operand type;
  float* d;
  const uint32_t* a;
  uint32_t b0, b1;
};

struct MatrixAccess {
  unsigned char* row;
  uint32_t* registers;
  int count;
  bool transposed;
  bool stores = false;
};

struct Copy {
  void* shared;
  const void* global;  // Null for zeros.
  int bytes;
};

std::vector<Groups<Copy>> copies;

template <class T>
const T& lane_of(const Lanes& lanes, int lane) {
  require(lanes[lane] != nullptr, "a matrix instruction needs the whole warp; lane ", lane,
          " has returned");
  return *static_cast<const T*>(lanes[lane]);
}

void multiply_fragments(const Lanes& lanes) {
  std::array<Line, 16> a{};
  std::array<Line, 8> b{};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& mine = lane_of<Fragments>(lanes, lane);
    place_a_fragment(lane, mine.a, a);
    b[lane / 4][lane % 4] = mine.b0;
    b[lane / 4][lane % 4 + 4] = mine.b1;
  }
  float sums[16 * 8];
  multiply(lane_of<Fragments>(lanes, 0).type, a, b, sums);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    take_sums(lane, sums, 8, true, lane_of<Fragments>(lanes, lane).d);
  }
}

// Lane l holds elements 2 (l % 4) and the next of row l / 4, or of that column if transposed.
void move_matrices(const Lanes& lanes) {
  constexpr size_t kBytes = sizeof(uint16_t);
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& mine = lane_of<MatrixAccess>(lanes, lane);
    for (int half = 0; half < 2 * mine.count; ++half) {
      int row = lane / 4;
      int column = lane % 4 * 2 + half % 2;
      if (mine.transposed) std::swap(row, column);
      auto* shared = lane_of<MatrixAccess>(lanes, half / 2 * 8 + row).row + column * kBytes;
      auto* held = reinterpret_cast<unsigned char*>(mine.registers) + half * kBytes;
      memcpy(mine.stores ? shared : held, mine.stores ? held : shared, kBytes);
    }
  }
}

}  // namespace

void mma_sync(Operand type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1) {
  Fragments mine{type, d, a, b0, b1};
  meet_warp("mma.sync", kWholeWarp, &mine, multiply_fragments);
}

void load_matrices(uint32_t* registers, int count, const void* shared_row, bool transposed) {
  auto* row = static_cast<unsigned char*>(const_cast<void*>(shared_row));
  if (thread_rank() % kWarpSize < 8 * count)
    require_shared("ldmatrix", row, kChunkBytes, kChunkBytes);
  MatrixAccess access{row, registers, count, transposed};
  meet_warp("ldmatrix", kWholeWarp, &access, move_matrices);
}

void store_matrices_transposed(void* shared_row, const uint32_t (&registers)[4]) {
  require_shared("stmatrix", shared_row, kChunkBytes, kChunkBytes);
  MatrixAccess access{static_cast<unsigned char*>(shared_row), const_cast<uint32_t*>(registers), 4,
                      true, true};
  meet_warp("stmatrix", kWholeWarp, &access, move_matrices);
}

void begin_copies() { copies.assign(block_size(), {}); }

void copy_async(void* shared, const void* global, int bytes, bool inside) {
  require_shared("cp.async", shared, bytes, bytes);
  if (inside) require_global("cp.async", global, bytes, bytes);
  memset(shared, kPoison, bytes);
  copies[thread_rank()].add({shared, inside ? global : nullptr, bytes});
}

void commit_copies() { copies[thread_rank()].commit(); }

void await_copies(int pending) {
  for (const Copy& copy : copies[thread_rank()].take_all_but(pending)) {
    if (copy.global == nullptr) {
      memset(copy.shared, 0, copy.bytes);
    } else {
      memcpy(copy.shared, copy.global, copy.bytes);
    }
  }
}

}  // namespace emulator
