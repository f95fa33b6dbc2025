// A plain CUDA program on our library, with no torch and no Python when it runs:
//
//   nvcc plain.cu $(torch-naive-ops flags) -o plain && ./plain
//
// It passes each activation to a kernel of its own as a function pointer, and then fits a
// convolution to a blur with the launchers of kernels.h.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "activations.h"
#include "kernels.h"

static void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  std::fprintf(stderr, "CUDA: %s\n", cudaGetErrorString(status));
  std::exit(2);
}

// Floats on the GPU.
struct Array {
  float* data = nullptr;
  int size;

  explicit Array(const std::vector<float>& values) : size(static_cast<int>(values.size())) {
    check(cudaMalloc(&data, bytes()));
    check(cudaMemcpy(data, values.data(), bytes(), cudaMemcpyHostToDevice));
  }
  explicit Array(int count) : Array(std::vector<float>(count)) {}
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;
  ~Array() { cudaFree(data); }

  size_t bytes() const { return size * sizeof(float); }
  void zero() const { check(cudaMemsetAsync(data, 0, bytes())); }

  std::vector<float> read() const {
    std::vector<float> values(size);
    check(cudaMemcpy(values.data(), data, bytes(), cudaMemcpyDeviceToHost));
    return values;
  }
};

__global__ void apply(tno::ActivationFunction function, const float* input, float* output) {
  output[threadIdx.x] = function(input[threadIdx.x]);
}

static bool activations_agree() {
  constexpr int kPoints = 513;
  std::vector<float> points(kPoints);
  for (int i = 0; i < kPoints; ++i) points[i] = 2.0F * i / (kPoints - 1) - 1;
  const Array input(points), output(kPoints);

  bool agree = true;
  for (const int id : {1, -1, 2, -2, 3, -3, 4, -4, 6, -6}) {
    apply<<<1, kPoints>>>(tno::device_activation_function(id), input.data, output.data);
    check(cudaGetLastError());
    const std::vector<float> on_gpu = output.read();
    const tno::ActivationFunction on_cpu = tno::activation_function(id);
    float largest = 0;
    for (int i = 0; i < kPoints; ++i) {
      const float difference = std::fabs(on_gpu[i] - on_cpu(points[i]));
      largest = std::max(largest, difference);
      agree = agree && difference <= 1e-6F;
    }
    std::printf("activation %2d: the CPU and the GPU differ by at most %.1e\n", id, largest);
  }
  return agree;
}

static bool learns_a_blur() {
  constexpr int kSide = 32, kChannels = 8, kTaps = 3, kSteps = 300;
  constexpr int kCells = kSide * kSide * kChannels;
  constexpr int kWeights = kChannels * kChannels * kTaps * kTaps;
  std::vector<float> noise(kCells);
  for (int i = 0; i < kCells; ++i) noise[i] = static_cast<float>(std::sin(0.37 * i * i));
  const Array input(noise), blur(std::vector<float>(kWeights, 0.1F)), bias(kChannels);
  const Array target(kCells), output(kCells), grad_output(kCells), grad_input(kCells), loss(1);
  const Array weights(kWeights), grad_weights(kWeights), grad_bias(kChannels);
  const Array m(kWeights), v(kWeights);

  launch_conv2d_naive(input.data, target.data, blur.data, bias.data, kSide, kSide, kChannels,
                      kChannels, kTaps);
  tno_allow_tf32(true);
  std::vector<float> losses;
  for (int step = 1; step <= kSteps; ++step) {
    for (const Array* sum : {&loss, &grad_input, &grad_weights, &grad_bias}) sum->zero();
    launch_conv2d_naive(input.data, output.data, weights.data, bias.data, kSide, kSide, kChannels,
                        kChannels, kTaps);
    launch_mse_loss(output.data, target.data, loss.data, kCells);
    launch_mse_loss_backward(output.data, target.data, grad_output.data, kCells);
    launch_conv2d_backward(grad_output.data, input.data, weights.data, grad_input.data,
                           grad_weights.data, grad_bias.data, kSide, kSide, kChannels, kChannels,
                           kTaps);
    launch_adam_update(weights.data, grad_weights.data, m.data, v.data, kWeights, step, 0.01F, 0.9F,
                       0.999F, 1e-8F);
    if (tno_take_error() != nullptr) return false;
    losses.push_back(loss.read()[0] / kCells);
  }
  std::printf("blur: the loss went from %.1e to %.1e\n", losses.front(), losses.back());
  return losses.back() < 1e-3F * losses.front();
}

int main() { return activations_agree() && learns_a_blur() ? 0 : 1; }
