// Linked into each user's library, so that ctypes reaches the very copy of the CUDA runtime that
// their launches went through: no other copy sees those launches' errors.
#include <cuda_runtime_api.h>

namespace {

const char* message(cudaError_t status) {
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace

// Each returns CUDA's message, or null if all went well.
extern "C" {

const char* tno_take_error() { return message(cudaGetLastError()); }

const char* tno_synchronize() { return message(cudaDeviceSynchronize()); }

const char* tno_allocate(void** memory, size_t bytes) { return message(cudaMalloc(memory, bytes)); }

const char* tno_free(void* memory) { return message(cudaFree(memory)); }

const char* tno_copy(void* to, const void* from, size_t bytes) {
  return message(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}
}
