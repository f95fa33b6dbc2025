"""Every op, backend and precision against torch in float64, and against finite differences."""

import functools

import pytest
import torch
from generic import each_backend, each_differentiable_op, each_op

from torch_naive_ops.checking import Trial, check_op, kernel_log
from torch_naive_ops.checking.rows import gradcheck_trials
from torch_naive_ops.table import OPS, PRECISIONS


@pytest.mark.parametrize(
    ("op", "device", "precision"),
    [
        pytest.param(op, device, precision, id=f"{op.name}-{device}-{precision.name}", marks=marks)
        for op in OPS.values()
        for device, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
        for precision in op.precisions(device)
    ],
)
def test_accurate_exact_on_whole_numbers_and_repeatable(op, device, precision):
    rows = check_op(op, device, [precision])
    problems = [f"{row.backend}, {row.kernel}: {each}" for row in rows for each in row.problems]
    assert not problems, "\n".join(problems)
    assert all(row.samples and row.kernel != "none" for row in rows)
    assert {row.backend for row in rows} & {"auto", "tuned"}


@each_differentiable_op
@each_backend
def test_gradcheck_and_gradgradcheck(op, device, backend):
    trials = gradcheck_trials(op, device, backend)
    assert trials
    for trial in trials:
        function = functools.partial(op.function, **trial.sample.options, backend=backend)
        leaves = [tensor.requires_grad_() for tensor in trial.tensors.values()]
        # The whole Jacobian takes a call for each element, and on a GPU a wait for each call.
        fast_mode = device == "cuda" or trial.sample.elements > 200
        assert torch.autograd.gradcheck(function, leaves, fast_mode=fast_mode)
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=fast_mode)


@each_op
@pytest.mark.parametrize("precision", ["tf32", "bfloat16", "float16"])
def test_examples_reach_every_tuned_family(op, precision, cuda):
    if op.tensor_cores and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the tensor-core kernels need a Hopper GPU")
    with kernel_log() as kernels:
        for sample in op.examples:
            Trial(op, sample, PRECISIONS[precision], cuda).ours("auto")
    assert kernels >= set(op.families)


@each_op
def test_naive_backend_runs_only_naive_kernels_backward_too(op, cuda):
    with kernel_log() as kernels:
        for sample in op.examples:
            Trial(op, sample, PRECISIONS["bfloat16"], cuda).ours("naive")
    assert kernels == {"naive"}
