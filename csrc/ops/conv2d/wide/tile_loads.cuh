// The order of a wide convolution's tiles, and the two threads that load their pixels and weights.
#pragma once

#include "core/divisor.h"
#include "core/launch.cuh"
#include "ops/conv2d/wide/epilogue.cuh"
#include "ops/conv2d/wide/join.cuh"
#include "ops/conv2d/wide/kernels.h"
#include "ops/conv2d/wide/products.cuh"

namespace tno::conv2d::wide {

// The digits of a tile's number. Channels vary fastest, so that the blocks that read the same
// pixels do so at the same time.
struct Digits {
  Divisor channel_blocks, groups, phases, strips, bands;
  Divisor phases_across;
  // Phases may differ in their work. Then they rotate after this many places, so that each block
  // gets all of them in turn.
  Divisor places_at_once;
  bool rotates;
};

struct ConvolveParams {
  CUtensorMap input[kSplitPlanes];
  CUtensorMap weights, output;
  ConvolveTiling tiling;
  Digits digits;
  Epilogue epilogue;
  Join join;
  View4 bias;
  int images, channels;  // Of the output, and of one group.
  int64_t row_stride, column_stride;
  int weight_rows, taps_across, taps;
  bool transposed_weights;
  Ready input_ready, weights_ready;
  Stencil stencil;
};

// A tile's first channel within its group, and its first row and column within its phases.
struct Corner {
  int channel, group, phase_y, phase_x, column, row, image;
};

__device__ __forceinline__ Corner locate(const ConvolveParams& p, uint32_t tile) {
  const Digits& digits = p.digits;
  Corner corner{};
  corner.channel = digits.channel_blocks.split(tile) * p.tiling.team * kTileChannels;
  corner.group = digits.groups.split(tile);
  uint32_t phase = digits.phases.split(tile);
  if (digits.rotates) {
    uint32_t turned = tile;
    digits.places_at_once.split(turned);
    turned += phase;
    phase = digits.phases.split(turned);
  }
  corner.phase_x = digits.phases_across.split(phase);
  corner.phase_y = phase;
  corner.column = digits.strips.split(tile) * kStripWidth;
  corner.row = digits.bands.split(tile) * p.tiling.rows;
  corner.image = tile * p.tiling.images;
  return corner;
}

__device__ __forceinline__ Phases phases_of(const ConvolveParams& p, const Corner& corner) {
  return {p.stencil.y.phase[corner.phase_y], p.stencil.x.phase[corner.phase_x]};
}

// Calls body(corner, plane, run down, run across, first input channel) in the order in which slices
// are multiplied.
template <class T, int Planes, class Body>
__device__ __forceinline__ void for_each_slice(const ConvolveParams& p, unsigned tiles,
                                               const Body& body) {
  const int first_slice = static_cast<int>(blockIdx.y) * p.tiling.slices;
  for (unsigned tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const Corner corner = locate(p, tile);
    const auto [y, x] = phases_of(p, corner);
#pragma unroll 1
    for (int plane = 0; plane < Planes; ++plane) {
      for (int i = 0; i < y.runs; ++i) {
        for (int j = 0; j < x.runs; ++j) {
          const Run down = p.stencil.y.run[y.first_run + i];
          const Run across = p.stencil.x.run[x.first_run + j];
#pragma unroll 1
          for (int slice = 0; slice < p.tiling.slices; ++slice) {
            body(corner, plane, down, across,
                 (first_slice + slice) * static_cast<int>(kSliceBytes / sizeof(T)));
          }
        }
      }
    }
  }
}

template <class T, int Planes>
__device__ __forceinline__ void load_pixels(const ConvolveParams& p, const Shared& shared) {
  prefetch_tensor_map(&p.input[0]);
  RingCursor at{p.tiling.pixel_stages};
  bool first = true;
  const auto load = [&](const Corner& corner, int plane, const Run& down, const Run& across,
                        int channel) {
    if (first) await_data(p.input_ready);  // Not before: the parameters are fetched meanwhile.
    box_load(shared.pixels + at.slot * p.tiling.pixel_stage_bytes, &p.input[plane],
             {channel, corner.column * p.stencil.x.source_step + across.origin, corner.image,
              corner.row * p.stencil.y.source_step + down.origin, corner.group},
             shared.rings.pixels.begin_fill(at, p.tiling.pixel_box_bytes));
    // Loads are served in order: the first weights must not queue behind a whole ring of pixels.
    if (first) shared.rings.pixels.await_filled(at);
    first = false;
    at.advance();
  };
  for_each_slice<T, Planes>(p, p.tiling.tiles, load);
}

template <class T, int Planes>
__device__ __forceinline__ void load_weights(const ConvolveParams& p, const Shared& shared) {
  prefetch_tensor_map(&p.weights);
  bool first_load = true;
  RingCursor at{p.tiling.weight_stages};
  const int team = p.tiling.team, stage_bytes = p.tiling.weight_stage_bytes;
  const auto load_stage = [&](const int32_t (&box)[3], int first_tap, int taps) {
    if (first_load) await_data(p.weights_ready);
    first_load = false;
    Barrier& filled = shared.rings.weights.begin_fill(at, team * taps * kTapBytes);
    const auto load_taps = [&](int member) {
#pragma unroll
      for (int tap = 0; tap < kStageTaps; ++tap) {
        if (tap >= taps) break;
        box_load(
            shared.weights + at.slot * stage_bytes + member * (stage_bytes / 2) + tap * kTapBytes,
            &p.weights,
            {box[0], 0, box[1], box[2] + member * (kTileChannels / TapMatrices::kRowMultiple),
             first_tap + tap * p.stencil.x.tap_step},
            filled);
      }
    };
    load_taps(0);
    if (team > 1) load_taps(1);
    at.advance();
  };
  const auto load = [&](const Corner& corner, int plane, const Run& down, const Run& across,
                        int channel) {
    const int matrix_row = corner.group * p.weight_rows + corner.channel;
    const bool transposed = p.transposed_weights;
    const int32_t box[3] = {transposed ? corner.channel : channel, transposed ? channel : 0,
                            transposed ? corner.group : matrix_row / TapMatrices::kRowMultiple};
#pragma unroll 1
    for (int row = 0; row < down.taps; ++row) {
      const int first = plane * p.taps + across.first_tap +
                        (down.first_tap + row * p.stencil.y.tap_step) * p.taps_across;
#pragma unroll 1
      for (int column = 0; column < across.taps; column += kStageTaps) {
        load_stage(box, first + column * p.stencil.x.tap_step,
                   min(across.taps - column, kStageTaps));
      }
    }
  };
  for_each_slice<T, Planes>(p, p.tiling.weights_stay ? p.tiling.blocks : p.tiling.tiles, load);
}

}  // namespace tno::conv2d::wide
