// What the ops on image windows share: reading the window's size, and running on the CPU.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

#include "binding/call.h"
#include "core/cells.h"
#include "core/for_each.h"

namespace tno {

inline Window window_of(const char* op, const char* argument, at::IntArrayRef sizes) {
  const auto fits = [](int64_t size) { return size >= 1 && size <= INT32_MAX; };
  TNO_EXPECT((sizes.size() == 1 || sizes.size() == 2) && fits(sizes.front()) && fits(sizes.back()),
             op, argument, " to be one or two whole numbers from 1 to 2^31 - 1, got ", sizes);
  return {sizes.front(), sizes.back()};
}

// As in torch, only the batch may be empty.
inline void check_image_has_cells(const char* op, const char* argument, const at::Tensor& image) {
  check_image(op, argument, image);
  TNO_EXPECT(image.sym_size(-3) > 0 && image.sym_size(-2) > 0 && image.sym_size(-1) > 0, op,
             argument, " to have at least one channel, row and column, got shape ",
             image.sym_sizes());
}

inline c10::SymDimVector resized(const at::Tensor& image, c10::SymInt height, c10::SymInt width) {
  c10::SymDimVector sizes(image.sym_sizes().begin(), image.sym_sizes().end() - 2);
  sizes.push_back(std::move(height));
  sizes.push_back(std::move(width));
  return sizes;
}

inline bool prefers_channels_last(const at::Tensor& image) {
  return image.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
}

inline at::MemoryFormat image_format(bool channels_last) {
  return channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
}

// Finds coordinates once for each line of neighbours in memory, and not for every cell.
template <class Formula>
void cpu_for_each_line(const Formula& formula) {
  const View4& written = formula.written;
  const bool along_channels = written.stride.c < written.stride.w;  // As coordinates_of counts.
  const int64_t length = along_channels ? written.size.c : written.size.w;
  cpu_for_ranges(written.numel() / length, length, [&](int64_t begin, int64_t end) {
    const Formula local = formula;
    for (int64_t line = begin; line < end; ++line) {
      const Dims4 at = coordinates_of(written, line * length);
      if (along_channels) {
        for (int64_t c = 0; c < length; ++c) local(Dims4{at.n, c, at.h, at.w});
      } else {
        for (int64_t w = 0; w < length; ++w) local(Dims4{at.n, at.c, at.h, w});
      }
    }
  });
}

// Runs make_formula(window) on the CPU. The naive backend visits the cells as the GPU does.
template <class MakeFormula>
void cpu_for_each_cell(const Call& call, const Window& window, const MakeFormula& make_formula) {
  const auto formula = make_formula(window);
  if (call.backend() == Backend::kNaive) {
    cpu_for_each(formula.written.numel(), NumberedCell<decltype(formula)>{formula});
  } else if (window.is_2x2()) {
    cpu_for_each_line(make_formula(Window2x2{}));
  } else {
    cpu_for_each_line(formula);
  }
}

}  // namespace tno
