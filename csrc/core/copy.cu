// Copies an image batch between layouts and element types.
//
// Bound by memory, provided that both the reads and the writes fill whole sectors, though the two
// run along different dimensions. The kernels are in core/copy; the first that fits is taken.
#include "core/copy.h"

#include <stdexcept>

#include "core/copy/elements.cuh"
#include "core/copy/packs.cuh"
#include "core/copy/runs.cuh"
#include "core/copy/squares.cuh"

namespace tno {

void copy_image(const View4& from, const View4& to, const Context& context) {
  if (from.numel() == 0) return;
  with_cuda_dtype(from.dtype, [&]<class From>(From) {
    with_cuda_dtype(to.dtype, [&]<class To>(To) {
      if constexpr (std::is_same_v<Compute<From>, Compute<To>>) {
        if (copying::try_copy_squares<From, To>(from, to, context)) return;
      }
      if constexpr (sizeof(From) <= sizeof(float) && sizeof(To) <= sizeof(float)) {
        if (copying::try_copy_packs<From, To>(from, to, context)) return;
        if (copying::try_copy_runs<From, To>(from, to, context)) return;
      }
      if constexpr (std::is_same_v<Compute<From>, Compute<To>>) {
        copying::copy_elements<From, To>(from, to, context);
      } else {
        throw std::logic_error("copy_image cannot convert to or from float64");
      }
    });
  });
}

}  // namespace tno
