// What this build of the extension holds. setup.py defines the TNO_ macros.
#pragma once

#include <string_view>

namespace tno {

#ifdef TNO_CUDA_TARGETS
constexpr std::string_view kCudaTargets = TNO_CUDA_TARGETS;  // Such as "sm_80 sm_90a".
#else
constexpr std::string_view kCudaTargets;
#endif

constexpr bool kWithCuda = !kCudaTargets.empty();

}  // namespace tno
