// Stands in for csrc/ptx/store_matrices.cuh.
#pragma once

#include "machine/mma_sync.h"

namespace tno {

using emulator::store_matrices_transposed;

}  // namespace tno
