// Stands in for csrc/ptx/cluster.cuh. Blocks run one at a time here, so none can wait for another.
#pragma once

#include <stdexcept>

#include "ptx/tma.cuh"

namespace tno {

inline void announce_to_cluster() { throw std::runtime_error("clusters are not emulated"); }
inline void await_cluster() {}

template <class F>
void send_pair(int /*rank*/, F* /*to*/, const F (& /*pair*/)[2], Barrier& /*barrier*/) {}

template <class F>
void send_value(int /*rank*/, F* /*to*/, F /*value*/, Barrier& /*barrier*/) {}

}  // namespace tno
