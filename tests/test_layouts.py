"""Every op takes any strides and offset, and returns torch's memory format."""

import pytest
import torch
from generic import assert_accurate, default_precision, default_trial, each_backend
from generic import each_differentiable_example as each_example
from layouts import view_of_nans

from torch_naive_ops.checking import Trial
from torch_naive_ops.checking.trial import lay_out
from torch_naive_ops.table import PRECISIONS


def misaligned(tensor):
    return view_of_nans(tensor, tensor.stride(), 3)


def gapped(tensor):
    return view_of_nans(tensor, [2 * stride for stride in tensor.stride()], 0)


def sliced(tensor):
    """As one part of a `cat` along the channels is."""
    if tensor.dim() < 2:
        return tensor
    nans = torch.full_like(tensor, float("nan"))
    return torch.cat([nans, tensor], dim=1)[:, tensor.shape[1] :]


def transposed(tensor):
    return tensor.mT.contiguous().mT if tensor.dim() >= 2 else tensor


@each_example
@each_backend
@pytest.mark.parametrize("restride", [misaligned, gapped, sliced, transposed])
def test_any_strides_and_offset(op, sample, device, backend, restride):
    for precision in (default_precision(op, device), PRECISIONS["bfloat16"]):
        trial = Trial(op, sample, precision, device)
        dense = {**trial.tensors, "grad_output": trial.grad_output}
        # Each tensor alone, since one odd tensor may send the whole call down another path.
        for odd in [*([name] for name in dense), dense]:
            tensors = {name: restride(t) if name in odd else t for name, t in dense.items()}
            trial.grad_output = tensors.pop("grad_output")
            trial.tensors = tensors
            assert_accurate(trial, trial.ours(backend))


@each_example
@each_backend
def test_the_gradient_of_a_sum_has_stride_zero(op, sample, device, backend):
    # Whole numbers leave no mask or winner to rounding, so every output can get a gradient.
    trial = default_trial(op, sample, device, whole=op.whole_numbers(sample))
    trial.grad_output = trial.grad_output.new_ones(()).expand_as(trial.grad_output)
    assert_accurate(trial, trial.ours(backend))


@each_example
@each_backend
def test_an_expanded_input(op, sample, device, backend):
    trial = default_trial(op, sample, device, whole=op.whole_numbers(sample))
    trial.tensors["input"] = trial.tensors["input"][:1].expand(sample.shapes["input"])
    assert_accurate(trial, trial.ours(backend))


def formats(tensor):
    return tensor.is_contiguous(), tensor.is_contiguous(memory_format=torch.channels_last)


@each_example
@each_backend
@pytest.mark.parametrize("input_last", [False, True], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("others_last", [False, True], ids=["others_nchw", "others_nhwc"])
def test_output_has_torchs_memory_format(op, sample, device, backend, input_last, others_last):
    trial = default_trial(op, sample, device)
    trial.tensors = {
        name: lay_out(tensor, input_last if name == "input" else others_last)
        for name, tensor in trial.tensors.items()
    }
    results = trial.ours(backend)
    assert_accurate(trial, results)
    theirs = op.reference(*trial.tensors.values(), **sample.options)
    assert formats(results["output"]) == formats(theirs)


@each_example
@each_backend
def test_an_empty_batch(op, sample, device, backend):
    shapes = {
        name: (0, *shape[1:]) if name in ("input", "target") else shape
        for name, shape in sample.shapes.items()
    }
    trial = default_trial(op, sample.but(shapes=shapes), device)
    results = {name: result.double() for name, result in trial.ours(backend).items()}
    torch.testing.assert_close(results, trial.expected, rtol=0, atol=0, equal_nan=True)
