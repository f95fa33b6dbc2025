// Copies of an operand in a form that the tensor-core kernels take.
#pragma once

#include "mma/corrections.h"
#include "ops/matmul/tuned.h"

namespace tno::matmul {

// Without the repeats of a broadcast.
inline View4 distinct(View4 view) {
  if (view.stride.n == 0) view.size.n = 1;
  if (view.stride.c == 0) view.size.c = 1;
  return view;
}

// Room for a copy of `view` whose rows are aligned, and `length` long.
View4 take_copy(const View4& view, int64_t length, const Context& context);

// Replaces each view that is not null by a copy in the same order. Its rows, or its columns, are
// contiguous and aligned, and their last 16 bytes are filled up with zeros.
void align_operands(View4* first, View4* second, const Context& context);
constexpr int64_t kMostAlignedBytes = int64_t{kVectorBytes} * INT32_MAX;

// A float32 copy whose rows are contiguous and aligned.
View4 repacked(const View4& view, Ready ready, const Context& context);

// Each slice of a row becomes two: its high parts, then its corrections. But where a band of rows
// holds a value too faint to split, its slice keeps the whole values, with corrections of kUnsplit.
View4 split_copy(const View4& view, Corrections corrections, Ready ready, const Context& context);

constexpr int kBandRows = 64;
constexpr uint32_t kUnsplit = 0x80000000;  // It reads as -0, which no real correction is.

}  // namespace tno::matmul
