// A 1x1 kernel on NCHW is a plain matrix product, which reads the image as it lies: a step takes a
// run of pixels from each of its channels' planes.
#pragma once

#include "ops/conv2d/portable/results.cuh"

namespace tno::conv2d::portable {

// A thread copies the same piece of the run for several channels.
template <class Tile>
class PlaneGather {
  using T = typename Tile::Element;
  static constexpr int kPerChunk = Vector<T>::kSize, kStepChannels = kDepthBytes / sizeof(T);
  static constexpr int kRunChunks = kRows / kPerChunk;

 public:
  __device__ __forceinline__ PlaneGather(const ConvolveParams& p, const ConvolveBlock& block)
      : p_(p), share_(share_of(p, ceil_div(p.weights.per_group, kChunksPerLine))) {
    const View4& image = p.planes.image;
    const uint32_t own = threadIdx.x * p.planes.piece;
    pixel_ = static_cast<int>(own % kRows);
    channel_ = static_cast<int>(own / kRows);
    const Place at = p.pixels.place(block.first_pixel + pixel_);
    source_ = &image.at<T>(at.image, block.group * p.planes.channels + channel_,
                           at.y * p.sweeps.y.advance, at.x * p.sweeps.x.advance);
    channels_ = block.first_pixel + pixel_ < p.pixels.size ? p.planes.channels - channel_ : 0;
    const int line = static_cast<int>(threadIdx.x / kChunksPerLine);
    weight_ = (block.group * p.columns + block.first_column + line) * p.weights.per_group;
    columns_left_ = p.columns - block.first_column - line;
  }

  __device__ __forceinline__ int steps() const { return share_.count; }

  __device__ __forceinline__ void operator()(unsigned char* stage, int step) const {
    step += share_.first;
    with_piece<T>(p_.planes.piece,
                  [&](auto piece) { copy_pixels<piece()>(stage, step * kStepChannels); });
    const int own = static_cast<int>(threadIdx.x % kChunksPerLine), pitch = p_.weights.per_group;
    const int chunk = step * kChunksPerLine + own;
    stage += Tile::kRowBytes +
             swizzled<kChunksPerLine>(static_cast<int>(threadIdx.x / kChunksPerLine), own);
    // Every block reads the same weights, and a few lines of L2 cannot serve them all.
#pragma unroll
    for (int line = 0; line < Tile::kColumns; line += kLinesPerPass) {
      copy_async<kVectorBytes, true>(stage + line * kDepthBytes,
                                     chunk_at(p_.weights.data, weight_ + line * pitch + chunk),
                                     (chunk < pitch) & (line < columns_left_));
    }
  }

 private:
  // The threads cover `Piece` channels at a time.
  template <int Piece>
  __device__ __forceinline__ void copy_pixels(unsigned char* stage, int first_channel) const {
    const int64_t stride = p_.planes.image.stride.c;
    const T* from = source_ + first_channel * stride;
    stage += pixel_ % kPerChunk * sizeof(T);
#pragma unroll 8
    for (int line = 0; line < kStepChannels; line += Piece, from += Piece * stride) {
      copy_async<Piece * sizeof(T)>(
          stage + turned_at<T, kRunChunks>(channel_ + line, pixel_ / kPerChunk), from,
          first_channel + line < channels_);
    }
  }

  const ConvolveParams& p_;
  StepShare share_;
  const T* source_;
  int pixel_, channel_, channels_, columns_left_;
  uint32_t weight_;
};

// Finished results on their way to NCHW. They turn as they enter shared memory, so that runs of
// pixels leave it in vectors.
template <class Tile>
struct PlaneResults {
  using T = typename Tile::Element;

  T planes[Tile::kColumns][kRows + Vector<T>::kSize];  // The gap spreads a warp over the banks.
  float bias[Tile::kColumns];

  // A lane's first result is at `row` and `column`, and its second row `half_step` further.
  __device__ __forceinline__ void put(const Sums<Tile>& sums, int row, int half_step, int column) {
    float biases[2 * Tile::kAcross][2];
#pragma unroll
    for (int i = 0; i < 4 * Tile::kAcross; ++i)
      biases[i / 2][i % 2] = bias[column + i / 2 * 8 + i % 2];
    sums.for_each_product([&](int m, int n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        planes[column + 8 * n + i % 2][row + 16 * m + i / 2 * half_step] =
            static_cast<T>(sums.at(m, n, i) + biases[n][i % 2]);
      }
    });
  }

  __device__ __forceinline__ void store(const ConvolveParams& p, const ConvolveBlock& block) const {
    const int columns = min(p.columns - block.first_column, Tile::kColumns);
    with_piece<T>(p.piece, [&](auto piece) {
      constexpr int kPiece = piece();  // Also how many planes the threads cover at a time.
      const uint32_t own = threadIdx.x * kPiece, row = own % kRows;
      if (block.first_pixel + row >= p.pixels.size) return;
      auto column = static_cast<int>(own / kRows);
      T* to = p.pixels.pixel_in<T>(p.target, block.first_pixel + row) +
              (block.group * p.columns + block.first_column + column) * p.target.stride.c;
#pragma unroll 4
      for (; column < columns; column += kPiece, to += kPiece * p.target.stride.c) {
        Pack<T, kPiece> run;
        run.load(planes[column] + row);
        run.store(to);
      }
    });
  }
};

}  // namespace tno::conv2d::portable
