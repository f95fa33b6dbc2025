// The GPU as torch manages it: the current stream, the caching allocator, the device guard.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>

#include "core/context.h"

namespace tno {

// A device without an index means the current one. The capability is 90 only if the build holds
// sm_90a code, since Hopper-only kernels are empty in any other.
const GpuInfo& gpu_info(c10::Device device);

// Makes the device current, and lends `body` its current stream and a workspace.
void with_context(c10::Device device, c10::function_ref<void(const Context&)> body);

// Fills new memory with NaN bytes, if poisoning is on.
void poison(c10::Device device, void* data, size_t bytes);

}  // namespace tno
