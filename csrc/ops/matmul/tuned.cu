// Sends a product to its family of kernels, and adds up the parts of one that was cut in depth.
#include "core/element.cuh"
#include "core/launch.cuh"
#include "core/pack.cuh"
#include "ops/matmul/team.cuh"
#include "ops/matmul/tuned.h"

namespace tno::matmul {
namespace {

constexpr int kThreads = 256;
constexpr int kLoadsInFlight = 8;
constexpr int kBlocksPerMultiprocessor = 4;  // Leaves registers for those loads.

// A team adds up N neighbouring outputs.
template <int N>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    sum_parts_kernel(const float* first, int parts, int64_t count, const Team team,
                     const View4 output) {
  await_previous_kernel();
  release_next_kernel();
  const int64_t index = team.index() * N;
  float sums[N] = {};
  for (int part = team.member(); part < parts && index < count;) {
    Pack<float, N> terms[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i, part += team.size()) {
      if (part < parts) terms[i].load_once(first + part * count + index);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight * N; ++i) sums[i % N] += terms[i / N][i % N];
  }
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i] = team.sum(sums[i]);
  if (index >= count || team.member() != 0) return;
  with_element(output.dtype, [&](auto tag) {
    Pack<decltype(tag), N> pack;
    pack.fill([&](int i) { return sums[i]; });
    pack.store(static_cast<decltype(tag)*>(output.data) + index);
  });
}

template <int N>
void launch_sum(const View4& first, int parts, const View4& output, const Context& context) {
  const Team team = Team::covering(ceil_div(parts, kLoadsInFlight));
  const int64_t count = output.numel();
  const auto blocks = static_cast<unsigned>(ceil_div(count / N * team.size(), kThreads));
  launch<sum_parts_kernel<N>>(context, {blocks, kThreads}, static_cast<const float*>(first.data),
                              parts, count, team, output);
}

}  // namespace

View4 first_part(const View4& output, int64_t parts, const Context& context) {
  if (parts == 1) return output;
  void* data = context.workspace->take(parts * output.numel() * sizeof(float));
  return {data, DType::kFloat32, output.size, output.stride};
}

void sum_parts(const View4& first, int64_t parts, const View4& output, const Context& context) {
  if (parts == 1) return;
  constexpr int kPack = Vector<float>::kSize;
  const auto launcher = output.numel() % kPack == 0 ? launch_sum<kPack> : launch_sum<1>;
  launcher(first, static_cast<int>(parts), output, context);
}

void tuned(const Product& product, const Choice& choice, bool allow_tf32, const Context& context) {
  const auto& [family, name, tiling, rest] = choice;
  if (family == Family::kTiles) return multiply_tiles(product, choice, allow_tf32, context);
  if (family == Family::kPortable) return multiply_portable(product, tiling, allow_tf32, context);
  if (family == Family::kVector) return multiply_vector(product, context);
  if (family == Family::kOuter) return multiply_outer(product, context);
  multiply_small(product, context);
}

}  // namespace tno::matmul
