// The exponential unit, without the instructions that the library puts around it.
#pragma once

namespace tno {

// Within about (2 + |x|) units in the last place; results below 2^-126 are 0.
__device__ __forceinline__ float rough_exp(float x) {
  constexpr float kLog2E = 1.44269504F;
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * kLog2E));
  return result;
}

}  // namespace tno
