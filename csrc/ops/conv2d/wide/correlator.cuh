// The wide weight and bias gradients, as partial sums over shares of the pixels.
//
// Bottleneck: the result is small and the sum is long, so an ordinary tiling would reread both
// images for every tap. Here a block keeps all taps of its channels in registers and reads each
// patch once. A warpgroup owns one column of taps, which is a sideways shift of the input (wgmma's
// A). The rows of taps are consecutive rows of the gradient, side by side in one wide B.
// Larger kernels are cut into such windows, and a dilated one's loads step over the pixels between.
// With strides, or few taps, the window is a single tap: each warpgroup has an input of its own,
// and B is wide with channels instead.
//
// TF32 operands must have the pixels contiguous. So there A comes through registers, and spare
// warps transpose B in place.
#pragma once

#include "core/launch.cuh"
#include "ops/conv2d/wide/gradient_patch.cuh"
#include "ops/conv2d/wide/gradient_tile.cuh"
#include "ptx/wgmma.cuh"

namespace tno::conv2d::wide {

struct CorrelatorParams {
  CUtensorMap input[kSplitPlanes];
  CUtensorMap gradient[kSplitPlanes];
  GradientTiling tiling;
  GradientDigits digits;
  Partials partials;
  int in_channels;                   // Of one group.
  int least_patches, longer_splits;  // The first splits have one patch more.
  Ready ready;
};

struct PatchBarriers {
  Ring<kMaxPatchStages> ring;
  Barrier transposed[kMaxPatchStages];
};
static_assert(sizeof(PatchBarriers) <= kBarrierBytes);

template <class T, int Window, int Width, bool Split>
class Correlator {
 public:
  static constexpr int kGroups = Window == 1 ? kMaxGradientTeam : Window;
  static constexpr int kLoaderWarp = kGroups * kWarpsPerGroup;
  static constexpr int kThreads = (kGroups + 1) * kGroupThreads;

  __device__ __forceinline__ explicit Correlator(const CorrelatorParams& p)
      : p_(p),
        tiling_(p.tiling),
        filter_(p.partials.filter),
        stages_(dynamic_shared_memory()),
        barriers_(
            *reinterpret_cast<PatchBarriers*>(stages_ + tiling_.stages * tiling_.stage_bytes)),
        tile_(blockIdx.x, p.digits),
        patches_(p.least_patches + (tile_.split < p.longer_splits ? 1 : 0)) {
    const int units = p.partials.in_blocks * filter_.taps();
    team_ = Window == 1 ? min(tiling_.team, units - tile_.in_tile * tiling_.team)
                        : min(Window, filter_.x.taps - unit_of(0).piece_x * Window);
  }

  __device__ __forceinline__ void run() {
    const int warp = warp_index();
    // The first tile reads all of the gradient; folded, each of the first four reads one parity.
    const bool sums_bias = p_.partials.bias != nullptr && tile_.in_tile < filter_.parities();
    if (warp == kLoaderWarp) {
      if (kTf32 && lane_index() == 0) {
#pragma unroll
        for (Barrier& barrier : barriers_.transposed) barrier.init(Partials::kBiasWarps);
      }
      barriers_.ring.init(team_ * kWarpsPerGroup +
                          (sums_bias && !kTf32 ? Partials::kBiasWarps : 0));
    }
    __syncthreads();

    // The partial sums are written only after data has arrived, so only the loader has to wait.
    if (warp < kLoaderWarp) {
      if constexpr (kShortOfRegisters) raise_register_limit<144>();
      if (warp < team_ * kWarpsPerGroup) multiply(warp);
    } else {
      if constexpr (kShortOfRegisters) lower_register_limit<80>();
      if (warp == kLoaderWarp) {
        if (lane_index() == 0) load();
        return;
      }
      await_previous_kernel();
      release_next_kernel();
      if (sums_bias || kTf32) visit_gradient(warp - kLoaderWarp - 1, sums_bias);
    }
  }

