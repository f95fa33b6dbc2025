"""Naive and tuned CUDA kernels for PyTorch, each a real autograd op."""

from . import nn, optim
from .conversion import convert, explain
from .functional import (
    abs,
    activation,
    add,
    conv2d,
    conv_block,
    heat_steps,
    insert,
    leaky_relu,
    matmul,
    max_pool2d,
    mse_loss,
    mul,
    reciprocal,
    relu,
    sigmoid,
    softmax,
    tanh,
    transpose,
    upsample_nearest2d,
)
from .launchers import load

__all__ = [
    "abs",
    "activation",
    "add",
    "conv2d",
    "conv_block",
    "convert",
    "explain",
    "heat_steps",
    "insert",
    "leaky_relu",
    "load",
    "matmul",
    "max_pool2d",
    "mse_loss",
    "mul",
    "nn",
    "optim",
    "reciprocal",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
    "transpose",
    "upsample_nearest2d",
]
