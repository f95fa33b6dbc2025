"""The hardware floor: the time that a case's least traffic, or least arithmetic, must take."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from .cases import Case


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: Mapping[int, float]
    """The dense tensor-core peak by the size of an element; empty where it is not known."""


_HOPPER_SXM_PEAKS = {2: 989e12, 4: 494e12, 8: 67e12}
# What kernels can reach of the memory bus's nominal rate: 3.0 of an H100's 3.35 TB/s.
_REACHABLE = 0.9


def gpu_limits() -> Limits:
    gpu = torch.cuda.get_device_properties()
    if gpu.name == "NVIDIA H100 80GB HBM3":
        return Limits(3.0e12, _HOPPER_SXM_PEAKS)
    # Two transfers a clock, which torch gives in kHz, on a bus whose width it gives in bits.
    nominal = 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8
    return Limits(_REACHABLE * nominal, _HOPPER_SXM_PEAKS if gpu.name == "NVIDIA H200" else {})


def bytes_moved(case: Case, output_elements: int) -> int:
    passes = [case.op.forward_traffic] + [case.op.backward_traffic] * case.benchmark.gradients
    inputs = case.benchmark.sample.elements
    elements = sum(each.inputs * inputs + each.output * output_elements for each in passes)
    return round(elements * case.precision.dtype.itemsize)


def floor_us(case: Case, output_elements: int, limits: Limits) -> float:
    seconds = bytes_moved(case, output_elements) / limits.bytes_per_second
    if peak := limits.flops_per_second.get(case.precision.dtype.itemsize):
        flops = case.op.flops(case.benchmark.sample) * (3 if case.benchmark.gradients else 1)
        seconds = max(seconds, flops / peak)
    return seconds * 1e6
