// The eleven launchers of kernels.h, written the textbook way: one thread for each element.
// Copy this file, make it faster, and see how you did:
//
//   torch-naive-ops check --kernels kernels.cu
//   torch-naive-ops bench --kernels kernels.cu
//   torch-naive-ops train --kernels kernels.cu
#include "kernels.h"

constexpr int kThreads = 256;

static int blocks_for(int count) { return (count + kThreads - 1) / kThreads; }

__device__ int thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__global__ void relu_forward(const float* input, float* output, int size) {
  const int i = thread_index();
  if (i < size) output[i] = fmaxf(input[i], 0.0F);
}

void launch_relu_forward(float* input, float* output, int size) {
  relu_forward<<<blocks_for(size), kThreads>>>(input, output, size);
}

__global__ void relu_backward(const float* grad_output, float* grad_input, const float* input,
                              int size) {
  const int i = thread_index();
  if (i < size) grad_input[i] = input[i] > 0.0F ? grad_output[i] : 0.0F;
}

void launch_relu_backward(float* grad_output, float* grad_input, float* input, int size) {
  relu_backward<<<blocks_for(size), kThreads>>>(grad_output, grad_input, input, size);
}

__global__ void maxpool_forward(const float* input, float* output, int* indices, int H, int W,
                                int C) {
  const int i = thread_index();
  if (i >= (H / 2) * (W / 2) * C) return;
  const int c = i % C, w = i / C % (W / 2), h = i / C / (W / 2);
  int winner = (2 * h * W + 2 * w) * C + c;
  for (int dy = 0; dy < 2; ++dy) {
    for (int dx = 0; dx < 2; ++dx) {
      const int cell = ((2 * h + dy) * W + 2 * w + dx) * C + c;
      if (input[cell] > input[winner]) winner = cell;
    }
  }
  output[i] = input[winner];
  indices[i] = winner;
}

void launch_maxpool_forward(float* input, float* output, int* indices, int H, int W, int C) {
  maxpool_forward<<<blocks_for((H / 2) * (W / 2) * C), kThreads>>>(input, output, indices, H, W, C);
}

// Windows do not overlap, so no two threads add to one cell.
__global__ void maxpool_backward(const float* grad_output, float* grad_input, const int* indices,
                                 int size_out) {
  const int i = thread_index();
  if (i < size_out) grad_input[indices[i]] += grad_output[i];
}

void launch_maxpool_backward(float* grad_output, float* grad_input, int* indices, int size_out) {
  maxpool_backward<<<blocks_for(size_out), kThreads>>>(grad_output, grad_input, indices, size_out);
}

__global__ void upsample_forward(const float* input, float* output, int H, int W, int C) {
  const int i = thread_index();
  if (i >= 4 * H * W * C) return;
  const int c = i % C, w = i / C % (2 * W), h = i / C / (2 * W);
  output[i] = input[(h / 2 * W + w / 2) * C + c];
}

void launch_upsample_forward(float* input, float* output, int H, int W, int C) {
  upsample_forward<<<blocks_for(4 * H * W * C), kThreads>>>(input, output, H, W, C);
}

__global__ void upsample_backward(const float* grad_output, float* grad_input, int H, int W,
                                  int C) {
  const int i = thread_index();
  if (i >= H * W * C) return;
  const int c = i % C, w = i / C % W, h = i / C / W;
  float sum = 0.0F;
  for (int dy = 0; dy < 2; ++dy) {
    for (int dx = 0; dx < 2; ++dx) sum += grad_output[((2 * h + dy) * 2 * W + 2 * w + dx) * C + c];
  }
  grad_input[i] = sum;
}

void launch_upsample_backward(float* grad_output, float* grad_input, int H_in, int W_in, int C) {
  const int size = H_in * W_in * C;
  upsample_backward<<<blocks_for(size), kThreads>>>(grad_output, grad_input, H_in, W_in, C);
}

__global__ void mse_loss(const float* output, const float* target, float* loss, int size) {
  const int i = thread_index();
  if (i >= size) return;
  const float difference = output[i] - target[i];
  atomicAdd(loss, difference * difference);
}

