// How contract cuts up its work and its shared memory.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/context.h"
#include "ops/conv2d/thin/odometer.h"
#include "ops/conv2d/thin/pass.h"

namespace tno::conv2d::thin {

// A place is a pixel of a padded strip of the wide image. The output at a place needs the products
// of that place and of the `reach` after it.
struct ContractPlan {
  using Place = Odometer<3>::Reading;

  static constexpr int kMostWarps = 16;
  static constexpr int kWarpPlaces = 16;  // What one warp multiplies in one round.
  static constexpr int kGroupTerms = 16;
  static constexpr int kMostTermGroups = ceil_div(kMostDepth, kGroupTerms);
  static constexpr int kLineBytes = 128;
  static constexpr int kPixelPitch = kLineBytes + kVectorBytes;
  static constexpr int kStages = 3;
  static constexpr int kStageBytes = kWarpPlaces * kPixelPitch;
  static constexpr int kWarpStreamBytes = kStages * kStageBytes;

  int height, width;  // Of the output, before any upsample.
  int pad_top, pad_left;
  int strip_width;     // In outputs.
  Odometer<3> places;  // The digits are column, row and strip.
  int reach;
  int64_t total, share;  // Places in all, and for each block.

  int warps, round_places;
  int term_groups;
  Divisor term_quads;
  int lines, resident_lines;    // Of channels: in all, and whose weights fit in shared memory.
  int ring_places, ring_pitch;  // The pitch counts floats.

  // In bytes. The warps' pixel streams come first.
  int filter_pitch, filter_start, bias_start, ring_start, shared_bytes;
};

// Completes a plan for a given number of warps, and strips no wider than `widest`.
inline ContractPlan with_layout(ContractPlan plan, const Pass& pass, const GpuInfo& gpu, int warps,
                                int widest) {
  const int overlap = pass.fusion.upsample ? 2 : pass.kernel - 1;
  const int strips = ceil_div(plan.width, widest);
  plan.strip_width = ceil_div(plan.width, strips);
  plan.places = {
      {Divisor(plan.strip_width + overlap), Divisor(plan.height + overlap), Divisor(strips)}, {}};
  plan.reach = overlap * (plan.strip_width + overlap + 1);
  plan.total = plan.places.places_per_image() * pass.wide.size.n;

  // Blocks that meet at the end of a strip share only padding, which is worth a few idle ones.
  const int64_t panels = strips * pass.wide.size.n;
  const int64_t aligned = gpu.multiprocessors / panels * panels;
  const int64_t blocks =
      16 * aligned >= 15 * int64_t{gpu.multiprocessors} ? aligned : gpu.multiprocessors;
  plan.share = std::max<int64_t>(ceil_div(plan.total, blocks), ContractPlan::kWarpPlaces);

  plan.warps = warps;
  plan.round_places = warps * ContractPlan::kWarpPlaces;
  plan.places.step = plan.places.at(plan.round_places);
  plan.ring_places = plan.round_places + plan.reach;

  plan.filter_start = warps * ContractPlan::kWarpStreamBytes;
  plan.bias_start =
      plan.filter_start + plan.term_groups * ContractPlan::kGroupTerms * plan.filter_pitch;
  plan.ring_start = plan.bias_start + kVectorBytes;
  plan.shared_bytes = plan.ring_start + plan.ring_places * plan.ring_pitch * int{sizeof(float)};
  return plan;
}

inline ContractPlan plan_contract(const Pass& pass, const GpuInfo& gpu) {
  using Plan = ContractPlan;
  const bool upsample = pass.fusion.upsample;
  const Dims4& size = upsample ? pass.wide.size : pass.thin.size;
  Plan plan{};
  plan.height = static_cast<int>(size.h);
  plan.width = static_cast<int>(size.w);
  plan.pad_top = upsample ? 1 : pass.pad_top;
  plan.pad_left = upsample ? 1 : pass.pad_left;

  plan.term_groups = ceil_div(pass.depth(), Plan::kGroupTerms);
  plan.term_quads = Divisor(plan.term_groups * Plan::kGroupTerms / 4);
  // Odd, so that the gather has no bank conflicts; 5 leaves the fewest where products are stored.
  plan.ring_pitch = plan.term_groups * Plan::kGroupTerms + 5;
  plan.lines = static_cast<int>(ceil_div(pass.wide.size.c * size_of(pass.dtype), Plan::kLineBytes));
  const int filter_room = gpu.shared_bytes_per_block * 3 / 8;
  const int line_bytes = plan.term_groups * Plan::kGroupTerms * Plan::kLineBytes;
  const int chunks = ceil_div(plan.lines, std::max(filter_room / line_bytes, 1));
  plan.resident_lines = ceil_div(plan.lines, chunks);
  plan.filter_pitch = plan.resident_lines * Plan::kLineBytes + kVectorBytes;

  // Warps keep bytes in flight, so take as many as fit beside narrow strips. Then widen the strips
  // while that saves more at their sides than it costs where blocks meet.
  constexpr int kNarrowStrip = 16;
  constexpr int kWideStrip = 256;
  const auto fits = [&](const Plan& p) { return p.shared_bytes <= gpu.shared_bytes_per_block; };
  Plan best = with_layout(plan, pass, gpu, Plan::kMostWarps, kNarrowStrip);
  while (!fits(best) && best.warps > 2) {
    best = with_layout(plan, pass, gpu, best.warps - 2, kNarrowStrip);
  }
  for (int widest = 2 * kNarrowStrip; widest <= kWideStrip && widest / 2 < plan.width;
       widest *= 2) {
    const Plan wider = with_layout(plan, pass, gpu, best.warps, widest);
    if (fits(wider) && wider.share + wider.reach < best.share + best.reach) best = wider;
  }
  return best;
}

}  // namespace tno::conv2d::thin
