// The wide forward pass and input gradient.
//
// Bottleneck: feeding the tensor cores. An implicit GEMM loads every pixel once per tap. Here a
// tile of pixels is loaded once, with its halo, and each tap is the same tile at another start
// address; the copy engine's zero fill is the padding. The pixels are wgmma's N, so that one
// instruction covers up to 256 of them however few the channels, and a pool window falls within a
// thread. Two warpgroups take tiles in turn: one stores while the other multiplies.
#include "core/launch.cuh"
#include "core/tensor_map.h"
#include "ops/conv2d/wide/epilogue.cuh"
#include "ops/conv2d/wide/kernels.h"
#include "ops/conv2d/wide/products.cuh"

namespace tno::conv2d::wide {
namespace {

constexpr int kGroups = 2;
constexpr int kPixelWarp = kGroups * kWarpsPerGroup;
constexpr int kWeightWarp = kPixelWarp + 1;
constexpr int kRelayWarp = kPixelWarp + 2;
constexpr int kThreads = (kRelayWarp + 1) * kWarpThreads;
constexpr int kFirstTurnBarrier = 1;

struct Params {
  CUtensorMap input[kMaxPlanes];
  CUtensorMap weights;
  ConvolveTiling tiling;
  Stencil stencil;
  int input_planes, output_planes;
  View4 bias;
  Epilogue epilogue;
  Ready input_ready, weights_ready;
};

// Channels vary fastest, so that the blocks that read the same pixels do so at the same time.
__device__ __forceinline__ Corner locate(const Params& p, unsigned tile) {
  const auto take = [&](unsigned count) {
    const unsigned digit = tile % count;
    tile /= count;
    return static_cast<int>(digit);
  };
  Corner corner{};
  corner.channel = take(p.tiling.channel_blocks) * kTileChannels;
  corner.plane = take(p.output_planes);
  corner.column = take(p.tiling.strips) * kStripWidth;
  corner.row = take(p.tiling.bands) * p.tiling.rows;
  corner.image = static_cast<int>(tile) * p.tiling.images;
  return corner;
}

// Calls body(corner, input plane, first input channel) in the order in which slices are multiplied.
template <class T, class Body>
__device__ __forceinline__ void for_each_slice(const Params& p, unsigned tiles, const Body& body) {
  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Corner corner = locate(p, tile);
    for (int plane = 0; plane < p.input_planes; ++plane) {
      for (int slice = 0; slice < p.tiling.slices; ++slice) {
        body(corner, plane, slice * static_cast<int>(kSliceBytes / sizeof(T)));
      }
    }
  }
}

template <class T>
__device__ __forceinline__ void load_pixels(const Params& p, const Shared& shared) {
  prefetch_tensor_map(&p.input[0]);
  await_data(p.input_ready);
  RingCursor at{p.tiling.pixel_stages};
  bool first = true;
  for_each_slice<T>(p, p.tiling.tiles, [&](const Corner& corner, int input_plane, int channel) {
    const int plane = corner.plane + input_plane;
    box_load(shared.pixels + at.slot * p.tiling.pixel_stage_bytes, &p.input[input_plane],
             {channel, corner.column - p.stencil.pad_left[plane], corner.image,
              corner.row - p.stencil.pad_top[plane]},
             shared.rings.pixels.begin_fill(at, p.tiling.pixel_box_bytes));
    // Loads are served in order: the first weights must not queue behind a whole ring of pixels.
    if (first) shared.rings.pixels.await_filled(at);
    first = false;
    at.advance();
  });
}

template <class T>
__device__ __forceinline__ void load_weights(const Params& p, const Shared& shared) {
  prefetch_tensor_map(&p.weights);
  await_data(p.weights_ready);
  RingCursor at{p.tiling.weight_stages};
  const int window = p.stencil.window;
  const int stage_bytes = p.tiling.weight_stage_bytes;
  const int tiles = p.tiling.weights_stay ? p.tiling.blocks : p.tiling.tiles;
  for_each_slice<T>(p, tiles, [&](const Corner& corner, int input_plane, int channel) {
    for (int row = 0; row < window; ++row, at.advance()) {
      box_load(shared.weights + at.slot * stage_bytes, &p.weights,
               {channel, 0, 0, corner.channel / TapMatrices::kRowMultiple,
                ((corner.plane + input_plane) * window + row) * window},
               shared.rings.weights.begin_fill(at, stage_bytes));
    }
  });
}

template <class T, int Pixels, bool Split>
__device__ __forceinline__ void compute_tiles(const Params& p, const Shared& shared, int warp) {
  const int group = warp / kWarpsPerGroup;
  TileProducts<Pixels> products(p.tiling, p.stencil.window, shared);
  if (p.bias.present()) await_previous_kernel();

  const auto tiles = static_cast<unsigned>(p.tiling.tiles);
  for (unsigned tile = blockIdx.x + group * gridDim.x; tile < tiles; tile += kGroups * gridDim.x) {
    Corner corner = locate(p, tile);
    corner.channel += warp % kWarpsPerGroup * 16 + lane_index() / 4 * 2;
    corner.column += lane_index() % 4 * 2;

    float bias[2] = {};
    if (p.bias.present() && corner.channel < p.bias.size.c) {
      for (int i = 0; i < 2; ++i) {
        const float value = load_any(p.bias, (corner.channel + i) * p.bias.stride.c);
        bias[i] = static_cast<float>(static_cast<T>(value));
      }
    }
    float sums[Pixels / 2];
#pragma unroll
    for (int i = 0; i < Pixels / 2; ++i) sums[i] = bias[i / 2 % 2];
    pin_registers(sums);

    if (tile != blockIdx.x) {
      products.skip(p.input_planes);
      named_barrier_sync(kFirstTurnBarrier + group, kGroups * kGroupThreads);
    }
    const auto hand_over = [&] {
      if (tile + gridDim.x >= tiles) return;
      named_barrier_arrive(kFirstTurnBarrier + 1 - group, kGroups * kGroupThreads);
    };
    if constexpr (Split) {
      products.accumulate_split(sums, hand_over);
    } else {
      products.template accumulate<T>(sums, p.input_planes, hand_over);
    }
    finish_tile<T, Pixels>(sums, p.epilogue, corner);
  }
}

template <class T, int Pixels, bool Split = false>
__global__ void __launch_bounds__(kThreads, 1) convolve_tiles(const __grid_constant__ Params p) {
#if TNO_HOPPER_PASS
  unsigned char* const pixels = dynamic_shared_memory();
  unsigned char* const weights = pixels + p.tiling.pixel_stages * p.tiling.pixel_stage_bytes;
  const Shared shared{
      pixels, weights,
      *reinterpret_cast<Rings*>(weights + p.tiling.weight_stages * p.tiling.weight_stage_bytes)};
  const int warp = warp_index();
  if (warp == kPixelWarp) shared.rings.pixels.init(kWarpsPerGroup);
  if (warp == kWeightWarp) shared.rings.weights.init(kWarpsPerGroup);
  __syncthreads();

  if (warp < kPixelWarp) {
    compute_tiles<T, Pixels, Split>(p, shared, warp);
  } else if (warp == kRelayWarp) {
    await_previous_kernel();
    release_next_kernel();
  } else if (lane_index() == 0) {
    if (warp == kPixelWarp) load_pixels<T>(p, shared);
    if (warp == kWeightWarp) load_weights<T>(p, shared);
  }
#endif
}

// The box is [row][image][column][channel], so that all lines of a tile are equally far apart.
CUtensorMap map_pixels(const View4& image, const ConvolveTiling& tiling, const Stencil& stencil) {
  const int window = stencil.window;
  return make_tensor_map(image.data, image.dtype,
                         {{image.size.c, 1, kSliceBytes / size_of(image.dtype)},
                          {image.size.w, image.stride.w, kStripWidth + window - 1},
                          {image.size.n, image.stride.n, tiling.images},
                          {image.size.h, image.stride.h, tiling.rows + window - 1}},
                         {kSliceBytes, !stencil.is_split()});
}

// A thread gets rows i and i + 8 of each 16. The box deals channels 2 i and 2 i + 1 to those rows,
// so that the thread can store them as a pair.
CUtensorMap map_weights(const Convolution& job) {
  const TapMatrices& weights = job.weights;
  constexpr int kRows = TapMatrices::kRowMultiple;
  return make_tensor_map(
      weights.data, job.input.dtype,
      {{job.input.size.c, 1, kSliceBytes / size_of(job.input.dtype)},
       {kRows / 2, 2 * weights.row_stride, kRows / 2},
       {2, weights.row_stride, 2},
       {ceil_div(job.output.size.c, kRows), kRows * weights.row_stride, kTileChannels / kRows},
       {int64_t{job.stencil.planes} * job.stencil.taps(), weights.tap_stride, job.stencil.window}},
      {kSliceBytes, !job.stencil.is_split()});
}

}  // namespace