 private:
  using Patch = GradientPatch<T, Width, Split>;
  static constexpr bool kTf32 = Patch::kTransposed;
  static constexpr int kN = Window * Width;
  // With an even share, 128 a thread, there is no room for A beside the sums.
  static constexpr bool kShortOfRegisters = kTf32 && (kN == 192 || Split);
  static constexpr int kInputRowBytes = (kStripWidth + Window - 1) * kSliceBytes;
  static constexpr int kBoxChannels = kSliceBytes / sizeof(T);
  static constexpr int kInputBoxes = kTileChannels / kBoxChannels;
  static constexpr int kGradientBoxes = Width / Patch::kBoxWidth;

  __device__ __forceinline__ int gradient_box_bytes() const {
    return tiling_.rows * Patch::kRowBytes;
  }

  __device__ __forceinline__ Unit unit_of(int member) const {
    return unit_at(Window == 1 ? tile_.in_tile * tiling_.team + member : tile_.in_tile, p_.digits);
  }

  // Where in a stage a warp's input starts.
  __device__ __forceinline__ int input_offset(int warp) const {
    return warp / kWarpsPerGroup *
           (Window == 1 ? kInputBoxes * tiling_.input_box_stride() : kSliceBytes);
  }

  __device__ __forceinline__ int term() const {
    return tile_.split * filter_.planes() + tile_.plane;
  }

  // Of the tile's blocks of output channels: the first, counted through the groups, and how many.
  __device__ __forceinline__ int first_out_block() const {
    return tile_.group * p_.partials.out_blocks + tile_.out_tile * Patch::kBlocks;
  }
  __device__ __forceinline__ int out_blocks_inside() const {
    return p_.partials.out_blocks - tile_.out_tile * Patch::kBlocks;
  }

  __device__ __forceinline__ unsigned char* stage(const RingCursor& at) const {
    return stages_ + at.slot * tiling_.stage_bytes;
  }

  __device__ __forceinline__ void load() {
    const CUtensorMap* gradient = &p_.gradient[tile_.plane];
    const CUtensorMap* input = &p_.input[tile_.plane];
    prefetch_tensor_map(input);
    prefetch_tensor_map(gradient);
    constexpr int kInputs = Window == 1 ? kGroups : 1;
    Unit units[kInputs];
#pragma unroll
    for (int i = 0; i < kInputs; ++i) units[i] = unit_of(i);
    const Walk &y = tiling_.y, &x = tiling_.x;
    const int first_position = y.first_position(units[0].piece_y, Window);
    const int top = (filter_.folded ? units[0].piece_y : 0) - (Window - 1) * y.gradient_step;
    const int left = filter_.folded ? units[0].piece_x : 0;
    const int bytes = min(kInputs, team_) * kInputBoxes * tiling_.input_box_bytes;
    RingCursor at{tiling_.stages};
    PatchCursor patch(tile_.split, p_.digits);
    const PatchCursor step(tiling_.splits, p_.digits);
    await_data(p_.ready);
    for (int i = 0; i < patches_; ++i, at.advance(), patch.advance(step, tiling_)) {
      const int image = patch.image * (Window == 1 ? tiling_.images : 1);
      const Start column(patch.strip, Window == 1 ? tiling_.columns : kStripWidth, 0, x,
                         p_.digits.column_phases);
      const Start row(patch.band, tiling_.rows, first_position, y, p_.digits.row_phases);
      Barrier& filled = barriers_.ring.begin_fill(at, bytes + tiling_.gradient_bytes);
#pragma unroll
      for (int box = 0; box < kGradientBoxes; ++box) {
        box_load(stage(at) + tiling_.gradient_offset() + box * gradient_box_bytes(), gradient,
                 {tile_.out_tile * Width + box * Patch::kBoxWidth, column.gradient + left, image,
                  row.gradient + top, tile_.group},
                 filled);
      }
#pragma unroll
      for (int box = 0; box < kInputs * kInputBoxes; ++box) {
        if (box / kInputBoxes >= team_) break;
        const Unit& unit = units[box / kInputBoxes];
        box_load(stage(at) + box * tiling_.input_box_stride(), input,
                 {(unit.in_block * kInputBoxes + box % kInputBoxes) * kBoxChannels,
                  column.input + x.origin(unit.piece_x), image, row.input + y.origin(unit.piece_y),
                  tile_.group},
                 filled);
      }
    }
  }

