// One call of an op: its checks, and the choice of the kernel that runs it.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string_view>

#include "binding/build.h"
#include "binding/device.h"
#include "binding/probes.h"

// Raises "<op>: expected <the rest>". The message is only built on failure.
#define TNO_EXPECT(condition, op, ...) TORCH_CHECK(condition, op, ": expected ", __VA_ARGS__)

namespace tno {

enum class Backend : uint8_t { kAuto, kNaive, kTuned };

Backend parse_backend(const char* op, std::string_view backend);

// The name that Python users know, such as "torch.float32".
std::string dtype_name(at::ScalarType dtype);

void check_floating(const char* op, const char* argument, at::ScalarType dtype);
inline void check_floating(const char* op, const char* argument, const at::Tensor& tensor) {
  check_floating(op, argument, tensor.scalar_type());
}
// (N, C, H, W), or (C, H, W) unbatched.
void check_image(const char* op, const char* argument, const at::Tensor& tensor);

class Call {
 public:
  // Checks the backend, and that `input` has one of the four dtypes. The call runs on its device.
  Call(const char* op, std::string_view backend, const at::Tensor& input,
       const char* argument = "input");

  const char* op() const { return op_; }
  Backend backend() const { return backend_; }
  c10::Device device() const { return device_; }

  void check_device(const char* argument, const at::Tensor& tensor) const;
  void check_device_and_dtype(const char* argument, const at::Tensor& tensor) const;

  // Runs cpu(), naive(context) or tuned(context); for meta tensors, none of them. `why_not_tuned`
  // is null if a tuned kernel fits this call.
  template <class Cpu, class Naive, class Tuned>
  void run(const Cpu& cpu, const Naive& naive, const Tuned& tuned,
           const char* why_not_tuned = nullptr, const char* tuned_family = "tuned") const {
    if (device_.is_meta()) return;
    const bool use_tuned = takes_tuned(why_not_tuned);
    if (device_.is_cpu()) {
      log_kernel("cpu");
      cpu();
    } else if constexpr (kWithCuda) {
      log_kernel(use_tuned ? tuned_family : "naive");
      use_tuned ? with_context(device_, tuned) : with_context(device_, naive);
    }
  }

  // Raises if the caller demanded a tuned kernel and none fits.
  bool takes_tuned(const char* why_not_tuned) const;

 private:
  const char* op_;
  const char* argument_;
  Backend backend_;
  c10::Device device_;
  at::ScalarType dtype_;
};

}  // namespace tno
