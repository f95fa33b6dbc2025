// Runs a formula of core/cells.h on the GPU, one thread per cell.
#pragma once

#include "core/cells.h"
#include "core/for_each.cuh"

namespace tno {

template <class Formula>
void cuda_for_each_cell(const Context& context, const Formula& formula) {
  cuda_for_each(context, formula.written.numel(), NumberedCell<Formula>{formula});
}

}  // namespace tno
