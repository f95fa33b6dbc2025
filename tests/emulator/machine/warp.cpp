#include "machine/warp.h"

namespace emulator {
namespace {

struct Vote {
  bool mine;
  uint32_t all;
};

struct Trade {
  uint64_t given;
  int source;
  uint64_t taken;
};

void count_votes(const Lanes& lanes) {
  uint32_t all = 0;
  for (int i = 0; i < kWarpSize; ++i) {
    if (lanes[i] != nullptr && static_cast<Vote*>(lanes[i])->mine) all |= 1U << i;
  }
  for (void* vote : lanes) {
    if (vote != nullptr) static_cast<Vote*>(vote)->all = all;
  }
}

void make_trades(const Lanes& lanes) {
  for (void* entry : lanes) {
    if (entry == nullptr) continue;
    auto* trade = static_cast<Trade*>(entry);
    const auto* source = static_cast<const Trade*>(lanes.at(trade->source));
    trade->taken = source == nullptr ? UINT64_MAX : source->given;
  }
}

}  // namespace

uint32_t ballot(uint32_t mask, bool vote) {
  Vote mine{vote, 0};
  meet_warp("a vote", mask, &mine, count_votes);
  return mine.all;
}

uint64_t shuffle_bits(uint32_t mask, uint64_t bits, int source) {
  Trade mine{bits, source, 0};
  meet_warp("a shuffle", mask, &mine, make_trades);
  return mine.taken;
}

}  // namespace emulator
