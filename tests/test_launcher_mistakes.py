"""Small edits of the starter file: mistakes are caught and explained, and fair choices pass."""

import re

import pytest
from launcher_support import edited_starter, run_launchers_on, use_cache_in, verdicts_of

from torch_naive_ops.launchers.signatures import LAUNCHERS

TAP = "((out * C_in + in) * K + ky) * K + kx"
BOUNDS = "if (y < 0 || y >= H || x < 0 || x >= W) continue;"
# Ends by itself in about ten seconds on a GPU, and never on the host.
SPIN = "for (volatile long long t = clock64(); clock64() - t < 2e10;) {}"

# The function to edit, the edit, and a pattern that the report must hold.
MISTAKES = {
    "tail": ("launch_relu_forward", "blocks_for(size)", "size / kThreads",
             r"\(i\) = \(\d+\) was not written.*never written.*tail past the last full block"),
    "no bound": ("relu_forward", "if (i < size) ", "", r"out of bounds: 60 cells from output.2500"),
    "too many threads": ("launch_relu_forward", "kThreads>>>", "2048>>>", "error: invalid"),
    "at zero": ("relu_backward", "> 0.0F", ">= 0.0F", "passes at input 0"),
    "no zeros": ("relu_backward", "grad_input[i] = input[i] > 0.0F ? grad_output[i] : 0.0F",
                 "if (input[i] > 0.0F) grad_input[i] = grad_output[i]", "should be set to 0"),
    "spoils input": ("relu_backward", "if (i < size)", "if (i < size) ((float*)input)[i] *= 2,",
                     "writes to input"),
    "positive maximum": ("maxpool_forward", "= input[winner];", "= fmaxf(input[winner], 0.0F);",
                         "maximum starts at 0"),
    "pixel indices": ("maxpool_forward", "= winner;", "= winner / C;", "indices count pixels"),
    "even widths": ("maxpool_forward", "(2 * h + dy) * W", "(2 * h + dy) * (W / 2 * 2)",
                    "only where H or W is odd"),
    "average": ("maxpool_backward", "grad_output[i];", "grad_output[i] / 4;",
                r"factor of 0.25 \(1/4\).*disagrees with finite differences"),
    "wild pointer": ("maxpool_backward", "indices[i]]", "indices[i] + (1LL << 44)]",
                     "illegal memory access|Segmentation fault|Bus error"),
    "chw": ("upsample_forward", "(h / 2 * W + w / 2) * C + c", "(c * H + h / 2) * W + w / 2",
            "in reading, images are indexed as CHW"),
    "square images": ("upsample_forward", "h / 2 * W", "h / 2 * H", "only where H differs from W"),
    "hang": ("upsample_forward", "const int c", f"if (i == 0) {SPIN} const int c", "not finish"),
    "small grid": ("launch_upsample_backward", "blocks_for(size)", "1", "only the first 256"),
    "reads past": ("upsample_backward", "2 * h + dy", "2 * h + dy + 1", "reads out of bounds"),
    "exits": ("launch_upsample_backward", "const int size",
              '__builtin_puts("no luck"); __builtin_exit(3); const int size', "status 3.*no luck"),
    "lost tail": ("mse_loss", "i >= size", "i >= size / 256 * 256", "tail past the last full"),
    "not squared": ("mse_loss", "difference * difference", "fmaxf(difference, -difference)",
                    "not squared"),
    "last writer": ("mse_loss", "atomicAdd(loss, ", "*loss = (", "without atomicAdd"),
    "no 2": ("mse_loss_backward", "2.0F", "1.0F", "constant factor of 0.5"),
    "sign": ("mse_loss_backward", "output[i] - target[i]", "target[i] - output[i]", "factor of -1"),
    "whole division": ("mse_loss_backward", "2.0F", "2", "all cells are 0"),
    "flipped": ("conv2d_forward", TAP, "((out * C_in + in) * K + K - 1 - ky) * K + K - 1 - kx",
                r"\(h, w, c\) = \(0, 0, 0\) is -?\d.*, expected -?\d.*weights are flipped"),
    "border": ("conv2d_forward", "y < 0", "y < (h == 0 ? 1 : 0)", "only the border"),
    "no bias": ("conv2d_forward", "bias[out]", "0", "bias is not added"),
    "only 3x3": ("conv2d_forward", "kx - K / 2", "kx - 1", "only where K is not 3"),
    "few digits": ("conv2d_forward", "= sum;", "= sum * (i % 2 ? 1.0003F : 0.9997F);", "TF32"),
    "channels swapped": ("conv2d_backward", "out * C_in + in", "in * C_out + out",
                         r"transposed: indexed as \[C_in\]\[C_out\]"),
    "taps swapped": ("conv2d_backward", "ky) * K + kx", "kx) * K + ky", "ky and kx are swapped"),
    "rows wrap": ("conv2d_backward", BOUNDS, "if (y < 0 || y >= H) continue;",
                  r"out of bounds.*grad_input\[-3\].*only the border"),
    "no bias gradient": ("conv2d_backward", "atomicAdd(&grad_bias[out], gradient);", "",
                         "grad_bias at .*never written"),
    "epsilon": ("adam_update", "sqrtf(v_hat) + epsilon", "sqrtf(v_hat + epsilon)",
                "epsilon is under the square root"),
    "step": ("launch_adam_update", "size, step,", "size, step + 1,", r"uses step \+ 1"),
    "beta": ("adam_update", "beta2 * v[i]", "beta1 * v[i]", "v at .*only where step is above 1"),
}  # fmt: skip


