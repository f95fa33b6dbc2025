// The wide weight and bias gradients, as partial sums over shares of the pixels.
//
// Bottleneck: the result is small and the sum is long, so an ordinary tiling would reread both
// images for every tap. Here a block keeps all taps of its channels in registers and reads each
// patch once. A warpgroup owns one column of taps, which is a sideways shift of the input (wgmma's
// A). The rows of taps are consecutive rows of the gradient, side by side in one wide B.
//
// TF32 operands must have the pixels contiguous. So there A comes through registers, and spare
// warps transpose B in place.
#include "core/launch.cuh"
#include "core/tensor_map.h"
#include "ops/conv2d/wide/gradient_patch.cuh"
#include "ptx/wgmma.cuh"

namespace tno::conv2d::wide {
namespace {

struct Params {
  CUtensorMap input[kSplitPlanes];
  CUtensorMap gradient[kMaxPlanes];
  Partials partials;
  int64_t in_channels;
  Ready ready;
};

struct Barriers {
  Ring<kMaxPatchStages> ring;
  Barrier transposed[kMaxPatchStages];
};
static_assert(sizeof(Barriers) <= kBarrierBytes);

// Blocks take patches in turn, so that neighbours are read together. The cursor steps without
// dividing, since a lone thread must keep up with the tensor cores.
struct PatchCursor {
  int strip, band, image;

  __device__ __forceinline__ PatchCursor(int patch, const GradientTiling& tiling)
      : strip(patch % tiling.strips),
        band(patch / tiling.strips % tiling.bands),
        image(patch / tiling.strips / tiling.bands) {}

  __device__ __forceinline__ void advance(const PatchCursor& step, const GradientTiling& tiling) {
    strip += step.strip;
    band += step.band;
    image += step.image;
    if (strip >= tiling.strips) {
      strip -= tiling.strips;
      ++band;
    }
    if (band >= tiling.bands) {
      band -= tiling.bands;
      ++image;
    }
  }
};

template <class T, int Window, int Width, bool Split>
class Correlator {
 public:
  static constexpr int kLoaderWarp = Window * kWarpsPerGroup;
  static constexpr int kThreads = (Window + 1) * kGroupThreads;

  __device__ __forceinline__ explicit Correlator(const Params& p)
      : p_(p),
        tiling_(p.partials.tiling),
        stages_(dynamic_shared_memory()),
        barriers_(*reinterpret_cast<Barriers*>(stages_ + tiling_.stages * tiling_.stage_bytes)) {
    const int tile = static_cast<int>(blockIdx.x) % tiling_.tiles;
    split_ = static_cast<int>(blockIdx.x) / tiling_.tiles;
    in_block_ = tile % tiling_.in_blocks;
    out_block_ = tile / tiling_.in_blocks % tiling_.out_blocks;
    plane_ = tile / tiling_.in_blocks / tiling_.out_blocks;
    patches_ = ceil_div(tiling_.patches - split_, tiling_.splits);
  }

