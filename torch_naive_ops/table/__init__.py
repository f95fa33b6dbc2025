"""The op table: one entry for each op, which drives `check`, `bench` and the generic tests.

To add an op, write an `Op` in its family's file and list it in that file's `OPS`.
"""

from . import activations, arithmetic, convolution, heat, matmul, rearranging, resampling, training
from .entry import Benchmark, Op, Sample, Target
from .precision import PRECISIONS, Precision

OPS: dict[str, Op] = {
    op.name: op
    for family in (
        convolution,
        matmul,
        resampling,
        activations,
        arithmetic,
        rearranging,
        training,
        heat,
    )
    for op in family.OPS
}

__all__ = ["OPS", "PRECISIONS", "Benchmark", "Op", "Precision", "Sample", "Target"]