@pytest.fixture(autouse=True)
def _toolkit(device, monkeypatch, tmp_path):
    use_cache_in(monkeypatch, tmp_path)
    run_launchers_on(monkeypatch, device)


def launcher_of(function):
    name = function.removeprefix("launch_").replace("conv2d_forward", "conv2d_naive")
    return LAUNCHERS[f"launch_{name}"]


def assert_blamed_alone(folder, function, old, new, pattern):
    culprit = launcher_of(function)
    file = edited_starter(folder, [(function, old, new)])
    verdicts = verdicts_of(file, [culprit.op], seconds=1 if SPIN in new else 30)
    assert [name for name, verdict in verdicts.items() if not verdict.passed] == [culprit.name]
    report = " ".join(verdicts[culprit.name].problems)
    assert re.search(pattern, report), report


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_fails_only_its_launcher_and_is_explained(mistake, tmp_path):
    assert_blamed_alone(tmp_path, *MISTAKES[mistake])


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sum_without_atomics_is_a_race(tmp_path):
    edit = ("atomicAdd(&grad_input[cell], ", "grad_input[cell] += (")
    assert_blamed_alone(tmp_path, "conv2d_backward", *edit, "grad_input at")


@pytest.mark.parametrize("device", ["cpu"])
def test_the_mistakes_cover_every_launcher():
    assert {launcher_of(function).name for function, *_ in MISTAKES.values()} == set(LAUNCHERS)


def test_a_mistake_in_both_passes_is_called_shared(tmp_path):
    edits = [(f"conv2d_{each}", "ky) * K + kx", "kx) * K + ky") for each in ("forward", "backward")]
    verdict = verdicts_of(edited_starter(tmp_path, edits), ["conv2d"])["launch_conv2d_backward"]
    assert verdict.differences
    assert "shared mistake" in verdict.problems[-1]


def test_tf32_errors_pass_when_they_are_allowed(tmp_path):
    file = edited_starter(tmp_path, [MISTAKES["few digits"][:3]])
    assert all(each.passed for each in verdicts_of(file, ["conv2d"], allow_tf32=True).values())


def test_fair_choices_are_reported_and_pass(tmp_path):
    edits = [
        ("mse_loss", "difference * difference", "difference * difference / size"),
        ("upsample_backward", "grad_input[i] = sum", "grad_input[i] += sum"),
        ("maxpool_backward", "+=", "="),
        ("adam_update", "+ epsilon);", "+ epsilon); ((float*)grad)[i] = 0;"),
    ]
    ops = ["mse_loss", "upsample_nearest2d", "max_pool2d", "adam"]
    verdicts = verdicts_of(edited_starter(tmp_path, edits), ops)
    assert not [each.problems for each in verdicts.values() if not each.passed]
    assert verdicts["launch_mse_loss"].notes == ["mean", "adds"]
    assert verdicts["launch_mse_loss_backward"].differences
    assert verdicts["launch_upsample_forward"].notes == ["overwrites"]
    assert verdicts["launch_upsample_backward"].notes == ["adds"]
    assert verdicts["launch_maxpool_backward"].notes == ["needs zeros"]
    assert verdicts["launch_adam_update"].notes == ["clears grad"]