void launch_mse_loss(float* output, float* target, float* loss, int size) {
  mse_loss<<<blocks_for(size), kThreads>>>(output, target, loss, size);
}

__global__ void mse_loss_backward(const float* output, const float* target, float* grad_input,
                                  int size) {
  const int i = thread_index();
  if (i < size) grad_input[i] = 2.0F / size * (output[i] - target[i]);
}

void launch_mse_loss_backward(float* output, float* target, float* grad_input, int size) {
  mse_loss_backward<<<blocks_for(size), kThreads>>>(output, target, grad_input, size);
}

__global__ void conv2d_forward(const float* input, float* output, const float* weights,
                               const float* bias, int H, int W, int C_in, int C_out, int K) {
  const int i = thread_index();
  if (i >= H * W * C_out) return;
  const int out = i % C_out, w = i / C_out % W, h = i / C_out / W;
  float sum = bias[out];
  for (int ky = 0; ky < K; ++ky) {
    for (int kx = 0; kx < K; ++kx) {
      const int y = h + ky - K / 2, x = w + kx - K / 2;
      if (y < 0 || y >= H || x < 0 || x >= W) continue;
      for (int in = 0; in < C_in; ++in) {
        sum += input[(y * W + x) * C_in + in] * weights[((out * C_in + in) * K + ky) * K + kx];
      }
    }
  }
  output[i] = sum;
}

void launch_conv2d_naive(float* input, float* output, float* weights, float* bias, int H, int W,
                         int C_in, int C_out, int K) {
  conv2d_forward<<<blocks_for(H * W * C_out), kThreads>>>(input, output, weights, bias, H, W, C_in,
                                                          C_out, K);
}

// Each output hands its gradient to all that it read. Others read the same, hence the atomics.
__global__ void conv2d_backward(const float* grad_output, const float* input, const float* weights,
                                float* grad_input, float* grad_weights, float* grad_bias, int H,
                                int W, int C_in, int C_out, int K) {
  const int i = thread_index();
  if (i >= H * W * C_out) return;
  const int out = i % C_out, w = i / C_out % W, h = i / C_out / W;
  const float gradient = grad_output[i];
  atomicAdd(&grad_bias[out], gradient);
  for (int ky = 0; ky < K; ++ky) {
    for (int kx = 0; kx < K; ++kx) {
      const int y = h + ky - K / 2, x = w + kx - K / 2;
      if (y < 0 || y >= H || x < 0 || x >= W) continue;
      for (int in = 0; in < C_in; ++in) {
        const int cell = (y * W + x) * C_in + in;
        const int tap = ((out * C_in + in) * K + ky) * K + kx;
        atomicAdd(&grad_input[cell], gradient * weights[tap]);
        atomicAdd(&grad_weights[tap], gradient * input[cell]);
      }
    }
  }
}

void launch_conv2d_backward(float* grad_output, float* input, float* weights, float* grad_input,
                            float* grad_weights, float* grad_bias, int H, int W, int C_in,
                            int C_out, int K) {
  conv2d_backward<<<blocks_for(H * W * C_out), kThreads>>>(
      grad_output, input, weights, grad_input, grad_weights, grad_bias, H, W, C_in, C_out, K);
}

__global__ void adam_update(float* weights, const float* grad, float* m, float* v, int size,
                            int step, float alpha, float beta1, float beta2, float epsilon) {
  const int i = thread_index();
  if (i >= size) return;
  m[i] = beta1 * m[i] + (1.0F - beta1) * grad[i];
  v[i] = beta2 * v[i] + (1.0F - beta2) * grad[i] * grad[i];
  const float m_hat = m[i] / (1.0F - powf(beta1, step));
  const float v_hat = v[i] / (1.0F - powf(beta2, step));
  weights[i] -= alpha * m_hat / (sqrtf(v_hat) + epsilon);
}

void launch_adam_update(float* weights, float* grad, float* m, float* v, int size, int step,
                        float alpha, float beta1, float beta2, float epsilon) {
  adam_update<<<blocks_for(size), kThreads>>>(weights, grad, m, v, size, step, alpha, beta1, beta2,
                                              epsilon);
}
