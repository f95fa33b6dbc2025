"""`check` passes what is right and fails each kind of wrong kernel."""

import dataclasses
import itertools
import json

import pytest
import torch

import torch_naive_ops as tno
from torch_naive_ops.checking import Trial, check_op
from torch_naive_ops.cli import main
from torch_naive_ops.table import OPS, PRECISIONS


def with_function(name, function):
    return dataclasses.replace(OPS[name], function=function, edge_cases=OPS[name].edge_cases[:2])


def rows_of(op, device, precision="float32"):
    return check_op(op, device, [PRECISIONS[precision]])


def flipped_weights(input, weight, *bias, **options):
    """Along the channels too, since a 1x1 kernel is its own mirror image."""
    return tno.conv2d(input, weight.flip(1, -1), *bias, **options)


def last_cell_unwritten(*tensors, **options):
    output = tno.conv2d(*tensors, **options).clone()
    output[..., -1, -1, -1] = float("nan")
    return output


def all_zero(*tensors, **options):
    return tno.conv2d(*tensors, **options) * 0


def half_precision_inputs(input, *others, **options):
    return tno.conv2d(input.half().to(input.dtype), *others, **options)


def weight_gradient_too_large(input, weight, *bias, **options):
    return tno.conv2d(input, weight + (weight - weight.detach()) / 16, *bias, **options)


def wrong_dtype(*tensors, **options):
    return tno.conv2d(*tensors, **options).double()


@pytest.mark.parametrize(
    ("kernel", "culprit"),
    [
        (flipped_weights, "has error"),
        (last_cell_unwritten, "output has error inf"),
        (all_zero, "has error 1.00e+00"),
        (half_precision_inputs, "has error"),
        (weight_gradient_too_large, "weight gradient has error 6.25e-02"),
        (wrong_dtype, "output has error inf"),
    ],
)
def test_a_wrong_kernel_fails_every_row(kernel, culprit, device):
    op = with_function("conv2d", kernel)
    rows = rows_of(op, device)  # One for each kernel family of each backend.
    assert len({row.backend for row in rows}) == 2
    assert sum(row.samples for row in rows) == 2 * len(op.samples)
    for row in rows:
        assert not row.passed
        assert culprit in row.problems[0]


def test_a_wrong_gradient_fails_gradcheck():
    rows = rows_of(with_function("conv2d", weight_gradient_too_large), "cpu")
    assert [row.gradcheck for row in rows] == [False, False]


def test_an_error_within_the_tolerance_still_fails_on_whole_numbers():
    def slightly_off(*tensors, **options):
        return tno.conv2d(*tensors, **options) * (1 + 2**-22)

    for row in rows_of(with_function("conv2d", slightly_off), "cpu"):
        assert row.worst.passed
        assert row.whole_numbers is False


def test_a_result_that_varies_within_the_tolerance_is_not_repeatable():
    factors = itertools.cycle([1, 1 + 2**-22, 1 - 2**-22])
    op = with_function("tanh", lambda input, **options: tno.tanh(input, **options) * next(factors))
    for row in rows_of(op, "cpu"):
        assert row.worst.passed
        assert row.repeatable is False


def test_an_op_that_only_selects_values_must_be_exact():
    op = with_function("relu", lambda input, **options: tno.relu(input, **options) * (1 + 2**-22))
    assert not any(row.passed for row in rows_of(op, "cpu"))


def test_a_block_that_sends_the_gradient_to_the_wrong_cell_fails():
    def averages_backward(*tensors, pool, **options):
        image = tno.conv_block(*tensors, **options)
        mean = torch.nn.functional.avg_pool2d(image, 2)
        return tno.max_pool2d(image).detach() + (mean - mean.detach())

    op = OPS["conv_block"]
    trial = Trial(op, op.examples[0], PRECISIONS["bfloat16"], "cpu")
    verdicts = [each.passed for each in trial.deviations(trial.run(averages_backward))]
    assert verdicts == [True, False, False, False]


def test_the_command_passes_and_writes_json(tmp_path, capsys, device):
    path = tmp_path / "new folder" / "check.json"
    assert main(["check", "relu", "--device", device, "--json", str(path)]) == 0
    assert "8 of 8 rows passed" in capsys.readouterr().out
    report = json.loads(path.read_text())
    assert report["torch"] == torch.__version__
    assert all(row["passed"] and row["gradcheck"] and row["repeatable"] for row in report["rows"])


def test_a_kernel_that_raises_fails_the_command_but_not_the_other_ops(
    monkeypatch, tmp_path, capsys
):
    def broken(input, **options):
        raise RuntimeError("launch failed [/badly]")

    monkeypatch.setitem(OPS, "tanh", with_function("tanh", broken))
    path = tmp_path / "check.json"
    options = ["--device", "cpu", "--precision", "float32", "--json", str(path)]
    assert main(["check", "tanh", "relu", *options]) == 1
    assert "launch failed [/badly]" in capsys.readouterr().out
    verdicts = {(row["op"], row["passed"]) for row in json.loads(path.read_text())["rows"]}
    assert verdicts == {("tanh", False), ("relu", True)}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["gelu"], "got 'gelu'"),
        (["relu", "--precision", "tf32"], "nothing to check"),
        (["relu", "--json", "."], "cannot write"),
    ],
)
def test_bad_usage_exits_with_2(arguments, cause, capsys):
    assert main(["check", *arguments]) == 2
    assert cause in capsys.readouterr().err
