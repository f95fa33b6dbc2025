// One thread per cell, which reads its neighbours from global memory.
#include "core/for_each.cuh"
#include "ops/heat_steps/formula.h"

namespace tno::heat {

void naive_step(const Pass& pass, const Context& context) {
  with_state_type(pass.dtype,
                  [&]<class F>(F) { cuda_for_each(context, pass.cells(), StepCell<F>{pass}); });
}

}  // namespace tno::heat
