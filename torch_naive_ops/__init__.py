"""Naive and tuned CUDA kernels for PyTorch, each a real autograd op."""

from . import nn, optim
from .conversion import convert, explain
from .functional import (
    conv2d,
    conv_block,
    heat_steps,
    leaky_relu,
    matmul,
    max_pool2d,
    mse_loss,
    relu,
    sigmoid,
    tanh,
    upsample_nearest2d,
)
from .launchers import load

__all__ = [
    "conv2d",
    "conv_block",
    "convert",
    "explain",
    "heat_steps",
    "leaky_relu",
    "load",
    "matmul",
    "max_pool2d",
    "mse_loss",
    "nn",
    "optim",
    "relu",
    "sigmoid",
    "tanh",
    "upsample_nearest2d",
]
