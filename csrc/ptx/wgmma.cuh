// Hopper's warpgroup matrix product: D (64 x N, float32) = A (64 x K) * B (K x N) [+ D], where K
// spans 32 bytes. T is __half, __nv_bfloat16, or float for TF32.
//
// Thread t of warp w holds D at rows 16 w + t / 4 + {0, 8} and columns 8 j + 2 (t % 4) + {0, 1},
// as d[4 j + 2 * (second row) + (second column)].
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace tno {

// Which index of an operand is contiguous in shared memory. TF32 operands must be kK.
enum class Major { kK, kMN };

// Orders register writes before the products that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits until at most `Pending` committed groups are still running.
template <int Pending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving uses of the sums across a wait.
template <int Count>
__device__ __forceinline__ void pin_registers(float (&d)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

// Has an operand's registers computed before the products start, and not between them.
template <int Count>
__device__ __forceinline__ void pin_registers(uint32_t (&a)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(a[i])::"memory");
}

// A whole warpgroup hands registers back to its block, or waits to get more from it.
template <int Registers>
__device__ __forceinline__ void lower_register_limit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void raise_register_limit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Inline PTX names each register. Six other operands always come first, marked read-write only so
// that their numbers do not depend on N.
// clang-format off
#define TNO_NAMES_64 \
  "%6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, " \
  "%24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37"
#define TNO_NAMES_96 TNO_NAMES_64 \
  ", %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53"
#define TNO_NAMES_128 TNO_NAMES_96 \
  ", %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66, %67, %68, %69"
#define TNO_NAMES_192 TNO_NAMES_128 \
  ", %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, " \
  "%87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101"
#define TNO_NAMES_224 TNO_NAMES_192 \
  ", %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, " \
  "%116, %117"
#define TNO_NAMES_256 TNO_NAMES_224 \
  ", %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130, %131, " \
  "%132, %133"
#define TNO_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define TNO_SIXTEEN(i) TNO_FOUR(i), TNO_FOUR((i) + 4), TNO_FOUR((i) + 8), TNO_FOUR((i) + 12)
#define TNO_SUMS_64 TNO_SIXTEEN(0), TNO_SIXTEEN(16)
#define TNO_SUMS_96 TNO_SUMS_64, TNO_SIXTEEN(32)
#define TNO_SUMS_128 TNO_SUMS_96, TNO_SIXTEEN(48)
#define TNO_SUMS_192 TNO_SUMS_128, TNO_SIXTEEN(64), TNO_SIXTEEN(80)
#define TNO_SUMS_224 TNO_SUMS_192, TNO_SIXTEEN(96)
#define TNO_SUMS_256 TNO_SUMS_224, TNO_SIXTEEN(112)

#define TNO_WGMMA(n, k_and_types, operands, ...)                                            \
  if constexpr (N == (n))                                                                   \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0;\n"                                  \
                 "wgmma.mma_async.sync.aligned.m64n" #n k_and_types " {" TNO_NAMES_##n "}, " \
                 operands "; }"                                                             \
                 : "+r"(keep), "+l"(b), __VA_ARGS__, TNO_SUMS_##n)
#define TNO_WGMMA_ANY_N(...)                                                                \
  static_assert(N == 64 || N == 96 || N == 128 || N == 192 || N == 224 || N == 256);        \
  TNO_WGMMA(64, __VA_ARGS__); TNO_WGMMA(96, __VA_ARGS__); TNO_WGMMA(128, __VA_ARGS__);      \
  TNO_WGMMA(192, __VA_ARGS__); TNO_WGMMA(224, __VA_ARGS__); TNO_WGMMA(256, __VA_ARGS__)
#define TNO_WGMMA_SHARED(k_and_types, majors)                                               \
  TNO_WGMMA_ANY_N(k_and_types, "%2, %1, p, 1, 1" majors,                                    \
                  "+l"(a), "+r"(unused[0]), "+r"(unused[1]), "+r"(unused[2]))
#define TNO_WGMMA_ANY_MAJORS(k_and_types)                                                   \
  if constexpr (A == Major::kK && B == Major::kK) { TNO_WGMMA_SHARED(k_and_types, ", 0, 0"); } \
  else if constexpr (A == Major::kK) { TNO_WGMMA_SHARED(k_and_types, ", 0, 1"); }           \
  else if constexpr (B == Major::kK) { TNO_WGMMA_SHARED(k_and_types, ", 1, 0"); }           \
  else { TNO_WGMMA_SHARED(k_and_types, ", 1, 1"); }
#define TNO_WGMMA_REGISTERS(k_and_types, major)                                             \
  TNO_WGMMA_ANY_N(k_and_types, "{%2, %3, %4, %5}, %1, p, 1, 1" major,                       \
                  "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3]))
// clang-format on

// Both operands from shared memory, given by descriptors.
template <class T, int N, Major A = Major::kK, Major B = A>
__device__ __forceinline__ void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b, bool accumulate) {
  uint32_t keep = accumulate;
  uint32_t unused[3] = {};
  if constexpr (std::is_same_v<T, float>) {
    static_assert(A == Major::kK && B == Major::kK);
    TNO_WGMMA_SHARED("k8.f32.tf32.tf32", "");
  } else if constexpr (std::is_same_v<T, __half>) {
    TNO_WGMMA_ANY_MAJORS("k16.f32.f16.f16")
  } else {
    TNO_WGMMA_ANY_MAJORS("k16.f32.bf16.bf16")
  }
}

// With A from registers: a[i] is row 16 w + t / 4 + 8 (i % 2), 32-bit word t % 4 + 4 (i / 2). The
// registers are read until the product has finished.
template <int N, class T = float>
__device__ __forceinline__ void wgmma_from_registers(float (&d)[N / 2], uint32_t (&a)[4],
                                                     uint64_t b, bool accumulate) {
  uint32_t keep = accumulate;
  if constexpr (std::is_same_v<T, float>) {
    TNO_WGMMA_REGISTERS("k8.f32.tf32.tf32", "");
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    TNO_WGMMA_REGISTERS("k16.f32.bf16.bf16", ", 0");
  }
}

}  // namespace tno
