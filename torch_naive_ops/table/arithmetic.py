"""Elementwise arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import functional
from .entry import (
    Benchmark,
    Op,
    Sample,
    Shape,
    Traffic,
    cpu_benchmark,
    floor_benchmark,
    one_input,
    tiny_benchmark,
)

_IMAGES = (64, 256, 32, 32)
_ODD = (4_097, 4_099)


def _pair(a: Shape, b: Shape) -> Sample:
    return Sample({"input": a, "b": b})


def _binary(
    name: str,
    reference: Callable[..., Tensor],
    benchmarks: Sequence[Benchmark],
    backward_traffic: Traffic,
    examples: Sequence[Sample] = (),
) -> Op:
    per_channel = _pair(_IMAGES, (256, 1, 1))
    return Op(
        name,
        getattr(functional, name),
        reference,
        examples=[_pair((2, 8, 5, 1), (8, 1, 7)).but(channels_last=True), *examples],
        edge_cases=[
            one_input(7, b=0.3),
            _pair((2, 3), (2, 3)),
            _pair((3,), (4, 3)),
            _pair((2, 1, 2), (3, 1)),
            _pair((3, 37), ()),
            _pair((150_003,), (150_003,)),
            _pair((301, 264), (264,)),
            _pair((5, 20_011), (5, 1)),
            _pair((523, 515), (515,)),
            _pair((65, 45, 7, 7), (45, 1, 1)),
            _pair((3, 1_001, 7, 7), (3, 1_001, 1, 1)),
            *_pair((6, 24, 8, 12), (24, 1, 1)).in_both_layouts(),
            *_pair((6, 3, 7, 7), (6, 3, 1, 1)).in_both_layouts(),
            *_pair((3, 5, 67), (3, 5, 1)).badly_scaled(),
        ],
        invalid=[(_pair((2, 3), (2,)), r"b to broadcast with a's shape \[2, 3\], got \[2\]")],
        benchmarks=[
            *benchmarks,
            floor_benchmark(one_input(*_ODD, b=0.3), "number", gradients=False),
            floor_benchmark(_pair((16_384, 1_024), (1_024,)), "broadcast"),
            floor_benchmark(per_channel, "broadcast"),
            floor_benchmark(per_channel.but(channels_last=True), "broadcast"),
            floor_benchmark(_pair(_ODD, _ODD[1:]), "odd broadcast"),
            floor_benchmark(_pair((256, 1_024, 7, 7), (1_024, 1, 1)), "odd broadcast"),
            tiny_benchmark(_pair((8, 16), (8, 16))),
            cpu_benchmark(_pair((16, 256, 32, 32), (256, 1, 1))),
        ],
        whole_numbers=lambda sample: 0 if sample.options else 4,
        backward_traffic=backward_traffic,
    )


def _unary(name: str, edge_cases: Sequence[Sample], margin: float = 0, **traits: Any) -> Op:
    def sample(*shape: int) -> Sample:
        return one_input(*shape).but(margin=margin)

    return Op(
        name,
        getattr(functional, name),
        getattr(torch, name),
        examples=[sample(2, 8, 5, 7).but(channels_last=True)],
        edge_cases=[sample(), sample(7), sample(3, 5), sample(200_003), *edge_cases],
        benchmarks=[floor_benchmark(sample(*_ODD)), cpu_benchmark(sample(16, 256, 32, 32))],
        backward_traffic=Traffic(inputs=1, output=2),
        **traits,
    )


OPS = [
    _binary(
        "add",
        lambda a, b: a + b,
        [floor_benchmark(_pair(_ODD, _ODD), gradients=False)],
        backward_traffic=Traffic(inputs=0, output=1),
    ),
    _binary(
        "mul",
        lambda a, b: a * b,
        [floor_benchmark(_pair(_ODD, _ODD))],
        examples=[_pair((2, 8, 5, 7), (8, 1, 1)).but(channels_last=True)],
        backward_traffic=Traffic(inputs=2, output=1),
    ),
    _unary("reciprocal", one_input(3, 5, 67).but(margin=1).badly_scaled(), margin=0.05),
    _unary(
        "abs",
        one_input(3, 5, 67).badly_scaled(),
        exact_output=True,
        exact_gradients=True,
    ),
]
