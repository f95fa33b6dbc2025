// A copy is the map of the identity: its strides do all the rearranging.
#pragma once

#include "core/context.h"
#include "core/map.h"

namespace tno::rearrange {

struct Same {
  template <class F>
  TNO_HOST_DEVICE F operator()(F value) const {
    return value;
  }
};

void naive_copy(const Map& map, const Context& context);
void tuned_copy(const Map& map, const Context& context);

}  // namespace tno::rearrange
