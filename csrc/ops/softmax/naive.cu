// Two passes: one thread per line finds its peak and total, then one per element uses them.
#include "core/for_each.cuh"
#include "ops/softmax/formula.h"

namespace tno::softmax {
namespace {

template <class T, class Pass>
struct Summarise {
  TwoPasses<T, Pass> passes;
  Summary<Compute<T>>* lines;

  __device__ void operator()(int64_t line) const { lines[line] = passes.summarise(line); }
};

template <class T, class Pass>
struct Finish {
  TwoPasses<T, Pass> passes;
  const Summary<Compute<T>>* lines;

  __device__ void operator()(int64_t at) const { passes.finish(at, lines); }
};

}  // namespace

void naive_softmax(const Job& job, const Context& context) {
  with_cuda_dtype(job.dtype, [&]<class T>(T) {
    using Line = Summary<Compute<T>>;
    auto* lines = static_cast<Line*>(context.workspace->take(job.lines() * sizeof(Line)));
    with_pass(job, [&]<class Pass>(Pass) {
      cuda_for_each(context, job.lines(), Summarise<T, Pass>{{job}, lines});
      cuda_for_each(context, job.count(), Finish<T, Pass>{{job}, lines});
    });
  });
}

}  // namespace tno::softmax
