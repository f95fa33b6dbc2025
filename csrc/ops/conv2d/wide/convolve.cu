// The wide forward pass and input gradient.
//
// Bottleneck: feeding the tensor cores. An implicit GEMM loads every pixel once per tap. Here a
// tile of pixels is loaded once, with its halo, and each tap is the same tile at another start
// address; the copy engine's zero fill is the padding. The pixels are wgmma's N, so that one
// instruction covers up to 256 of them however few the channels, and a pool window falls within a
// thread. Two warpgroups take tiles in turn: one stores while the other multiplies. Where a
// loaded pixel serves few taps, they work as a team on the same pixels instead, which halves those
// loads. stencil.h brings strides and dilation into this form.
#include "core/tensor_map.h"
#include "ops/conv2d/layouts.h"
#include "ops/conv2d/wide/box_store.cuh"
#include "ops/conv2d/wide/tile_loads.cuh"

namespace tno::conv2d::wide {
namespace {

constexpr int kGroups = 2;
constexpr int kPixelWarp = kGroups * kWarpsPerGroup;
constexpr int kWeightWarp = kPixelWarp + 1;
constexpr int kRelayWarp = kPixelWarp + 2;
constexpr int kThreads = (kRelayWarp + 1) * kWarpThreads;
constexpr int kFirstTurnBarrier = 1;
constexpr int kFirstStoreBarrier = kFirstTurnBarrier + kGroups;

__device__ __forceinline__ Target target_of(const ConvolveParams& p, const Corner& corner) {
  const auto [y, x] = phases_of(p, corner);
  const int shift = p.epilogue.pool ? 1 : 0;
  const Dims4& stride = p.epilogue.stride;
  return {corner.image * stride.n + (corner.group * p.channels + corner.channel) * stride.c +
              (corner.row >> shift) * stride.h + y.first_target * p.row_stride +
              (corner.column >> shift) * stride.w + x.first_target * p.column_stride,
          p.images - corner.image, p.channels - corner.channel, (y.count - corner.row) >> shift,
          (x.count - corner.column) >> shift};
}

template <class T, int Pixels, bool Split>
__device__ __forceinline__ void compute_tiles(const ConvolveParams& p, Shared shared, int warp) {
  const int group = warp / kWarpsPerGroup;
  const bool in_turns = p.tiling.team == 1;
  const int member = in_turns ? 0 : group;
  shared.weights += member * (p.tiling.weight_stage_bytes / 2);
  TileProducts<Pixels> products(p.tiling, p.stencil, shared);
  // A block often keeps its channels, and a load would delay each of its tiles.
  float bias[2] = {};
  int bias_channel = -1;
  // See map_weights.
  const bool boxes = sizeof(T) == 2 && p.tiling.stores_boxes;
  const int quad_channels = boxes ? 1 : 2, second_channel = boxes ? 8 : 1;

  const auto tiles = static_cast<unsigned>(p.tiling.tiles);
  for (unsigned tile = blockIdx.x + (group - member) * gridDim.x; tile < tiles;
       tile += (in_turns ? kGroups : 1) * gridDim.x) {
    const Corner tile_corner = locate(p, tile);
    Corner corner = tile_corner;
    const int warp_channel = corner.channel + member * kTileChannels + warp % kWarpsPerGroup * 16;
    corner.channel = warp_channel + lane_index() / 4 * quad_channels;
    corner.column += lane_index() % 4 * 2;

    const int channel = corner.group * p.channels + corner.channel;
    // Of blocks that share a tile, the first carries the bias.
    const bool has_bias = p.bias.present() && (Pixels > kMaxSharedTile || blockIdx.y == 0);
    if (has_bias && bias_channel < 0) await_previous_kernel();
    if (has_bias && channel != bias_channel) {
      bias_channel = corner.channel < p.channels ? channel : INT32_MAX;
      for (int i = 0; i < 2; ++i) {
        if (corner.channel + i * second_channel >= p.channels) break;
        bias[i] = static_cast<float>(
            static_cast<T>(load_any(p.bias, (channel + i * second_channel) * p.bias.stride.c)));
      }
    }
    float sums[Pixels / 2];
#pragma unroll
    for (int i = 0; i < Pixels / 2; ++i) sums[i] = bias[i / 2 % 2];
    pin_registers(sums);

    if (in_turns && tile != blockIdx.x) {
      products.skip(phases_of(p, p.digits.rotates ? locate(p, tile - gridDim.x) : corner),
                    Split ? kSplitPlanes : 1);
      named_barrier_sync(kFirstTurnBarrier + group, kGroups * kGroupThreads);
    }
    const auto hand_over = [&] {
      if (!in_turns || tile + gridDim.x >= tiles) return;
      named_barrier_arrive(kFirstTurnBarrier + 1 - group, kGroups * kGroupThreads);
    };
    if constexpr (Split) {
      products.accumulate_split(sums, phases_of(p, corner), hand_over);
    } else if (sizeof(T) == 2 && p.transposed_weights) {
      products.template accumulate<T, sizeof(T) == 2 ? Major::kMN : Major::kK>(
          sums, phases_of(p, corner), hand_over);
    } else {
      products.template accumulate<T>(sums, phases_of(p, corner), hand_over);
    }
    if constexpr (Pixels <= kMaxSharedTile) {
      if (p.tiling.parts > 1 &&
          !join_parts(sums, p.join, tile * p.tiling.team + member, shared.rings.is_last[group],
                      kFirstStoreBarrier + group)) {
        return;
      }
    }
    if constexpr (sizeof(T) == 2) {
      if (boxes) {
        const auto [y, x] = phases_of(p, corner);
        const int stage = products.last_pixels();
        store_box<T, Pixels>(
            sums, p.epilogue.activation,
            warp_channel < p.channels ? min(y.count - corner.row, Pixels) * p.tiling.images : 0,
            shared.pixels + stage * p.tiling.pixel_stage_bytes, p.output,
            {tile_corner.channel, tile_corner.column * p.stencil.x.target_step + x.first_target,
             corner.image, corner.row * p.stencil.y.target_step + y.first_target, corner.group},
            warp % kWarpsPerGroup, kFirstStoreBarrier + group);
        shared.rings.pixels.release(stage);
        continue;
      }
    }
    finish_tile<T, Pixels>(sums, p.epilogue, target_of(p, corner));
  }
}

template <class T, int Pixels, bool Split = false>
__global__ void __launch_bounds__(kThreads, 1)
    convolve_tiles(const __grid_constant__ ConvolveParams p) {
#if TNO_HOPPER_PASS
  unsigned char* const pixels = dynamic_shared_memory();
  unsigned char* const weights = pixels + p.tiling.pixel_stages * p.tiling.pixel_stage_bytes;
  const Shared shared{
      pixels, weights,
      *reinterpret_cast<Rings*>(weights + p.tiling.weight_stages * p.tiling.weight_stage_bytes)};
  const int warp = warp_index();
  if (warp == kPixelWarp) shared.rings.pixels.init(p.tiling.team * kWarpsPerGroup);
  if (warp == kWeightWarp) shared.rings.weights.init(p.tiling.team * kWarpsPerGroup);
  __syncthreads();

  if (warp < kPixelWarp) {
    compute_tiles<T, Pixels, Split>(p, shared, warp);
  } else if (warp == kRelayWarp) {
    if (p.tiling.stores_boxes && lane_index() == 0) prefetch_tensor_map(&p.output);
    await_previous_kernel();
    release_next_kernel();
  } else if (lane_index() == 0) {
    constexpr int kPlanes = Split ? kSplitPlanes : 1;
    if (warp == kPixelWarp) load_pixels<T, kPlanes>(p, shared);
    if (warp == kWeightWarp) load_weights<T, kPlanes>(p, shared);
  }
#endif
}

// The box is [row][image][column][channel], so that all lines of a tile are equally far apart.
CUtensorMap map_pixels(const View4& image, const Filter& filter, const ConvolveTiling& tiling,
                       const Steps& window, const Steps& step) {
  const int64_t channels = image.size.c / filter.groups;
  return make_tensor_map(image.data, image.dtype,
                         {{channels, 1, kSliceBytes / size_of(image.dtype)},
                          {image.size.w, image.stride.w, kStripWidth + window.x - 1, step.x},
                          {image.size.n, image.stride.n, tiling.images},
                          {image.size.h, image.stride.h, tiling.rows + window.y - 1, step.y},
                          {filter.groups, channels, 1}},
                         {kSliceBytes, !filter.split});
}

// A thread gets rows i and i + 8 of each 16. Unless the tiling stores boxes, the box deals channels
// 2 i and 2 i + 1 to those rows, so that the thread can store them as a pair.
CUtensorMap map_weights(const Convolution& job, const ConvolveTiling& tiling, int group_rows) {
  const TapMatrices& weights = job.weights;
  const Filter& filter = job.filter;
  const DType dtype = job.input.dtype;
  const BoxAxis columns{weights.columns, 1, kSliceBytes / size_of(dtype)};
  const BoxAxis taps{filter.planes() * filter.taps(), weights.tap_stride, 1};
  const int64_t stride = weights.row_stride;
  if (weights.transposed) {
    const int64_t rows = job.input.size.c / filter.groups;
    return make_tensor_map(weights.data, dtype,
                           {columns,
                            {1, stride, 1},
                            {rows, stride, columns.box},
                            {filter.groups, rows * stride, 1},
                            taps},
                           {kSliceBytes});
  }
  constexpr int kRows = TapMatrices::kRowMultiple;
  const bool deals = !tiling.stores_boxes;
  return make_tensor_map(
      weights.data, dtype,
      {columns,
       {kRows / 2, deals ? 2 * stride : stride, kRows / 2},
       {2, deals ? stride : kRows / 2 * stride, 2},
       {filter.groups * group_rows / kRows, kRows * stride, kTileChannels / kRows},
       taps},
      {kSliceBytes, !filter.split});
}

Digits digits_of(const ConvolveTiling& tiling, const Stencil& stencil, int groups) {
  const int weight_sets = tiling.channel_blocks * groups * stencil.phases();
  return {Divisor(tiling.channel_blocks),
          Divisor(groups),
          Divisor(stencil.phases()),
          Divisor(tiling.strips),
          Divisor(tiling.bands),
          Divisor(stencil.x.phases),
          Divisor(std::max(tiling.blocks / weight_sets, 1)),
          !stencil.is_even()};
}

Epilogue epilogue_of(const Convolution& job, const ConvolveParams& p) {
  const View4& output = job.output;
  Epilogue epilogue{output.data,    output.stride, Pairs::kNone,   job.positions,
                    job.activation, job.pool,      p.tiling.images};
  epilogue.stride.h *= p.stencil.y.target_step;
  epilogue.stride.w *= p.stencil.x.target_step;
  if (has_pixel_pairs(output) && p.stencil.x.target_step == 1) epilogue.pairs = Pairs::kPixels;
  if (job.pads_channels || has_channel_pairs(output)) epilogue.pairs = Pairs::kChannels;
  return epilogue;
}

}  // namespace

ConvolveShape shape_of(const Convolution& job) {
  const int groups = job.filter.groups, scale = job.pool ? 2 : 1;
  const Dims4& size = job.output.size;
  return {job.input.dtype,
          {size.n, size.c / groups, size.h * scale, size.w * scale},
          job.input.size.c / groups,
          job.filter,
          job.direction,
          job.pool,
          has_aligned_pixels(job.output) && size.c % kWideMultiple == 0};
}

void convolve(const Convolution& job, const ConvolveTiling& tiling, const Context& context) {
  const ConvolveShape sizes = shape_of(job);
  const Filter& filter = job.filter;
  const Stencil stencil = sizes.stencil(tiling.spread);
  ConvolveParams p{
      .tiling = tiling, .digits = digits_of(tiling, stencil, filter.groups), .stencil = stencil};
  p.epilogue = epilogue_of(job, p);
  p.bias = job.bias;
  p.images = static_cast<int>(sizes.output.n);
  p.channels = static_cast<int>(sizes.output.c);
  p.row_stride = job.output.stride.h;
  p.column_stride = job.output.stride.w;
  p.weight_rows = round_up(p.channels, TapMatrices::kRowMultiple);
  p.taps_across = filter.x.taps;
  p.taps = filter.taps();
  p.input_ready = job.input_ready;
  p.weights_ready = job.weights_ready;
  const auto& [y, x] = stencil;
  for (int plane = 0; plane < filter.planes(); ++plane) {
    p.input[plane] = map_pixels(plane_of(job.input, plane), filter, tiling, {y.window, x.window},
                                {y.source_step, x.source_step});
  }
  if (tiling.stores_boxes) {
    p.output = map_pixels(job.output, filter, tiling, {1, 1}, {y.target_step, x.target_step});
  }
  p.weights = map_weights(job, tiling, p.weight_rows);
  p.transposed_weights = job.weights.transposed;

  if (tiling.parts > 1) {
    const size_t sums =
        size_t{kTileChannels} * tiling.pixels * tiling.team * tiling.tiles * tiling.parts;
    p.join = {static_cast<float4*>(context.workspace->take(sums * sizeof(float))),
              take_counters(kMaxJoins, context)};
  }

  const LaunchShape shape{dim3(tiling.blocks, tiling.parts), kThreads, p.tiling.shared_bytes};
  if (filter.split) {
    if (p.tiling.pixels == 128) return launch<convolve_tiles<float, 128, true>>(context, shape, p);
    return launch<convolve_tiles<float, 64, true>>(context, shape, p);
  }
  with_element(sizes.dtype, [&](auto tag) {
    using T = decltype(tag);
    switch (p.tiling.pixels) {
      case 256:
        return launch<convolve_tiles<T, 256>>(context, shape, p);
      case 224:
        return launch<convolve_tiles<T, 224>>(context, shape, p);
      case 128:
        return launch<convolve_tiles<T, 128>>(context, shape, p);
      default:
        return launch<convolve_tiles<T, 64>>(context, shape, p);
    }
  });
}

}  // namespace tno::conv2d::wide
