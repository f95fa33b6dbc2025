// With each output pixel's patch of the input laid out as a row, a convolution is one matrix
// product per group. That table is as many times the input's size as the kernel has taps, so it is
// built a chunk of rows at a time, small enough to stay in cache.
#include "ops/conv2d/cpu.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "binding/tensor.h"
#include "core/for_each.h"

namespace tno::conv2d {
namespace {

using at::Tensor;

constexpr int64_t kChunkElements = 1 << 20;
constexpr int64_t kMinChunkRows = 64;
// BLAS may add a narrow product's terms one by one, so a chunk also bounds the weight gradient's
// float32 sums. The chunks' own sums are added in float64.
constexpr int64_t kMaxChunkRows = 512;

// Dense (N, H, W, C), in float32 or float64. The same memory if the image is already so.
Tensor pixel_major(const Tensor& image) {
  const at::ScalarType dtype = image.scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  return image.permute({0, 2, 3, 1})
      .to(dtype, false, false, at::MemoryFormat::Contiguous)
      .contiguous();
}

// Somewhere to compute `result` in that form: its own memory, if that suits.
Tensor pixel_major_buffer(const Tensor& result, const Tensor& like) {
  Tensor permuted = result.permute({0, 2, 3, 1});
  if (permuted.is_contiguous() && result.dtype() == like.dtype()) return permuted;
  return at::empty(permuted.sizes(), like.options());
}

void store(const Tensor& buffer, const Tensor& result) {
  if (!buffer.is_alias_of(result)) result.copy_(buffer.permute({0, 3, 1, 2}));
}

// A chunk of the table: (rows, groups, taps, channels in a group).
class Patches {
 public:
  Patches(const Geometry& geometry, const Tensor& filters, at::IntArrayRef output_size)
      : geometry_(geometry),
        kernel_h_(filters.size(1)),
        kernel_w_(filters.size(2)),
        channels_(filters.size(3)),
        output_h_(output_size[2]),
        output_w_(output_size[3]),
        pixels_(output_size[0] * output_h_ * output_w_),
        group_length_(kernel_h_ * kernel_w_ * channels_),
        row_length_(geometry.groups * group_length_),
        chunk_rows_(std::min(std::clamp(kChunkElements / row_length_, kMinChunkRows, kMaxChunkRows),
                             pixels_)),
        table_(at::empty({chunk_rows_, row_length_}, filters.options())) {}

  // Calls body() for each chunk.
  template <class Body>
  void for_each_chunk(const Body& body) {
    for (first_ = 0; first_ < pixels_; first_ += chunk_rows_) {
      rows_ = std::min(chunk_rows_, pixels_ - first_);
      body();
    }
  }

  // The chunk, and its pixels in a dense (N, H, W, C) image, as one matrix for each group.
  Tensor matrices() const { return by_group(table_.narrow(0, 0, rows_)); }
  Tensor matrices_in(const Tensor& image) const {
    return by_group(image.view({pixels_, -1}).narrow(0, first_, rows_));
  }

  void gather_from(const Tensor& image) {
    cpu_for_ranges(rows_, row_length_, [&](int64_t begin, int64_t end) {
      for_each_tap(image, begin, end, [&]<class F>(F* entry, const F* pixel) {
        pixel ? std::copy_n(pixel, channels_, entry) : std::fill_n(entry, channels_, F{0});
      });
    });
  }

  // Patches overlap, so threads share out the channels and not the rows.
  void add_into(const Tensor& image) {
    constexpr int64_t kSlice = 32;  // Wide enough that threads seldom share a cache line.
    const int64_t slices = ceil_div(channels_, kSlice);
    cpu_for_ranges(slices, rows_ * row_length_ / slices, [&](int64_t begin, int64_t end) {
      const int64_t first = begin * kSlice, last = std::min(end * kSlice, channels_);
      for_each_tap(image, 0, rows_, [=]<class F>(const F* entry, F* pixel) {
        if (pixel == nullptr) return;
        for (int64_t c = first; c < last; ++c) pixel[c] += entry[c];
      });
    });
  }

 private:
  Tensor by_group(const Tensor& rows) const {
    return rows.view({rows_, geometry_.groups, -1}).transpose(0, 1);
  }

