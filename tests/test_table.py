"""The op table is complete, and its samples can tell right from wrong."""

import re
from pathlib import Path

import pytest
import torch
from generic import each_op

import torch_naive_ops as tno
from torch_naive_ops.checking import Trial
from torch_naive_ops.table import OPS, PRECISIONS


def public_ops_without_an_entry():
    registered = {
        match[1]
        for name in torch._C._dispatch_get_all_op_names()
        if (match := re.match(r"naive_ops::([^_.][^.]*)", name))
    }
    assert registered >= set(OPS)
    return registered - {name for op in OPS.values() for name in (op.name, *op.variants)}


def test_every_registered_op_has_an_entry():
    assert not public_ops_without_an_entry()


def test_a_registered_op_with_no_entry_is_noticed():
    with torch.library._scoped_library("naive_ops", "FRAGMENT") as library:
        library.define("stray(Tensor input) -> Tensor")
        assert "stray" in public_ops_without_an_entry()


@each_op
def test_every_entry_is_exported_timed_and_documented(op):
    if op.differentiable:
        assert op.name in tno.__all__
    assert {benchmark.device for benchmark in op.benchmarks} == {"cuda", "cpu"}
    manual = (Path(__file__).parents[1] / "docs" / "ops.md").read_text(encoding="utf-8")
    assert re.search(rf"`[\w.]*{op.name}\(", manual, re.IGNORECASE)


@each_op
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_zeros_fail_for_every_output_and_gradient(op, precision):
    """A sample whose right answer were zero would pass a kernel that does nothing."""
    for sample in op.samples:
        # One value may well be negative, or saturate; so may all those of 1e8.
        if sample.gpu_only or sample.elements == 1 or sample.values == "large":
            continue
        trial = Trial(op, sample, PRECISIONS[precision], "cpu")
        dtype = trial.precision.dtype
        zeros = {name: torch.zeros_like(t, dtype=dtype) for name, t in trial.expected.items()}
        passing = [each.name for each in trial.deviations(zeros) if each.passed]
        assert not passing, f"{sample}: {passing}"


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_few_outputs_of_a_block_are_left_without_a_gradient(precision):
    op = OPS["conv_block"]
    for sample in op.examples:
        grad_output = Trial(op, sample, PRECISIONS[precision], "cpu").grad_output
        assert (grad_output == 0).float().mean() < 0.25
