// One thread per output: an element of a map, or a whole sum.
#include "core/map.cuh"
#include "ops/arithmetic/formula.h"

namespace tno::arithmetic {

void naive_unary(Kind kind, double number, const Map& map, const Context& context) {
  with_unary(kind, number, [&](const auto& formula) { naive_map<1>(map, formula, context); });
}

void naive_binary(Kind kind, const Map& map, const Context& context) {
  with_binary(kind, [&](const auto& formula) { naive_map<2>(map, formula, context); });
}

void naive_sums(const Sums& job, const Context& context) {
  with_cuda_dtype(job.map.dtype, [&]<class T>(T) {
    cuda_for_each(context, job.map.count / job.terms_per_sum(), OneSum<T>{job});
  });
}

}  // namespace tno::arithmetic
