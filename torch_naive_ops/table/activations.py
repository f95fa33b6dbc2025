"""The elementwise activations."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from .entry import (
    AT_THE_FLOOR,
    Benchmark,
    Op,
    Sample,
    Traffic,
    cpu_benchmark,
    image_benchmark,
    one_input,
    tiny_benchmark,
)

_IMAGES = one_input(64, 256, 32, 32)


def _activation(
    name: str,
    reference: Callable[..., Tensor],
    edge_cases: Sequence[Sample] = (),
    benchmarks: Sequence[Benchmark] = (),
    **traits: Any,
) -> Op:
    return Op(
        name,
        getattr(functional, name),
        reference,
        examples=[one_input(2, 8, 5, 7).but(channels_last=True)],
        edge_cases=[
            one_input(),
            one_input(7),
            *one_input(2, 3, 4, 5).in_both_layouts(),
            one_input(100_003),
            *one_input(3, 5, 67).badly_scaled(),
            *edge_cases,
        ],
        benchmarks=[
            *benchmarks,
            image_benchmark(_IMAGES, AT_THE_FLOOR, AT_THE_FLOOR, gradients=True),
            cpu_benchmark(one_input(16, 256, 32, 32)),
        ],
        variants=[f"{name}_"],
        backward_traffic=Traffic(inputs=1, output=2),
        **traits,
    )


OPS = [
    _activation(
        "relu",
        torch.relu,
        # The activations share their kernel and their host code, so relu stands for all here.
        benchmarks=[
            tiny_benchmark(one_input(1, 8, 4, 4)),
            image_benchmark(_IMAGES, AT_THE_FLOOR, AT_THE_FLOOR, gradients=False),
        ],
        exact_output=True,
        exact_gradients=True,
    ),
    _activation(
        "leaky_relu",
        F.leaky_relu,
        [one_input(3, 11, negative_slope=slope) for slope in (0.2, 0.0, -0.5, 3.0)],
    ),
    _activation("tanh", torch.tanh),
    _activation("sigmoid", torch.sigmoid),
]