  __device__ __forceinline__ void run() {
    const int warp = warp_index();
    const bool sums_bias = p_.partials.bias != nullptr && in_block_ == 0;
    if (warp == kLoaderWarp) {
      if (lane_index() < kMaxPatchStages) {
        barriers_.transposed[lane_index()].init(Partials::kBiasWarps);
      }
      barriers_.ring.init(kLoaderWarp + (sums_bias && !kTf32 ? Partials::kBiasWarps : 0));
    }
    __syncthreads();

    // The partial sums are written only after data has arrived, so only the loader has to wait.
    if (warp < kLoaderWarp) {
      if constexpr (kShortOfRegisters) raise_register_limit<144>();
      multiply(warp);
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

  __device__ __forceinline__ unsigned char* stage(const RingCursor& at) const {
    return stages_ + at.slot * tiling_.stage_bytes;
  }

  __device__ __forceinline__ void load() {
    const CUtensorMap* gradient = &p_.gradient[plane_];
    const CUtensorMap* input = &p_.input[Split ? plane_ : 0];
    prefetch_tensor_map(input);
    prefetch_tensor_map(gradient);
    await_data(p_.ready);
    const int pad_top = p_.partials.stencil.pad_top[plane_];
    const int pad_left = p_.partials.stencil.pad_left[plane_];
    constexpr int kBoxChannels = kSliceBytes / sizeof(T);
    constexpr int kBoxes = kTileChannels / kBoxChannels;
    RingCursor at{tiling_.stages};
    PatchCursor patch(split_, tiling_);
    const PatchCursor step(tiling_.splits, tiling_);
    for (int i = 0; i < patches_; ++i, at.advance(), patch.advance(step, tiling_)) {
      const int column = patch.strip * kStripWidth;
      const int row = patch.band * tiling_.rows;
      const int image = patch.image;
      Barrier& filled = barriers_.ring.begin_fill(
          at, kBoxes * tiling_.input_box_bytes + tiling_.gradient_box_bytes);
      box_load(stage(at) + tiling_.gradient_offset(), gradient,
               {out_block_ * Width, column, row + pad_top - (Window - 1), image}, filled);
      for (int box = 0; box < kBoxes; ++box) {
        box_load(stage(at) + box * tiling_.input_box_stride(), input,
                 {in_block_ * kTileChannels + box * kBoxChannels, column - pad_left, row, image},
                 filled);
      }
    }
  }

  __device__ __forceinline__ void visit_gradient(int warp, bool sums_bias) {
    Patch visitor(plane_ == 0);
    RingCursor at{tiling_.stages};
    PatchCursor patch(split_, tiling_);
    const PatchCursor step(tiling_.splits, tiling_);
    for (int i = 0; i < patches_; ++i, at.advance(), patch.advance(step, tiling_)) {
      barriers_.ring.await_filled(at);
      visitor.visit(stage(at) + tiling_.gradient_offset(), tiling_.rows + Window - 1,
                    patch.band == 0 ? 0 : Window - 1, warp);
      if constexpr (kTf32) fence_async_proxy();
      __syncwarp();
      if constexpr (kTf32) {
        if (lane_index() == 0) barriers_.transposed[at.slot].arrive();
      } else {
        barriers_.ring.release(at.slot);
      }
    }
    if (!sums_bias) return;
    const int64_t term =
        (int64_t{split_} * p_.partials.stencil.planes + plane_) * Partials::kBiasWarps + warp;
    visitor.store_sums(p_.partials.bias + (term * tiling_.out_blocks + out_block_) * Width);
  }

  __device__ __forceinline__ void multiply_16_bit(float (&sums)[kN / 2], int warp) {
    const Descriptor<kSliceBytes> inputs(stages_ + warp / kWarpsPerGroup * kSliceBytes,
                                         kInputRowBytes);
    const Descriptor<Patch::kSwizzleBytes> gradients(stages_ + tiling_.gradient_offset(),
                                                     Patch::kRowBytes, Patch::kRowBytes);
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
                      (warp / kWarpsPerGroup + lane_index() % 4 * 2) * kSliceBytes +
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
      if (plane_ == 0) {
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

    if (in_block_ * kTileChannels + warp % kWarpsPerGroup * 16 >= p_.in_channels) return;
    // In register order, which coalesces; sum_partials sorts them out.
    const int64_t group = int64_t{blockIdx.x} * Window + warp / kWarpsPerGroup;
    float4* const to = reinterpret_cast<float4*>(p_.partials.weights) +
                       group * (kN / 8) * kGroupThreads +
                       Partials::place_of(static_cast<int>(threadIdx.x) % kGroupThreads);
#pragma unroll
    for (int i = 0; i < kN / 8; ++i) {
      to[i * kGroupThreads] =
          make_float4(sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]);
    }
  }

  const Params& p_;
  const GradientTiling& tiling_;
  unsigned char* stages_;
  Barriers& barriers_;
  int split_, in_block_, out_block_, plane_;
  int patches_;
};

template <class T, int Window, int Width, bool Split>
__global__ void __launch_bounds__(Correlator<T, Window, Width, Split>::kThreads, 1)
    correlate_patches(const __grid_constant__ Params p) {
#if TNO_HOPPER_PASS
  Correlator<T, Window, Width, Split>(p).run();
#endif
}

CUtensorMap map_patches(const View4& image, const Dims4& box, const BoxFormat& format) {
  return make_tensor_map(image.data, image.dtype,
                         {{image.size.c, 1, static_cast<int>(box.c)},
                          {image.size.w, image.stride.w, static_cast<int>(box.w)},
                          {image.size.h, image.stride.h, static_cast<int>(box.h)},
                          {image.size.n, image.stride.n, static_cast<int>(box.n)}},
                         format);
}

template <class T, int Window, int Width, bool Split = false>
void launch_correlator(Params& p, const View4& input, const View4& gradient,
                       const Context& context) {
  const GradientTiling& tiling = p.partials.tiling;
  const int planes = p.partials.stencil.planes;
  for (int plane = 0; plane < (Split ? planes : 1); ++plane) {
    p.input[plane] = map_patches(
        plane_of(input, plane, kSplitPlanes),
        {1, kSliceBytes / sizeof(T), tiling.rows, kStripWidth + Window - 1}, {kSliceBytes, !Split});
  }
  for (int plane = 0; plane < planes; ++plane) {
    // Not rounded on the way in: the bias gradient sums the exact values.
    p.gradient[plane] = map_patches(
        plane_of(gradient, plane, planes), {1, Width, tiling.rows + Window - 1, kStripWidth},
        {.swizzle_bytes = GradientPatch<T, Width>::kSwizzleBytes, .round_to_tf32 = false});
  }
  launch<correlate_patches<T, Window, Width, Split>>(
      context,
      {static_cast<unsigned>(tiling.tiles * tiling.splits),
       Correlator<T, Window, Width, Split>::kThreads, tiling.shared_bytes},
      p);
}

}  // namespace

GradientShape shape_of(const View4& input, const View4& gradient, const Stencil& stencil) {
  return {input.dtype, input.size, plane_of(gradient, 0, stencil.planes).size, stencil.window,
          stencil.planes};
}

Partials correlate(const View4& input, const View4& gradient, const Stencil& stencil,
                   bool with_bias, Ready ready, const Context& context) {
  const GradientTiling tiling =
      tile_weight_gradient(shape_of(input, gradient, stencil), context.gpu);
  const int64_t weight_count =
      int64_t{tiling.splits} * tiling.tiles * stencil.taps() * kTileChannels * tiling.width;
  const int64_t bias_count = int64_t{tiling.splits} * stencil.planes * Partials::kBiasWarps *
                             tiling.out_blocks * tiling.width;
  auto* const sums =
      static_cast<float*>(context.workspace->take((weight_count + bias_count) * sizeof(float)));

  Params p{};
  p.partials = {tiling, stencil, input.dtype == DType::kFloat32, sums,
                with_bias ? sums + weight_count : nullptr};
  p.in_channels = input.size.c;
  p.ready = ready;
  if (stencil.is_split()) {
    launch_correlator<float, 3, 32, true>(p, input, gradient, context);
    // To the final sum, the two planes are just twice as many splits.
    p.partials.stencil.planes = 1;
    p.partials.tiling.tiles /= kSplitPlanes;
    p.partials.tiling.splits *= kSplitPlanes;
    return p.partials;
  }
  with_element(input.dtype, [&](auto tag) {
    using T = decltype(tag);
    if (stencil.window == 2) return launch_correlator<T, 2, 64>(p, input, gradient, context);
    if (tiling.width == 32) return launch_correlator<T, 3, 32>(p, input, gradient, context);
    return launch_correlator<T, 3, 64>(p, input, gradient, context);
  });
  return p.partials;
}

}  // namespace tno::conv2d::wide
