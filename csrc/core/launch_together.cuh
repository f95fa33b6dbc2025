// Launches a kernel whose blocks wait for one another.
#pragma once

#include "core/launch.cuh"

namespace tno {

// A cooperative launch: it starts only when all its blocks can, whatever other streams are running.
// False, with nothing launched, if they never can, as in a context that has only part of the GPU.
template <auto Kernel, class... Args>
[[nodiscard]] bool launch_together(const Context& context, const LaunchShape& shape,
                                   const Args&... args) {
  prepare_kernel<Kernel>(context.gpu);
  cudaLaunchAttribute together{};
  together.id = cudaLaunchAttributeCooperative;
  together.val.cooperative = 1;
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = shape.threads,
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = context.stream,
                                  .attrs = &together,
                                  .numAttrs = 1};
  const cudaError_t status = cudaLaunchKernelEx(&config, Kernel, args...);
  if (status == cudaErrorCooperativeLaunchTooLarge) {
    cudaGetLastError();  // Clears it.
    return false;
  }
  check_cuda(status, "launching a kernel");
  return true;
}

}  // namespace tno
