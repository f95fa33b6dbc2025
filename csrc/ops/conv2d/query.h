// _C.conv_kernel: which kernel a convolution would take, from sizes alone.
#pragma once

#include <pybind11/pybind11.h>

namespace tno::conv2d {

void bind_query(pybind11::module_& module);

}  // namespace tno::conv2d
