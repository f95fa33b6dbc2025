// torch_naive_ops._C: what is not an op. The ops register themselves when this library loads.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string_view>

#include "binding/build.h"
#include "binding/probes.h"
#include "binding/rebuild.h"
#include "core/windows.h"
#include "ops/conv2d/query.h"

#ifdef TNO_CUDA_TARGETS
#include <cuda_runtime_api.h>
#endif

namespace py = pybind11;

namespace {

// _extension.py finds this text in the file before it loads the library.
__attribute__((used)) constexpr char kTorchStamp[] = "built for torch=" TNO_TORCH_VERSION;

py::dict build_info() {
  py::dict info;
  info["torch"] = TNO_TORCH_VERSION;
#ifdef TNO_CUDA_TARGETS
  info["cuda"] = py::str("{}.{}").format(CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
#else
  info["cuda"] = py::none();
#endif
  info["architectures"] = py::str(std::string(tno::kCudaTargets)).attr("split")();
  info["compiler"] = __VERSION__;
  return info;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("build_info", &build_info, "The torch, CUDA and GPU architectures of this build.");
  module.def(
      "set_rebuild_command", [](const std::string& command) { tno::rebuild_command() = command; },
      "Sets the command that errors give for rebuilding the extension.");
  module.def("start_kernel_log", &tno::start_kernel_log, "Starts recording which kernels run.");
  module.def("stop_kernel_log", &tno::stop_kernel_log,
             "Returns the kernel families that ran since the log was started, on any thread.");
  module.def("poison_allocations", &tno::set_poisoning, py::arg("enabled"),
             "While enabled, every output and workspace starts as NaN bytes.");
  module.attr("MOST_WINDOW_CELLS") = tno::windows::kMostCells;
  tno::conv2d::bind_query(module);
}
