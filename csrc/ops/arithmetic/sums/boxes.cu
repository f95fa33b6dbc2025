// Describes a job to the kernel of boxes.cuh, and launches it until no sum is left in parts.
#include "ops/arithmetic/sums/boxes.cuh"

#include <bit>

namespace tno::arithmetic {
namespace {

using namespace boxes;

// Makes dense parts the results of `job`, with all that is still to add up outermost, and returns
// the job of adding that up.
Sums leave_parts(Sums& job, const Boxes& boxes, const Context& context) {
  Map& map = job.map;
  Map rest{.dtype = partials_dtype(map.dtype), .count = 1};
  const auto append = [&rest](int64_t size, int64_t sums_stride) {
    const int last = rest.rank - 1;
    if (last >= 0 && sums_stride == rest.stride[last][kSums] * rest.size[last]) {
      rest.size[last] *= size;
    } else {
      rest.size[rest.rank] = size;
      rest.stride[rest.rank][kGrad] = rest.count;
      rest.stride[rest.rank++][kSums] = sums_stride;
    }
    rest.count *= size;
  };
  for (const bool summed : {false, true}) {
    for (int dim = 0; dim < map.rank; ++dim) {
      if (job.is_summed(dim) != summed) continue;
      map.stride[dim][kResults] = rest.count;
      append(summed ? boxes.count[dim] : map.size[dim], map.stride[dim][kSums]);
    }
  }
  rest.data[kSums] = map.data[kSums];
  map.data[kResults] = rest.data[kGrad] = context.workspace->take(rest.count * size_of(rest.dtype));
  return {rest, false};
}

Side side_of(const Sums& job, const Boxes& boxes, int dim, DType results_dtype) {
  const auto bits = static_cast<uint8_t>(boxes.bits[dim]);
  Side side{.by_boxes = Divisor(static_cast<uint32_t>(boxes.count[dim])),
            .last = dim == boxes.along ? UINT32_MAX : static_cast<uint32_t>(boxes.items[dim] - 1),
            .bits = bits,
            .result_shift = job.is_summed(dim) ? bits : uint8_t{0}};
  for (int k = 0; k < Map::kMaxOperands; ++k) {
    const bool steps_by_items = dim == 0 && (k != kResults || !job.is_summed(0));
    side.stride[k] = job.map.stride[dim][k] * (steps_by_items ? boxes.lanes : 1) *
                     size_of(k == kResults ? results_dtype : job.map.dtype);
  }
  return side;
}

// Slots are numbered by the threads' kept bits, and then by their summed ones.
void number_slots(Pass& pass, const Sums& job) {
  uint32_t slots = 1;
  for (const bool summed : {false, true}) {
    for (int dim = 0, bit = 0; dim < pass.rank; bit += pass.sides[dim++].bits) {
      if (job.is_summed(dim) != summed) continue;
      Side& side = pass.sides[dim];
      side.slot_stride = slots;
      slots <<= side.bits;
      if (summed) pass.summed_bits |= ((1U << side.bits) - 1) << bit;
    }
  }
  pass.warp_slots = pass.leaders << std::popcount(pass.summed_bits % kWarp);
}

Pass pass_of(const Sums& job, const Boxes& boxes, DType results_dtype, const GpuInfo& gpu) {
  const Map& map = job.map;
  const int64_t length = boxes.items[boxes.along], turn = boxes.turn();
  Pass pass{.to_products = reinterpret_cast<intptr_t>(job.products) -
                           reinterpret_cast<intptr_t>(map.data[kGrad]),
            .leaders = static_cast<uint32_t>(boxes.leaders),
            .first_wave = static_cast<uint32_t>(resident_blocks(gpu, boxes.threads)),
            .in_last_turn = static_cast<uint32_t>((length - 1) % turn + 1),
            .turns = static_cast<int>(boxes.turns),
            .rank = static_cast<uint8_t>(map.rank),
            .along = static_cast<uint8_t>(boxes.along),
            .cluster_bits = static_cast<uint8_t>(boxes.cluster_bits),
            .has_products = job.products != nullptr,
            .results_dtype = results_dtype};
  for (const int k : {kResults, kGrad, kFactor}) pass.data[k] = static_cast<char*>(map.data[k]);
  pass.data[kScale] = static_cast<char*>(const_cast<void*>(job.scale));
  for (int dim = 0; dim < map.rank; ++dim)
    pass.sides[dim] = side_of(job, boxes, dim, results_dtype);
  pass.grad_turn = turn * pass.sides[boxes.along].stride[kGrad];
  pass.factor_turn = turn * pass.sides[boxes.along].stride[kFactor];
  number_slots(pass, job);
  return pass;
}

template <class T, bool kHasFactor, int kLanes, int kCount>
void launch_pass(const Pass& pass, const Boxes& boxes, const Context& context) {
  const LaunchShape shape{static_cast<unsigned>(boxes.blocks), static_cast<unsigned>(boxes.threads),
                          shared_bytes(pass, boxes.threads, kCount * sizeof(Compute<T>)),
                          1U << boxes.cluster_bits};
  launch<box_sums_kernel<T, kHasFactor, kLanes, kCount>>(context, shape, pass);
}

}  // namespace

void box_sums(Sums job, DType sums_dtype, const Context& context) {
  Map& map = job.map;
  const Boxes boxes = choose_boxes(job, context.gpu);
  map.data[kResults] = map.data[kSums];
  for (auto& stride : map.stride) stride[kResults] = stride[kSums];
  const bool is_last = boxes.parts == 1;
  const Sums rest = is_last ? Sums{} : leave_parts(job, boxes, context);
  const Pass pass = pass_of(job, boxes, is_last ? sums_dtype : rest.map.dtype, context.gpu);
  with_terms(map.dtype, job.has_factor,
             [&]<class T, bool kHasFactor>(T, std::bool_constant<kHasFactor>) {
               constexpr int kLanes = Vector<T>::kSize;
               if (boxes.lanes == 1) return launch_pass<T, kHasFactor, 1, 1>(pass, boxes, context);
               if (job.is_summed(0))
                 return launch_pass<T, kHasFactor, kLanes, 1>(pass, boxes, context);
               launch_pass<T, kHasFactor, kLanes, kLanes>(pass, boxes, context);
             });
  if (!is_last) box_sums(rest, sums_dtype, context);
}

}  // namespace tno::arithmetic
