#include "ops/conv2d/query.h"

#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>

#include <string>
#include <variant>

#include "binding/rebuild.h"
#include "ops/activation/op.h"
#include "ops/conv2d/choose.h"
#include "ops/conv2d/layer.h"

namespace py = pybind11;

namespace tno::conv2d {
namespace {

using Shape = std::array<int64_t, 4>;
using Pair = std::array<int64_t, 2>;
using Answer = std::pair<const char*, const char*>;

constexpr const char* kName = "conv_kernel";
constexpr GpuInfo kH100{0, 90, 132, 227 * 1024};

Answer conv_kernel(const Shape& input, const Shape& weight, const py::handle& dtype,
                   const Pair& stride, const std::variant<Pair, std::string>& padding,
                   const Pair& dilation, int64_t groups, bool upsample,
                   const std::string& activation, double slope, bool pool,
                   std::optional<c10::DeviceIndex> device, bool assume_h100) {
  if (!THPDtype_Check(dtype.ptr())) throw py::type_error("conv_kernel: expected a torch.dtype");
  const at::ScalarType type = reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
  check_floating(kName, "the call", type);
  const Pair* numbers = std::get_if<Pair>(&padding);
  Geometry geometry = make_geometry(kName, stride, numbers ? *numbers : Pair{}, dilation, groups);
  if (numbers == nullptr) {
    geometry = with_named_padding(kName, geometry, std::get<std::string>(padding),
                                  c10::fromIntArrayRefSlow(weight));
  }
  const Fusion fusion{upsample, {activation::kind_named(kName, activation), slope}, pool};
  TORCH_CHECK(kWithCuda || assume_h100, built_without_cuda());
  const GpuInfo& gpu = assume_h100 ? kH100 : gpu_info({at::kCUDA, device.value_or(-1)});

  const Precision precision{type, std::nullopt};
  const auto family = [&](const Plan& plan) { return choose_by_kind(plan.problem, gpu).text; };
  const Plan fused = plan_for(input, weight, geometry, fusion, precision, gpu);
  if (fused.fits()) return {family(fused), nullptr};
  const Plan apart = plan_for(convolved_size(input, fusion), weight, geometry, {}, precision, gpu);
  return apart.fits() ? Answer{family(apart), fused.why_not()} : Answer{"naive", apart.why_not()};
}

}  // namespace

void bind_query(py::module_& module) {
  using namespace py::literals;
  module.def(
      kName, &conv_kernel, "input_shape"_a, "weight_shape"_a, "dtype"_a, py::kw_only(),
      "stride"_a = Pair{1, 1}, "padding"_a = "same", "dilation"_a = Pair{1, 1}, "groups"_a = 1,
      "upsample"_a = false, "activation"_a = "identity", "negative_slope"_a = 0.01,
      "pool"_a = false, "device"_a = py::none(), "assume_h100"_a = false,
      "Returns (family, reason) for a conv2d or conv_block call on CUDA that computes in\n"
      "`dtype`. The reason is None if one tuned kernel takes the whole call. Otherwise it says\n"
      "why the family is 'naive', or why a tuned convolution runs apart from the block's\n"
      "other steps. `device` is a GPU's index; `assume_h100` answers without a GPU.\n"
      "This is the forward pass's usual family: a call may go to one estimated to be faster.");
  module.def("use_conv_estimates", &use_estimates, "enabled"_a,
             "Whether a convolution may leave its usual family. On by default; for tests.");
}

}  // namespace tno::conv2d