ConvolveShape shape_of(const Convolution& job) {
  const Stencil& stencil = job.stencil;
  const int input_planes =
      job.direction == Direction::kBackward || stencil.is_split() ? stencil.planes : 1;
  const int output_planes = stencil.planes / input_planes;
  Dims4 computed = plane_of(job.output, 0, output_planes).size;
  computed.h *= job.pool ? 2 : 1;
  computed.w *= job.pool ? 2 : 1;
  return {job.input.dtype, computed,      job.input.size.c, stencil.window,
          input_planes,    output_planes, job.pool};
}

void convolve(const Convolution& job, const Context& context) {
  const ConvolveShape sizes = shape_of(job);
  Params p{};
  p.stencil = job.stencil;
  p.input_planes = sizes.input_planes;
  p.output_planes = sizes.output_planes;
  p.tiling = tile_convolution(sizes, context.gpu);
  for (int plane = 0; plane < p.input_planes; ++plane) {
    p.input[plane] = map_pixels(plane_of(job.input, plane, p.input_planes), p.tiling, job.stencil);
  }
  p.weights = map_weights(job);
  p.bias = job.bias;
  p.epilogue = {plane_of(job.output, 0, p.output_planes), job.positions, job.activation, job.pool,
                p.tiling.images};
  p.input_ready = job.input_ready;
  p.weights_ready = job.weights_ready;

  const LaunchShape shape{static_cast<unsigned>(p.tiling.blocks), kThreads, p.tiling.shared_bytes};
  if (job.stencil.is_split()) {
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
