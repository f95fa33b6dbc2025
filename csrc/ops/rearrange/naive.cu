// One thread per element. In a transpose, neighbouring threads read from different rows.
#include "core/map.cuh"
#include "ops/rearrange/formula.h"

namespace tno::rearrange {

void naive_copy(const Map& map, const Context& context) { naive_map<1>(map, Same{}, context); }

}  // namespace tno::rearrange
