"""Bad input raises an error that names the op and the cause, writes nothing and breaks nothing."""

import re

import pytest
import torch
from generic import DIFFERENTIABLE, assert_accurate, default_trial, each_op

from torch_naive_ops.checking import make_tensors
from torch_naive_ops.table import OPS, PRECISIONS

each_op_of_several_tensors = pytest.mark.parametrize(
    "op", [op for op in DIFFERENTIABLE if len(op.examples[0].shapes) > 1], ids=lambda op: op.name
)


def assert_refused(op, tensors, options, cause):
    before = [tensor.clone() for tensor in tensors.values()]
    with pytest.raises((RuntimeError, ValueError, IndexError), match=cause) as raised:
        op.function(*tensors.values(), **options)
    assert re.search(op.name, str(raised.value), re.IGNORECASE)
    assert all(map(torch.equal, before, tensors.values()))

    next_call = default_trial(op, op.examples[0], before[0].device.type)
    assert_accurate(next_call, next_call.ours())


def example(op, device):
    sample = op.examples[0]
    return make_tensors(sample, PRECISIONS["float32"], device), dict(sample.options)


@pytest.mark.parametrize(
    ("op", "sample", "cause"),
    [
        pytest.param(op, sample, cause, id=f"{op.name}-{index}")
        for op in OPS.values()
        for index, (sample, cause) in enumerate(op.invalid)
    ],
)
def test_wrong_shape_or_option(op, sample, cause, device):
    tensors = {name: torch.ones(shape, device=device) for name, shape in sample.shapes.items()}
    assert_refused(op, tensors, sample.options, cause)


@each_op
@pytest.mark.parametrize("dtype", [torch.int32, torch.complex64], ids=str)
def test_unsupported_dtype(op, device, dtype):
    tensors, options = example(op, device)
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    assert_refused(op, tensors, options, f"dtype.*{dtype}")


@each_op
def test_unknown_backend(op, device):
    tensors, options = example(op, device)
    assert_refused(op, tensors, {**options, "backend": "fast"}, "backend.*'fast'")


@each_op
def test_tuned_backend_on_the_cpu(op):
    tensors, options = example(op, "cpu")
    assert_refused(op, tensors, {**options, "backend": "tuned"}, "tuned.*CPU")


@each_op_of_several_tensors
def test_one_tensor_of_an_unsupported_dtype(op, device):
    tensors, options = example(op, device)
    for name in list(tensors)[1:]:
        assert_refused(op, tensors | {name: tensors[name].long()}, options, f"{name}.*int64")


@each_op_of_several_tensors
def test_tensors_on_two_devices(op, cuda):
    tensors, options = example(op, cuda)
    for name in tensors:
        assert_refused(op, tensors | {name: tensors[name].cpu()}, options, "same device")
