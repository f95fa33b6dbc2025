// The part of the CUDA runtime that launchers and tests call. Every call finishes before it
// returns.
#include <cuda_runtime_api.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>
#include <string_view>
#include <type_traits>

#include "machine/block.h"
#include "machine/memory.h"
#include "machine/tensor_map.h"

namespace {

constexpr int kMultiprocessors = 3;  // Few, so that persistent loops wrap on small inputs.

static_assert(std::is_same_v<decltype(emulator::encode_tiled), decltype(cuTensorMapEncodeTiled)>);

// Not safe in a signal handler in general, but the fault is synchronous and the process ends here.
void report_stray_access(int /*signal*/, siginfo_t* info, void* /*context*/) {
  const auto offset = static_cast<unsigned char*>(info->si_addr) - emulator::dynamic_shared();
  std::cerr << "illegal access at " << info->si_addr << " (shared offset " << offset
            << ") in or after " << emulator::where() << '\n';
  _exit(1);
}

const bool reports_stray_accesses = [] {
  struct sigaction action{};
  action.sa_sigaction = report_stray_access;
  action.sa_flags = SA_SIGINFO;
  return sigaction(SIGSEGV, &action, nullptr) == 0;
}();

}  // namespace

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  *devPtr = emulator::map_guarded(size);
  return cudaSuccess;
}

cudaError_t cudaFree(void* devPtr) {
  emulator::unmap_guarded(devPtr);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/) {
  memcpy(dst, src, count);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  memset(devPtr, value, count);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t /*stream*/) {
  return cudaMemset(devPtr, value, count);
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int /*device*/) { return cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t /*error*/) { return "not emulated"; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int /*device*/) {
  switch (attr) {
    case cudaDevAttrComputeCapabilityMajor:
      *value = 9;
      return cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
      *value = 0;
      return cudaSuccess;
    case cudaDevAttrMultiProcessorCount:
      *value = kMultiprocessors;
      return cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = emulator::kMostSharedBytes;
      return cudaSuccess;
    default:
      return cudaErrorNotSupported;
  }
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned int /*cudaVersion*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* driverStatus) {
  if (std::string_view(symbol) != "cuTensorMapEncodeTiled") return cudaErrorNotSupported;
  *funcPtr = reinterpret_cast<void*>(emulator::encode_tiled);
  if (driverStatus != nullptr) *driverStatus = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}