  __device__ __forceinline__ void visit_gradient(int warp, bool sums_bias) {
    Patch visitor(tile_.plane == 0);
    RingCursor at{tiling_.stages};
    PatchCursor patch(tile_.split, p_.digits);
    const PatchCursor step(tiling_.splits, p_.digits);
    for (int i = 0; i < patches_; ++i, at.advance(), patch.advance(step, tiling_)) {
      barriers_.ring.await_filled(at);
      visitor.visit(stage(at) + tiling_.gradient_offset(), tiling_.rows + Window - 1,
                    patch.band < tiling_.y.phases ? 0 : Window - 1, warp);
      if constexpr (kTf32) fence_async_proxy();
      __syncwarp();
      if constexpr (kTf32) {
        if (lane_index() == 0) barriers_.transposed[at.slot].arrive();
      } else {
        barriers_.ring.release(at.slot);
      }
    }
    if (!sums_bias) return;
    const int64_t bias_term =
        (int64_t{term()} * filter_.parities() + tile_.in_tile) * Partials::kBiasWarps + warp;
    const int64_t block = bias_term * p_.partials.all_out_blocks() + first_out_block();
    visitor.store_sums(p_.partials.bias + block * Patch::kBlockWidth, out_blocks_inside());
  }

  __device__ __forceinline__ void multiply_16_bit(float (&sums)[kN / 2], int warp) {
    const Descriptor<kSliceBytes> inputs(stages_ + input_offset(warp), kInputRowBytes);
    const Descriptor<Patch::kSwizzleBytes> gradients(
        stages_ + tiling_.gradient_offset(), Patch::kRowBytes,
        Window == 1 ? gradient_box_bytes() : Patch::kRowBytes);
    RingCursor at{tiling_.stages};
    int spent = -1;
    for (int i = 0; i < patches_; ++i, at.advance()) {
      auto a = inputs + at.slot * tiling_.stage_bytes;
      auto b = gradients + at.slot * tiling_.stage_bytes;
      const auto multiply_two_rows = [&] {
        wgmma_fence();
        wgmma<T, kN, Major::kMN>(sums, a.at(0), b.at(0), true);
        wgmma_commit();
        a = a + 2 * kInputRowBytes;
        b = b + 2 * Patch::kRowBytes;
      };
      barriers_.ring.await_filled(at);
      multiply_two_rows();
      wgmma_wait<1>();
      barriers_.ring.release(spent);
      spent = at.slot;
#pragma unroll 1
      for (int row = 2; row < tiling_.rows; row += 2) multiply_two_rows();
    }
    wgmma_wait<0>();
  }

