// Hopper's store of a warp's fragments to shared memory.
#pragma once

#include <cstdint>

#include "ptx/grid.cuh"

namespace tno {

// Four 8 x 8 matrices of 16-bit values. Lane l says where column l % 8 of matrix l / 8 goes.
__device__ __forceinline__ void store_matrices_transposed(void* shared_row,
                                                          const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared_row)),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

}  // namespace tno
