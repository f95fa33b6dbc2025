// How long a product should take, by which a kernel and its tiling are chosen. All times are
// microseconds, fitted to an H100's on random shapes.
#pragma once

#include <cmath>
#include <limits>

#include "ops/matmul/repack.h"

namespace tno::matmul {

struct Plan {
  Tiling tiling{};
  double time = std::numeric_limits<double>::infinity();
  Tiling rest{};

  void consider(const Plan& other) {
    if (other.time < time) *this = other;
  }
};

inline double bytes_of(const View4& view) {
  return static_cast<double>(distinct(view).numel() * size_of(view.dtype));
}

// As a copy sees it, which takes pieces of so many lines and bytes that may be mostly empty.
inline double padded_bytes_of(const View4& view, int lines = 1, int bytes = kVectorBytes) {
  View4 padded = runs_along_rows(view) ? view : transposed(view);
  padded.size.h = round_up(padded.size.h, lines);
  padded.size.w = round_up(padded.size.w, bytes / size_of(view.dtype));
  return bytes_of(padded);
}

// Work that overlaps takes a little longer than its slowest part.
inline double overlapped(double first, double second) {
  const double squares[] = {first * first, second * second};
  return std::sqrt(std::sqrt(squares[0] * squares[0] + squares[1] * squares[1]));
}

inline double memory_time(const Product& product) {
  constexpr double kPerByte = 4.2e-7;
  return kPerByte * (bytes_of(product.a) + bytes_of(product.b) + bytes_of(product.output));
}

// Of one launch that aligns operands, given their padded bytes.
inline double aligning_time(double bytes) {
  constexpr double kAlignLaunch = 1.6;
  constexpr double kPerAlignedByte = 4.7e-7;
  if (bytes > kMostAlignedBytes) return std::numeric_limits<double>::infinity();
  return bytes == 0 ? 0 : kAlignLaunch + kPerAlignedByte * bytes;
}

// The L2 cache is slow to take a sector that two writes share. Each row has so many such seams.
inline double seams_time(const Product& product, double seams) {
  constexpr double kPerSeam = 8.4e-5;
  if (product.columns() * size_of(product.output.dtype) % kSectorBytes == 0) return 0;
  return kPerSeam * seams * static_cast<double>(product.batch() * product.rows());
}

inline double summing_time(const Product& product, const Tiling& tiling) {
  constexpr double kSumLaunch = 1.1;
  constexpr double kPerTerm = 1.2e-6;
  constexpr double kPerPart = 9.7e-3;
  if (tiling.parts == 1) return 0;
  return kSumLaunch +
         (kPerPart + kPerTerm * static_cast<double>(product.output.numel())) * tiling.parts;
}

}  // namespace tno::matmul