  // Calls visit(entry, pixel) with a group's channels in the table and in the image. In the
  // padding, `pixel` is null.
  template <class Visit>
  void for_each_tap(const Tensor& image, int64_t begin, int64_t end, const Visit& visit) const {
    const View4 view = view_of(image);  // Its sizes are N, H, W, C.
    const int64_t height = view.size.c, width = view.size.h, all_channels = view.size.w;
    const auto walk = [&]<class F>(F* table, F* pixels) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t w = (first_ + row) % output_w_, line = (first_ + row) / output_w_;
        const int64_t h = line % output_h_, n = line / output_h_;
        F* entry = table + row * row_length_;
        for (int64_t ky = 0; ky < kernel_h_; ++ky) {
          for (int64_t kx = 0; kx < kernel_w_; ++kx, entry += channels_) {
            const int64_t y = geometry_.y.source(h, ky), x = geometry_.x.source(w, kx);
            const bool inside = y >= 0 && y < height && x >= 0 && x < width;
            const int64_t offset = ((n * height + y) * width + x) * all_channels;
            for (int64_t group = 0; group < geometry_.groups; ++group) {
              visit(entry + group * group_length_,
                    inside ? pixels + offset + group * channels_ : nullptr);
            }
          }
        }
      }
    };
    if (view.dtype == DType::kFloat64) {
      walk(static_cast<double*>(table_.data_ptr()), static_cast<double*>(view.data));
    } else {
      walk(static_cast<float*>(table_.data_ptr()), static_cast<float*>(view.data));
    }
  }

  Geometry geometry_;
  int64_t kernel_h_, kernel_w_, channels_, output_h_, output_w_, pixels_;
  int64_t group_length_, row_length_, chunk_rows_;
  Tensor table_;
  int64_t first_ = 0, rows_ = 0;
};

// (groups, outputs in a group, length of a group's patch)
Tensor filter_matrices(const Tensor& filters, int64_t groups) {
  return filters.view({groups, filters.size(0) / groups, -1});
}

}  // namespace

void im2col_forward(const Geometry& geometry, const Tensor& input, const Tensor& weight,
                    const Tensor& bias, const Tensor& output) {
  const Tensor image = pixel_major(input), filters = pixel_major(weight);
  const Tensor result = pixel_major_buffer(output, image);
  const Tensor transposed = filter_matrices(filters, geometry.groups).transpose(1, 2);
  Patches patches(geometry, filters, output.sizes());
  patches.for_each_chunk([&] {
    patches.gather_from(image);
    const Tensor rows = patches.matrices_in(result);
    rows.baddbmm_(patches.matrices(), transposed, /*beta=*/0);
    if (bias.defined()) rows.add_(bias.view({geometry.groups, 1, -1}));
  });
  store(result, output);
}

void im2col_backward(const Geometry& geometry, const Tensor& grad_output, const Tensor& input,
                     const Tensor& weight, const Gradients& gradients) {
  const Tensor grad = pixel_major(grad_output), filters = pixel_major(weight);
  Patches patches(geometry, filters, grad_output.sizes());
  if (gradients.input.defined()) {
    const Tensor result = pixel_major_buffer(gradients.input, grad).zero_();
    const Tensor matrices = filter_matrices(filters, geometry.groups);
    patches.for_each_chunk([&] {
      patches.matrices().baddbmm_(patches.matrices_in(grad), matrices, /*beta=*/0);
      patches.add_into(result);
    });
    store(result, gradients.input);
  }
  if (gradients.weight.defined()) {
    const Tensor image = pixel_major(input),
                 result = at::zeros(filters.sizes(), grad.options().dtype(at::kDouble));
    const Tensor sums = filter_matrices(result, geometry.groups);
    const Tensor chunk_sums = at::empty(sums.sizes(), grad.options());
    patches.for_each_chunk([&] {
      patches.gather_from(image);
      chunk_sums.baddbmm_(patches.matrices_in(grad).transpose(1, 2), patches.matrices(),
                          /*beta=*/0);
      sums.add_(chunk_sums);
    });
    store(result, gradients.weight);
  }
  if (gradients.bias.defined()) gradients.bias.copy_(grad.sum({0, 1, 2}));
}

void formula_forward(const ForwardArgs& args) {
  with_cpu_dtype(args.output.dtype, [&]<class T>(T) {
    cpu_for_each(args.output.numel(), OutputElement<T>{args},
                 args.weight.numel() / args.weight.size.n);
  });
}

void formula_backward(const BackwardArgs& args) {
  const int64_t pixels = args.grad_output.numel() / args.grad_output.size.c;
  with_cpu_dtype(args.grad_output.dtype, [&]<class T>(T) {
    cpu_for_each(args.grad_input.numel(), InputGradientElement<T>{args},
                 args.weight.numel() / args.input.size.c);
    cpu_for_each(args.grad_weight.numel(), WeightGradientElement<T>{args}, pixels);
    cpu_for_each(args.grad_bias.numel(), BiasGradientElement<T>{args}, pixels);
  });
}

}  // namespace tno::conv2d
