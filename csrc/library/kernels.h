// Eleven plain launchers, enough to train a convolutional autoencoder. Write your own and give them
// to `torch-naive-ops check --kernels`, or link to ours with `torch-naive-ops flags`.
//
// Pointers are device pointers. An image is one H x W x C array of floats, channels innermost. Work
// goes on the default stream. The caller zeroes whatever a launcher adds to.
#pragma once

// Exported even from a library that hides its other symbols.
#pragma GCC visibility push(default)

void launch_relu_forward(float* input, float* output, int size);
void launch_relu_backward(float* grad_output, float* grad_input, float* input, int size);

// 2x2 windows, so output and indices are H/2 x W/2 x C. An index is a flat offset into the input.
void launch_maxpool_forward(float* input, float* output, int* indices, int H, int W, int C);
// Adds each gradient at its index. No index occurs twice.
void launch_maxpool_backward(float* grad_output, float* grad_input, int* indices, int size_out);

// Nearest neighbour, to 2H x 2W x C.
void launch_upsample_forward(float* input, float* output, int H, int W, int C);
// Writes the sum of each four gradients. H_in and W_in are the small image's.
void launch_upsample_backward(float* grad_output, float* grad_input, int H_in, int W_in, int C);

// Adds the sum of the squared differences to *loss.
void launch_mse_loss(float* output, float* target, float* loss, int size);
// Writes the gradient of their mean: 2 / size * (output - target).
void launch_mse_loss_backward(float* output, float* target, float* grad_input, int size);

// Weights are [C_out][C_in][K][K]. K is odd, and the image is padded with K/2 zeros.
void launch_conv2d_naive(float* input, float* output, float* weights, float* bias, int H, int W,
                         int C_in, int C_out, int K);
// Adds to all three gradients.
void launch_conv2d_backward(float* grad_output, float* input, float* weights, float* grad_input,
                            float* grad_weights, float* grad_bias, int H, int W, int C_in,
                            int C_out, int K);

// One step of torch's Adam with learning rate alpha. `step` counts from 1.
void launch_adam_update(float* weights, float* grad, float* m, float* v, int size, int step,
                        float alpha, float beta1, float beta2, float epsilon);

// Only our library has these two; a file of your own needs neither.
extern "C" {
// A launcher that fails says why on stderr. This returns the calling thread's latest such message
// and forgets it, or null. The text lasts until the thread's next failure.
const char* tno_take_error();
// Lets convolutions round their operands to TF32, which is faster. Off at the start.
void tno_allow_tf32(bool allowed);
}

#pragma GCC visibility pop
