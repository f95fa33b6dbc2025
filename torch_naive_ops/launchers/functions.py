"""Autograd functions over launchers. Batches are (N, H, W, C), and go one image at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from .library import Library

# Launchers may count on whole allocations, for their vector accesses.
_ALIGNED_BYTES = 64


def dense(tensor: Tensor) -> Tensor:
    """The tensor or a copy of it, as a launcher can read it."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNED_BYTES == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _zeros(like: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """A batch whose every image is aligned. All outputs start as zeros, so a launcher may add."""
    cells, step = math.prod(shape[1:]), _ALIGNED_BYTES // dtype.itemsize
    if cells % step == 0:
        return like.new_zeros(shape, dtype=dtype)
    padded = like.new_zeros((shape[0], math.ceil(cells / step) * step), dtype=dtype)
    return padded[:, :cells].view(*shape)


def _unpadded(batch: Tensor) -> Tensor:
    return batch.clone(memory_format=torch.contiguous_format) if batch._is_view() else batch


def _each_image(
    library: Library, name: str, batches: Sequence[Tensor], *rest: Tensor | int
) -> None:
    for images in zip(*batches, strict=True):
        library.launch(name, *map(dense, images), *rest)


class Relu(Function):
    @staticmethod
    def forward(ctx: Any, library: Library, input: Tensor) -> Tensor:
        ctx.library = library
        ctx.save_for_backward(input)
        output = input.new_zeros(input.shape)
        if input.numel():
            library.launch("launch_relu_forward", dense(input), output, input.numel())
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (input,) = ctx.saved_tensors
        grad_input = input.new_zeros(input.shape)
        if input.numel():
            arguments = (dense(grad_output), grad_input, dense(input), input.numel())
            ctx.library.launch("launch_relu_backward", *arguments)
        return None, grad_input


class MaxPool(Function):
    @staticmethod
    def forward(ctx: Any, library: Library, input: Tensor) -> tuple[Tensor, Tensor]:
        count, height, width, channels = ctx.shape = input.shape
        pooled = (count, height // 2, width // 2, channels)
        output, indices = _zeros(input, pooled), _zeros(input, pooled, torch.int32)
        batches = (input.contiguous(), output, indices)
        _each_image(library, "launch_maxpool_forward", batches, height, width, channels)
        ctx.library = library
        ctx.save_for_backward(indices)
        ctx.mark_non_differentiable(indices)
        return _unpadded(output), indices

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (indices,) = ctx.saved_tensors
        grad_input = _zeros(grad_output, ctx.shape)
        batches = (grad_output.contiguous(), grad_input, indices)
        _each_image(ctx.library, "launch_maxpool_backward", batches, math.prod(indices.shape[1:]))
        return None, grad_input


class Upsample(Function):
    @staticmethod
    def forward(ctx: Any, library: Library, input: Tensor) -> Tensor:
        count, height, width, channels = ctx.shape = input.shape
        ctx.library = library
        output = _zeros(input, (count, 2 * height, 2 * width, channels))
        batches = (input.contiguous(), output)
        _each_image(library, "launch_upsample_forward", batches, height, width, channels)
        return _unpadded(output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_input = _zeros(grad_output, ctx.shape)
        batches = (grad_output.contiguous(), grad_input)
        _each_image(ctx.library, "launch_upsample_backward", batches, *ctx.shape[1:])
        return None, grad_input


class MeanSquaredError(Function):
    @staticmethod
    def forward(ctx: Any, library: Library, is_sum: bool, input: Tensor, target: Tensor) -> Tensor:
        """`is_sum` says what the launcher returns."""
        ctx.library = library
        ctx.save_for_backward(input, target)
        loss = input.new_zeros(())
        library.launch("launch_mse_loss", dense(input), dense(target), loss, input.numel())
        return loss / input.numel() if is_sum else loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        input, target = ctx.saved_tensors
        gradient = input.new_zeros(input.shape)
        arguments = (dense(input), dense(target), gradient, input.numel())
        ctx.library.launch("launch_mse_loss_backward", *arguments)
        gradient *= grad_loss
        return None, None, gradient, -gradient if ctx.needs_input_grad[3] else None


class Convolution(Function):
    @staticmethod
    def forward(ctx: Any, library: Library, input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.library, ctx.sizes = library, (*input.shape[1:], len(weight), weight.shape[-1])
        ctx.save_for_backward(input, weight)
        output = _zeros(input, (*input.shape[:-1], len(weight)))
        batches, shared = (input.contiguous(), output), (dense(weight), dense(bias))
        _each_image(library, "launch_conv2d_naive", batches, *shared, *ctx.sizes)
        return _unpadded(output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        grad_input = _zeros(input, input.shape)
        grad_weight, grad_bias = weight.new_zeros(weight.shape), weight.new_zeros(len(weight))
        weight = dense(weight)
        for *images, result in zip(grad_output.contiguous(), input, grad_input, strict=True):
            # Some launchers overwrite these two, so the sum over the batch is taken here.
            own = torch.zeros_like(grad_weight), torch.zeros_like(grad_bias)
            arguments = (*map(dense, images), weight, result, *own, *ctx.sizes)
            ctx.library.launch("launch_conv2d_backward", *arguments)
            grad_weight += own[0]
            grad_bias += own[1]
        return None, grad_input, grad_weight, grad_bias
