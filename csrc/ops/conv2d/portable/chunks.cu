// Converts an image or a weight to whole chunks of channels.
//
// Bottleneck: memory, with reads and writes that may run along different axes. A thread writes one
// whole chunk. A few neighbours fill a sector between them, and the rest follow the source's order.
#include <algorithm>
#include <array>

#include "core/for_each.cuh"
#include "core/pack.cuh"
#include "ops/conv2d/portable/kernels.h"
#include "ops/conv2d/stager.h"

namespace tno::conv2d::portable {
namespace {

constexpr int kAxes = 5;
constexpr int kSectorChunks = 2;

struct Extent {
  int64_t size, from_stride;
};

// One digit of a thread's index.
struct Digit {
  Divisor size{1};
  int64_t from_stride;
  uint32_t to_stride;
  int channel_stride;
};

struct Source {
  const void* data;
  int64_t channels, channel_stride;
  int filled_channels;
  Digit digits[kAxes + 1];
};

template <class From, class To>
struct FillChunk : Source {
  To* to;

  __device__ void operator()(int64_t thread) const {
    constexpr int kSize = Vector<To>::kSize;
    auto index = static_cast<uint32_t>(thread);
    const From* from = static_cast<const From*>(data);
    uint32_t chunk = 0;
    int channels_left = static_cast<int>(channels);
#pragma unroll
    for (const Digit& digit : digits) {
      const uint32_t at = digit.size.split(index);
      from += at * digit.from_stride;
      chunk += at * digit.to_stride;
      channels_left -= static_cast<int>(at) * digit.channel_stride;
    }
    if (channels - channels_left >= filled_channels) return;
    From values[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      values[i] = i < channels_left ? from[i * channel_stride] : From{};
    Pack<To, kSize> pack;
    pack.fill([&](int i) { return static_cast<float>(values[i]); });
    pack.store(to + int64_t{chunk} * kSize);
  }
};

// `outer` lists the result's other axes, from the inside out.
void* fill_chunks(const View4& view, const Extent& channels, int chunks,
                  const std::array<Extent, kAxes - 1>& outer, DType dtype, const Context& context) {
  const int per_chunk = kVectorBytes / size_of(dtype);
  uint32_t count = chunks;
  Source source{view.data, channels.size, channels.from_stride, chunks * per_chunk, {}};
  for (int i = 1; i < kAxes; ++i) {
    source.digits[i] = {Divisor(outer[i - 1].size), outer[i - 1].from_stride, count, 0};
    count *= outer[i - 1].size;
  }
  const int run = std::min(chunks, kSectorChunks), runs = ceil_div(chunks, run);
  source.digits[0] = {Divisor(run), channels.from_stride * per_chunk, 1, per_chunk};
  source.digits[kAxes] = {Divisor(runs), channels.from_stride * per_chunk * run,
                          static_cast<uint32_t>(run), per_chunk * run};
  // A long row gets all its channels before the next, or DRAM would see each line many times.
  constexpr int kLongRow = 32;
  std::ranges::sort(source.digits + 1, std::end(source.digits), {}, [&](const Digit& digit) {
    const bool follows_row = digit.channel_stride != 0 && view.size.w >= kLongRow;
    return follows_row ? std::min(digit.from_stride, view.stride.w + 1) : digit.from_stride;
  });
  const int64_t threads = int64_t{count} / chunks * run * runs;

  void* const to = context.workspace->take(size_t{count} * kVectorBytes);
  with_element(view.dtype, [&]<class From>(From) {
    with_element(dtype, [&]<class To>(To) {
      cuda_for_each(context, threads, FillChunk<From, To>{source, static_cast<To*>(to)});
    });
  });
  return to;
}

}  // namespace

Chunks as_chunks(const View4& image, int groups, DType dtype, const Context& context) {
  const Dims4 &size = image.size, &stride = image.stride;
  const int64_t channels = size.c / groups;
  const int per_group = chunks_for(channels, dtype);
  const bool is_whole = channels * size_of(dtype) % kVectorBytes == 0;
  // Planes of a few pixels, such as a weight's, are too short for copy_image's vectors.
  constexpr int kLeastPlane = 64;
  const void* data = is_whole && (is_dense(image, dtype) || size.h * size.w >= kLeastPlane)
                         ? Stager(dtype, context).dense(image).data
                         : fill_chunks(image, {channels, stride.c}, per_group,
                                       {{{groups, channels * stride.c},
                                         {size.w, stride.w},
                                         {size.h, stride.h},
                                         {size.n, stride.n}}},
                                       dtype, context);
  return {data, per_group, per_group * groups};
}

View4 with_channels_filled(const View4& image, int64_t channels, DType dtype,
                           const Context& context) {
  const Dims4 &size = image.size, &stride = image.stride;
  void* data = fill_chunks(image, {size.c, stride.c}, chunks_for(channels, dtype),
                           {{{1, 0}, {size.w, stride.w}, {size.h, stride.h}, {size.n, stride.n}}},
                           dtype, context);
  return channels_last_view(data, dtype, {size.n, channels, size.h, size.w});
}

Chunks transposed_chunks(const View4& weight, int groups, DType dtype, const Context& context) {
  const Dims4 &size = weight.size, &stride = weight.stride;
  const int64_t channels = size.n / groups;
  const int per_group = chunks_for(channels, dtype);
  const void* data = fill_chunks(
      weight, {channels, stride.n}, per_group,
      {{{size.w, stride.w}, {size.h, stride.h}, {size.c, stride.c}, {groups, channels * stride.n}}},
      dtype, context);
  return {data, per_group, per_group};
}

}  // namespace tno::conv2d::portable
