"""The heat stencil."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .. import functional
from .entry import (
    AT_THE_FLOOR,
    Benchmark,
    Op,
    Target,
    cpu_benchmark,
    floor_benchmark,
    one_input,
    shape_text,
    tiny_benchmark,
)


def _step(grid: Tensor) -> Tensor:
    up, down = grid[..., :-2, 1:-1], grid[..., 2:, 1:-1]
    left, right = grid[..., 1:-1, :-2], grid[..., 1:-1, 2:]
    result = grid.clone(memory_format=torch.contiguous_format)
    result[..., 1:-1, 1:-1] = 0.25 * (((up + down) + left) + right)
    return result


def _heat_steps(grid: Tensor, steps: int, step: Callable[[Tensor], Tensor] = _step) -> Tensor:
    for _ in range(steps):
        grid = step(grid)
    return grid


def _many_steps(
    kind: str, side: int, steps: int, target: Target | None, *, gradients: bool = False
) -> Benchmark:
    label = f"{shape_text((side, side))}, {steps} steps"
    sample = one_input(side, side, steps=steps)
    # Only the first step of many can find the cache cold, so two sets of data are enough.
    return Benchmark(label, sample, {"float32": target}, gradients, kind, copies=2)


HEAT_STEPS = Op(
    "heat_steps",
    functional.heat_steps,
    _heat_steps,
    examples=[one_input(2, 3, 9, 16, steps=3), one_input(3, 11, 8, steps=1)],
    edge_cases=[
        one_input(3, 3, steps=2),
        one_input(2, 5, steps=2),
        one_input(4, 5, steps=0),
        one_input(2, 5, 4, steps=5),
        one_input(2, 1, 2, 17, 19, steps=1),
        one_input(2, 45, 37, steps=8),
        one_input(150, 300, steps=45).but(gpu_only=True),
        *(one_input(2, 600, 1031, steps=steps).but(gpu_only=True) for steps in (1, 7)),
        one_input(500, 601, steps=41).but(gpu_only=True),
        one_input(1100, 1032, steps=1).but(gpu_only=True),
        one_input(3000, 17, 19, steps=3).but(gpu_only=True),
        one_input(70_000, 10, steps=3).but(gpu_only=True),
        *one_input(2, 9, 12, steps=4).badly_scaled(),
    ],
    invalid=[
        (one_input(5, steps=1), "grid.*2 dimensions"),
        (one_input(4, 4, steps=-1), "steps.*-1"),
    ],
    benchmarks=[
        _many_steps("large", 8192, 100, Target(each=10)),
        _many_steps("small", 1024, 1000, Target(each=6)),
        _many_steps("large", 4096, 40, None, gradients=True),
        Benchmark(
            "8192x8192",
            one_input(8192, 8192, steps=1),
            {"float32": AT_THE_FLOOR, "bfloat16": AT_THE_FLOOR},
            kind="one step",
        ),
        floor_benchmark(one_input(8191, 8191, steps=1), "one step", gradients=False),
        floor_benchmark(one_input(8192, 8192, steps=2), "few steps", gradients=False),
        tiny_benchmark(one_input(8, 8, steps=1)),
        cpu_benchmark(one_input(512, 512, steps=20), "512x512, 20 steps"),
    ],
    extra_backends=["halo", "tile"],
    compile_in_parts=lambda compiled: functools.partial(_heat_steps, step=compiled(_step)),
    # Each step adds two bits after the point, and float32 has 24.
    whole_numbers=lambda sample: 8 if sample.options["steps"] <= 8 else 0,
)

OPS = [HEAT_STEPS]
