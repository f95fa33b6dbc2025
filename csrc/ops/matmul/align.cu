// Copies operands into aligned rows, each in the order that it has.
//
// Bound by memory, or by the launch. So one launch takes both operands, and a thread moves 16
// bytes, which it cuts out of the two aligned packs that cover them.
#include "core/full_pack.cuh"
#include "core/launch.cuh"
#include "ops/matmul/repack.h"

namespace tno::matmul {
namespace {

constexpr int kThreads = 256;

struct Copy {
  View4 from, to;
  Divisor row_packs, rows, matrices_across;
  uint32_t packs;
  // Between these offsets the covering packs lie inside the source. None do if its rows have gaps.
  int64_t first_covered, last_covered;
};

struct Copies {
  Copy each[2];
  uint32_t first_blocks;
};

template <class T>
__global__ void __launch_bounds__(kThreads) align_packs(const __grid_constant__ Copies copies) {
  constexpr int kPack = Vector<T>::kSize;
  const bool is_second = blockIdx.x >= copies.first_blocks;
  const Copy& copy = copies.each[is_second];
  uint32_t n = (blockIdx.x - (is_second ? copies.first_blocks : 0)) * kThreads + threadIdx.x;
  const bool works = n < copy.packs;
  const uint32_t place = copy.row_packs.split(n) * kPack, row = copy.rows.split(n);
  const uint32_t c = copy.matrices_across.split(n);
  const int64_t offset = copy.from.offset(n, c, row, place);
  const T* const source = static_cast<const T*>(copy.from.data) + offset;
  T* const target = &copy.to.at<T>(n, c, row, place);
  const auto left = static_cast<int>(copy.from.size.w - place);
  await_previous_kernel();
  release_next_kernel();
  if (!works) return;

  FullPack<T> pack;
  if (offset >= copy.first_covered && offset <= copy.last_covered) {
    load_from_two_packs(source, pack);
  } else {
    pack.fill([&](int i) { return source[min(i, left - 1) * copy.from.stride.w]; });
  }
  if (left < kPack) pack.fill([&, whole = pack](int i) { return i < left ? whole[i] : T{0}; });
  pack.store_global(target);
}

// Points `operand` at its copy.
Copy redirect(View4& operand, const Context& context) {
  const bool turned = !runs_along_rows(operand);
  const View4 ordered = turned ? transposed(operand) : operand;
  const View4 from = distinct(ordered), to = take_copy(ordered, ordered.size.w, context);
  operand = turned ? transposed(to) : to;
  const auto [n, c, rows, length] = from.size;
  const int pack = kVectorBytes / size_of(from.dtype);
  const int64_t row_packs = ceil_div(length, pack);
  const int64_t end = from.offset(n - 1, c - 1, rows - 1, length);
  return {from,
          to,
          Divisor(row_packs),
          Divisor(rows),
          Divisor(c),
          static_cast<uint32_t>(n * c * rows * row_packs),
          is_vector_aligned(from.data) ? 0 : pack,
          from.stride.w == 1 ? end - 2 * pack : -1};
}

}  // namespace

void align_operands(View4* first, View4* second, const Context& context) {
  if (first == nullptr) std::swap(first, second);
  if (first == nullptr) return;
  const auto blocks = [](const Copy& copy) { return ceil_div(copy.packs, kThreads); };
  const Copy copy = redirect(*first, context);
  Copies copies{{copy, copy}, blocks(copy)};
  LaunchShape shape{copies.first_blocks, kThreads};
  if (second != nullptr) {
    copies.each[1] = redirect(*second, context);
    shape.blocks.x += blocks(copies.each[1]);
  }
  first->dtype == DType::kFloat32 ? launch<align_packs<uint32_t>>(context, shape, copies)
                                  : launch<align_packs<uint16_t>>(context, shape, copies);
}

}  // namespace tno::matmul
