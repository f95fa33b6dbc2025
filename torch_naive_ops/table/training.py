"""The loss and the optimizer."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional, optim
from .entry import (
    AT_THE_FLOOR,
    Benchmark,
    Op,
    Sample,
    Shape,
    Target,
    Traffic,
    cpu_benchmark,
    image_benchmark,
    tiny_benchmark,
)


def _pair(*shape: int, **options: Any) -> Sample:
    return Sample({"input": shape, "target": shape}, options)


MSE_LOSS = Op(
    "mse_loss",
    functional.mse_loss,
    F.mse_loss,
    examples=[
        _pair(2, 8, 5, 7).but(channels_last=True),
        _pair(2, 8, 5, 7, reduction="none").but(channels_last=True),
    ],
    edge_cases=[
        _pair(),
        _pair(7, reduction="none"),
        _pair(3, 5, reduction="sum"),
        *_pair(2, 3, 4, 5).in_both_layouts(),
        _pair(5_003, reduction="sum"),
        _pair(300_007),
        *_pair(3, 5, 67).badly_scaled(),
    ],
    invalid=[
        (Sample({"input": (2, 3), "target": (2, 4)}), "target"),
        (_pair(3, reduction="median"), "reduction"),
    ],
    benchmarks=[
        image_benchmark(_pair(64, 256, 32, 32), AT_THE_FLOOR, AT_THE_FLOOR, gradients=False),
        image_benchmark(_pair(64, 256, 32, 32), AT_THE_FLOOR, AT_THE_FLOOR, gradients=True),
        tiny_benchmark(_pair(1, 8, 4, 4)),
        cpu_benchmark(_pair(16, 256, 32, 32)),
    ],
    backward_traffic=Traffic(inputs=2),
)


def _parameters(*shapes: Shape, **options: Any) -> Sample:
    """Parameters, and then a gradient for each."""
    roles = ("param", "grad")
    return Sample(
        {f"{role}{i}": shape for role in roles for i, shape in enumerate(shapes)}, options
    )


def _adam_stepper(
    *tensors: Tensor, backend: str | None = None, fused: bool = True, **options: Any
) -> Callable[[], object]:
    params, grads = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    if backend is None:
        return torch.optim.Adam(params, fused=fused, **options).step
    return optim.Adam(params, backend=backend, **options).step


def _three_adam_steps(*tensors: Tensor, **options: Any) -> Tensor:
    """All the parameters after three steps. The gradients vary, or the betas would cancel out."""
    copies = [tensor.clone() for tensor in tensors]
    count = len(copies) // 2
    step = _adam_stepper(*copies, **options)
    for factor in (1, -0.5, 4):
        for grad in copies[count:]:
            grad.mul_(factor)
        step()
    return torch.cat([param.flatten() for param in copies[:count]])


# Steps as large as the parameters, so that an error in them shows in 16 bits too.
_BOLD = {"lr": 0.25}
_RAGGED: Sequence[Shape] = [(8, 3, 3, 3), (5,), (), (4_099,)]
_AUTOENCODER = _parameters(
    *(
        shape
        for inputs, outputs in ((3, 256), (256, 128), (128, 128), (128, 256), (256, 3))
        for shape in ((outputs, inputs, 3, 3), (outputs,))
    )
)
_MANY = _parameters(*[(16_384,)] * 300)
_TWICE = {"float32": Target(each=2)}

ADAM = Op(
    "adam",
    functools.partial(_three_adam_steps, backend="auto"),
    functools.partial(_three_adam_steps, fused=False),
    examples=[_parameters(*_RAGGED, **_BOLD).but(channels_last=True)],
    edge_cases=[
        _parameters(*_RAGGED, **_BOLD, betas=(0.5, 0.75), eps=0.125),
        _parameters(*_RAGGED, **_BOLD, weight_decay=0.5),
        _parameters(*_RAGGED, **_BOLD, weight_decay=0.5, decoupled_weight_decay=True),
        _parameters(*_RAGGED, **_BOLD, betas=(0.5, 0.5), amsgrad=True, maximize=True),
        _parameters(*[(size,) for size in range(1, 150)], (70_001,), **_BOLD),
        *_parameters((3, 5, 67), **_BOLD).badly_scaled(),
    ],
    benchmarks=[
        Benchmark("autoencoder", _AUTOENCODER, _TWICE),
        Benchmark("300 tensors of 16k", _MANY, _TWICE),
        Benchmark("64M values", _parameters((2**26,)), {"float32": AT_THE_FLOOR}, kind="large"),
        Benchmark("autoencoder", _AUTOENCODER, _TWICE, clock="wall"),
        Benchmark("300 tensors of 16k", _MANY, _TWICE, clock="wall"),
        cpu_benchmark(_AUTOENCODER, "autoencoder", gradients=False),
    ],
    stepper=_adam_stepper,
    # Reads a parameter, its gradient and two moments; writes all but the gradient.
    forward_traffic=Traffic(inputs=3.5, output=0),
)

OPS = [MSE_LOSS, ADAM]
