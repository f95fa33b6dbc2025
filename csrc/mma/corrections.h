#pragma once

#include <cstdint>

namespace tno {

// The type in which split float32 values carry their low parts: see split.cuh.
enum class Corrections : uint8_t { kBf16, kTf32 };

}  // namespace tno
