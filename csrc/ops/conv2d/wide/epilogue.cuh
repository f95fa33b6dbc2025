// From a tile's sums to global memory: pool, activation, store, all within each thread.
//
// A thread holds two neighbouring channels of two neighbouring pixels in every line of the tile.
// Line i is row i / images of image i % images.
#pragma once

#include "core/activation.h"
#include "core/element.cuh"
#include "ops/conv2d/wide/tiling.h"

namespace tno::conv2d::wide {

struct Epilogue {
  View4 output;  // Its first plane.
  uint8_t* positions;
  Activation activation;
  bool pool;
  int images;  // In a tile: 1, 2 or 4.
};

// The first of a thread's values, in its plane and before any pool.
struct Corner {
  int plane, image, row, column, channel;
};

// Registers can only be indexed by constants, so each count of images gets its own code.
template <class Body>
__device__ __forceinline__ void with_images(int images, const Body& body) {
  if (images == 1) return body(std::integral_constant<int, 1>{});
  if (images == 2) return body(std::integral_constant<int, 2>{});
  return body(std::integral_constant<int, 4>{});
}

// Calls body(formula, line, pointer) for each of the lines that lie inside the output. Every fourth
// line is of the same image, so four pointers with a fixed step reach them all.
template <class T, int Lines, class Body>
__device__ __forceinline__ void for_each_line(const Epilogue& epilogue, const Corner& corner,
                                              const Body& body) {
  const View4& output = epilogue.output;
  if (corner.channel >= output.size.c || corner.column >= output.size.w) return;
  const int shift = epilogue.images / 2;  // Its logarithm.
  const int images_inside = static_cast<int>(output.size.n) - corner.image;
  const int lines_inside = min(static_cast<int>(output.size.h) - corner.row, Lines) << shift;
  const int64_t step = output.stride.h * (kMaxTileImages >> shift);
  T* const first = &output.at<T>(corner.image, corner.channel, corner.row, corner.column) +
                   output.offset(0, 0, corner.plane / 2, corner.plane % 2) / 2;
  with_formula(epilogue.activation, [&](auto formula) {
#pragma unroll
    for (int start = 0; start < kMaxTileImages; ++start) {
      const int image = start & (epilogue.images - 1);
      if (image >= images_inside) continue;
      T* pointer = first + output.offset(image, 0, start >> shift, 0);
#pragma unroll
      for (int line = start; line < Lines; line += kMaxTileImages, pointer += step) {
        if (line >= lines_inside) break;
        body(formula, line, pointer);
      }
    }
  });
}

// `winners` gets two bits for each line, in one word for each channel.
template <int Lines>
__device__ __forceinline__ void pool_lines(const float (&sums)[Lines * 8], int images_in_tile,
                                           float (&maxima)[Lines * 2], uint32_t (&winners)[2]) {
  with_images(images_in_tile, [&](auto images) {
#pragma unroll
    for (int line = 0; line < Lines / images * images; ++line) {
      const int upper = line / images * 2 * images + line % images;
#pragma unroll
      for (int channel = 0; channel < 2; ++channel) {
        float leader = sums[4 * upper + 2 * channel];
        uint32_t winner = 0;
#pragma unroll
        for (int cell = 1; cell < 4; ++cell) {
          const float candidate = sums[4 * (upper + cell / 2 * images) + 2 * channel + cell % 2];
          const bool leads = takes_pool_lead(candidate, leader);
          leader = leads ? candidate : leader;
          winner = leads ? static_cast<uint32_t>(cell) << 2 * line : winner;
        }
        maxima[2 * line + channel] = leader;
        winners[channel] |= winner;
      }
    }
  });
}

template <class T, int Pixels>
__device__ __forceinline__ void finish_tile(float (&sums)[Pixels / 2], const Epilogue& epilogue,
                                            Corner corner) {
  constexpr int kLines = Pixels / kStripWidth;
  const View4& output = epilogue.output;
  if (!epilogue.pool) {
    // The pairs that are stored together are two channels of a pixel or, in NCHW, the reverse.
    const bool planar = output.stride.c != 1;
    const bool second_inside = corner.column + 1 < output.size.w;
    const int64_t second = planar ? output.stride.c : output.stride.w;
    for_each_line<T, kLines>(epilogue, corner, [&](auto f, int line, T* to) {
      const float* four = sums + 4 * line;
      store_pair(to, f.value(four[0]), f.value(planar ? four[1] : four[2]));
      if (second_inside)
        store_pair(to + second, f.value(planar ? four[2] : four[1]), f.value(four[3]));
    });
    return;
  }

  // No activation decreases, so pooling first gives the same values for a quarter of the work.
  float maxima[kLines] = {};
  uint32_t winners[2] = {};
  pool_lines<kLines / 2>(sums, epilogue.images, maxima, winners);
  corner.row /= 2;
  corner.column /= 2;
  for_each_line<T, kLines / 2>(epilogue, corner, [&](auto f, int line, T* to) {
    store_pair(to, f.value(maxima[2 * line]), f.value(maxima[2 * line + 1]));
    if (epilogue.positions == nullptr) return;
    *reinterpret_cast<uint16_t*>(epilogue.positions + (to - static_cast<T*>(output.data))) =
        (winners[0] >> 2 * line & 3) | (winners[1] >> 2 * line & 3) << 8;
  });
}

}  // namespace tno::conv2d::wide
