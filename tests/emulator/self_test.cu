// Shows that the emulator can fail: two small matrix products, one for each kind of tensor core,
// come out right as written and go wrong with any one mistake. `self_test MISTAKE` prints which.
#include <cuda_fp16.h>

#include <iostream>
#include <string_view>

#include "core/launch.cuh"
#include "machine/tensor_map.h"
#include "ptx/mma_sync.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace tno {
namespace {

// D = A * transpose(B). All three are square, with rows of 128 bytes in A and B.
constexpr int kSize = 64;
constexpr int kRowBytes = kSize * sizeof(__half);
constexpr int kOperandBytes = kSize * kRowBytes;
constexpr int kThreads = 128;

std::string_view mistake;

bool made(std::string_view name) { return mistake == name; }

struct Tiles {
  __half a[kSize][kSize], b[kSize][kSize];
  float d[kSize][kSize];
};

uint64_t swizzled_descriptor(const void* start) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return shared_address(start) >> 4 | uint64_t{8 * kRowBytes >> 4} << 32 |
         (made("wrong_swizzle") ? 2 * kSwizzle128 : kSwizzle128);
}

__device__ void put_sums(const float* sums, float (*d)[kSize]) {
  const unsigned row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  for (int i = 0; i < kSize / 2; ++i) {
    d[row + i % 4 / 2 * 8][i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2] = sums[i];
  }
}

__global__ void warpgroup_product(const __grid_constant__ CUtensorMap operands,
                                  const __grid_constant__ CUtensorMap result) {
  Tiles& tiles = *reinterpret_cast<Tiles*>(dynamic_shared_memory());
  __shared__ Barrier full;
  if (!made("no_await")) await_previous_kernel();
  if (threadIdx.x == 0) {
    full.init(1);
    full.arrive_expecting(2 * kOperandBytes + (made("wrong_byte_count") ? 16 : 0));
    box_load(tiles.a, &operands, {0, 0}, full);
    box_load(tiles.b, &operands, {made("misaligned_box") ? 1 : 0, kSize}, full);
  }
  __syncthreads();
  full.wait(made("wrong_parity") ? 1 : 0);
  float sums[kSize / 2] = {};
  wgmma_fence();
  for (int k = 0; k < kSize; k += 16) {
    wgmma<__half, kSize>(sums, swizzled_descriptor(&tiles.a[0][k]),
                         swizzled_descriptor(&tiles.b[0][k]), k > 0);
  }
  wgmma_commit();
  if (made("operand_overwritten")) tiles.b[0][0] = 9;
  if (!made("no_wgmma_wait")) wgmma_wait<0>();
  put_sums(sums, tiles.d);
  if (!made("no_proxy_fence")) fence_async_proxy();
  if (!made("no_named_barrier")) named_barrier_sync(1, kThreads);
  if (threadIdx.x != 0) return;
  box_store(&result, {0, 0}, tiles.d);
  commit_stores();
  if (!made("no_store_wait")) await_store_reads<0>();
}

__global__ void warp_product(const __half* operands, float (*d)[kSize]) {
  Tiles& tiles = *reinterpret_cast<Tiles*>(dynamic_shared_memory());
  await_previous_kernel();
  for (size_t i = threadIdx.x; i < 2 * kOperandBytes / 16; i += kThreads) {
    copy_async(dynamic_shared_memory() + 16 * i, operands + 8 * i, true);
  }
  commit_copies();
  if (!made("no_copy_wait")) await_copies<0>();
  if (!made("no_syncthreads")) __syncthreads();
  const unsigned lane = threadIdx.x % 32;
  float sums[kSize / 8][4] = {};
  for (int k = 0; k < kSize; k += 16) {
    uint32_t a[4];
    load_matrices(a, &tiles.a[threadIdx.x / 32 * 16 + lane % 16][k + lane / 16 * 8]);
    for (int n = 0; n < kSize; n += 16) {
      uint32_t b[4];
      load_matrices(b, &tiles.b[n + lane % 16][k + lane / 16 * 8]);
      mma_sync<__half>(sums[n / 8], a, b[0], b[2]);
      mma_sync<__half>(sums[n / 8 + 1], a, b[1], b[3]);
    }
  }
  put_sums(sums[0], d);
  if (made("shared_overrun")) dynamic_shared_memory()[sizeof(Tiles)] = 0;
}

CUtensorMap map_of(void* data, CUtensorMapDataType type, cuuint64_t rows, cuuint64_t row_bytes,
                   CUtensorMapSwizzle swizzle) {
  const cuuint64_t sizes[] = {kSize, rows};
  const cuuint32_t box[] = {kSize, kSize};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map;
  emulator::encode_tiled(&map, type, 2, data, sizes, &row_bytes, box, steps,
                         CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_NONE,
                         CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

void require_product(Tiles& global) {
  for (int m = 0; m < kSize; ++m) {
    for (int n = 0; n < kSize; ++n) {
      float sum = 0;
      for (int k = 0; k < kSize; ++k) sum += float{global.a[m][k]} * float{global.b[n][k]};
      if (std::exchange(global.d[m][n], NAN) != sum) throw std::runtime_error("wrong product");
    }
  }
}

void run_products() {
  Tiles& global = *static_cast<Tiles*>(emulator::map_guarded(sizeof(Tiles)));
  for (int i = 0; i < kSize * kSize; ++i) {
    global.a[i / kSize][i % kSize] = i * i % 11 - 5;
    global.b[i / kSize][i % kSize] = i * i % 13 - 6;
  }
  const Context context{};
  const int shared_bytes = made("too_much_shared") ? 228 * 1024 : sizeof(Tiles);
  const LaunchShape shape{1, kThreads, shared_bytes};
  launch<warpgroup_product>(context, shape,
                            map_of(global.a, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 2ULL * kSize,
                                   kRowBytes, CU_TENSOR_MAP_SWIZZLE_128B),
                            map_of(global.d, CU_TENSOR_MAP_DATA_TYPE_FLOAT32, kSize,
                                   sizeof global.d[0], CU_TENSOR_MAP_SWIZZLE_NONE));
  require_product(global);
  launch<warp_product>(context, shape, &global.a[0][0], &global.d[0]);
  require_product(global);
}

}  // namespace
}  // namespace tno

int main(int argc, char** argv) {
  if (argc > 1) tno::mistake = argv[1];
  try {
    tno::run_products();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  std::cout << "right\n";
}