  // A thread takes two neighbouring channels of two neighbouring pixels, without bank conflicts.
  // `Product` is float, or bfloat16 for pairs of corrections. Calls `patch_done` after each patch.
  template <class Product, class Callback>
  __device__ __forceinline__ void multiply_words(float (&sums)[kN / 2], int warp,
                                                 const Callback& patch_done) {
    const int channel_bytes = warp % kWarpsPerGroup * 64 + lane_index() / 4 * 8;
    const int first = channel_bytes / kSliceBytes * tiling_.input_box_stride() +
                      input_offset(warp) + lane_index() % 4 * 2 * kSliceBytes +
                      channel_bytes % kSliceBytes;
    const Descriptor<0> gradients(stages_ + tiling_.gradient_offset(), 256, 128);
    RingCursor at{tiling_.stages};
    for (int i = 0; i < patches_; ++i, at.advance()) {
      int offset = first + at.slot * tiling_.stage_bytes;
      auto b = gradients + at.slot * tiling_.stage_bytes;
      const auto multiply_two_rows = [&](uint32_t (&a)[2][4]) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int pixel = offset + j / 2 * kInputRowBytes + j % 2 * kSliceBytes;
          const uint2 channels =
              *reinterpret_cast<const uint2*>(stages_ + swizzled<kSliceBytes>(pixel));
          a[j / 2][j % 2 * 2] = channels.x;
          a[j / 2][j % 2 * 2 + 1] = channels.y;
        }
        wgmma_fence();
        wgmma_from_registers<kN, Product>(sums, a[0], b.at(0), true);
        wgmma_from_registers<kN, Product>(sums, a[1], b.at(Patch::kRowBytes), true);
        wgmma_commit();
        offset += 2 * kInputRowBytes;
        b = b + 2 * Patch::kRowBytes;
        wgmma_wait<1>();
      };
      // The warps that transposed the patch saw it filled.
      barriers_.transposed[at.slot].wait(at.lap);
      uint32_t even[2][4];  // One is being read while the other is loaded.
      uint32_t odd[2][4];
#pragma unroll 1
      for (int row = 0; row < tiling_.rows; row += 4) {
        multiply_two_rows(even);
        if (row + 2 == tiling_.rows) break;
        multiply_two_rows(odd);
      }
      wgmma_wait<0>();
      barriers_.ring.release(at.slot);
      patch_done();
    }
  }

  __device__ __forceinline__ void multiply(int warp) {
    float sums[kN / 2] = {};
    pin_registers(sums);
    if constexpr (Split) {
      // The tensor cores truncate as they add, so the large terms leave them after every patch.
      float part[kN / 2] = {};
      const auto promote = [&] {
        pin_registers(part);
#pragma unroll
        for (int i = 0; i < kN / 2; ++i) {
          sums[i] += part[i];
          part[i] = 0;
        }
        pin_registers(part);
      };
      pin_registers(part);
      if (tile_.plane == 0) {
        multiply_words<__nv_bfloat16>(part, warp, promote);
      } else {
        multiply_words<float>(part, warp, promote);
      }
    } else if constexpr (kTf32) {
      multiply_words<float>(sums, warp, [] {});
    } else {
      multiply_16_bit(sums, warp);
    }
    pin_registers(sums);
    store(sums, warp);
  }

  // In register order, which coalesces; sum_partials sorts them out.
  __device__ __forceinline__ void store(const float (&sums)[kN / 2], int warp) const {
    const int member = warp / kWarpsPerGroup;
    const Unit unit = unit_of(member);
    if (unit.in_block * kTileChannels + warp % kWarpsPerGroup * 16 >= p_.in_channels) return;
    const int column = Window == 1 ? unit.piece_x : unit.piece_x * Window + member;
    constexpr int kOctets = Patch::kBlockWidth / 8;
#pragma unroll
    for (int part = 0; part < kN / Patch::kBlockWidth; ++part) {
      const int block = Window == 1 ? part : 0;
      const int row = Window == 1 ? unit.piece_y : unit.piece_y * Window + Window - 1 - part;
      if (block >= out_blocks_inside() || row >= filter_.y.taps) continue;
      const int64_t offset = p_.partials.offset_of(term(), first_out_block() + block, unit.in_block,
                                                   row * filter_.x.taps + column);
      float4* const to = reinterpret_cast<float4*>(p_.partials.weights + offset) +
                         Partials::place_of(static_cast<int>(threadIdx.x) % kGroupThreads);
#pragma unroll
      for (int i = 0; i < kOctets; ++i) {
        const float* four = sums + 4 * (part * kOctets + i);
        to[i * kGroupThreads] = make_float4(four[0], four[1], four[2], four[3]);
      }
    }
  }

  const CorrelatorParams& p_;
  const GradientTiling& tiling_;
  const Filter& filter_;
  unsigned char* stages_;
  PatchBarriers& barriers_;
  GradientTile tile_;
  int patches_;
  int team_;  // The warpgroups that have work.
};

}  // namespace tno::conv2d::wide
