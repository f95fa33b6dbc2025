// For each parameter in turn: one thread counts the step, then one thread per element takes it.
#include "core/for_each.cuh"
#include "ops/adam/formula.h"

namespace tno::adam {
namespace {

struct CountStep {
  float* step;
  Options options;

  __device__ void operator()(int64_t /*index*/) const {
    if (!options.skips()) *step += 1;
  }
};

template <class T>
struct Update {
  Parameter parameter;
  Options options;

  __device__ void operator()(int64_t index) const {
    if (options.skips()) return;
    update_element<T>(parameter, Rule<Compute<T>>::at(*parameter.step, options),
                      parameter.max_exp_avg_sq != nullptr, options.unscale, index);
  }
};

}  // namespace

void naive_step(std::span<const Parameter> parameters, DType dtype, const Options& options,
                const Context& context) {
  with_cuda_dtype(dtype, [&]<class T>(T) {
    for (const Parameter& parameter : parameters) {
      cuda_for_each(context, 1, CountStep{parameter.step, options});
      cuda_for_each(context, parameter.count, Update<T>{parameter, options});
    }
  });
}

}  // namespace tno::adam
