// As much of CUDA as the starter file and the bridge use, on the host. Threads run one by one.
#pragma once

#include <cstddef>

// NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's.
#define __global__
#define __device__
// NOLINTEND(bugprone-reserved-identifier)
#define fmaxf __builtin_fmaxf
#define powf __builtin_powf
#define sqrtf __builtin_sqrtf

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaMemcpyKind { cudaMemcpyDefault };

inline struct {
  int x;
} blockIdx, blockDim, threadIdx;
inline cudaError_t last_error = cudaSuccess;

template <class Kernel>
auto launch_on_host(Kernel kernel, int blocks, int threads) {
  return [=](auto... arguments) {
    if (blocks < 1 || threads > 1024) {
      last_error = cudaErrorInvalidValue;
      return;
    }
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(arguments...);
    }
  };
}

inline void atomicAdd(float* sum, float value) { *sum += value; }
inline long long clock64() { return 0; }

inline const char* cudaGetErrorString(cudaError_t /*status*/) { return "invalid argument"; }
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }

inline cudaError_t cudaGetLastError() {
  const cudaError_t status = last_error;
  last_error = cudaSuccess;
  return status;
}

inline cudaError_t cudaMalloc(void** memory, size_t bytes) {
  *memory = __builtin_malloc(bytes);
  return cudaSuccess;
}

inline cudaError_t cudaFree(void* memory) {
  __builtin_free(memory);
  return cudaSuccess;
}

inline cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/) {
  __builtin_memcpy(to, from, bytes);
  return cudaSuccess;
}
