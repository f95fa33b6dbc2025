"""The portable and depthwise convolutions, and strict float32."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conv_support import LAYOUTS, assert_exact, kernel_log, place, results, whole

import torch_naive_ops as tno
from torch_naive_ops.table import PRECISIONS

# The input's shape, the weight's, and the options.
LAYERS = {
    "portable": [
        ((3, 3, 37, 41), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((9, 136, 15, 17), (264, 136, 1, 1), {}),
        ((2, 24, 15, 17), (40, 24, 1, 1), {"stride": (2, 3)}),
        ((2, 19, 15, 17), (35, 19, 1, 7), {"padding": (2, 3)}),
        ((2, 32, 15, 17), (48, 16, 3, 3), {"dilation": 2, "stride": 2, "groups": 2}),
        ((2, 3, 32, 48), (24, 3, 16, 16), {"stride": 16}),
    ],
    "depthwise": [
        ((5, 144, 15, 17), (144, 1, 3, 3), {"padding": 1, "groups": 144}),
        ((2, 24, 15, 18), (24, 1, 3, 3), {"padding": 1, "stride": 2, "groups": 24}),
        ((2, 11, 15, 17), (11, 1, 7, 7), {"padding": 3, "groups": 11}),
        ((2, 16, 15, 17), (16, 1, 2, 5), {"dilation": 2, "stride": (1, 3), "groups": 16}),
    ],
}


@pytest.fixture(autouse=True)
def _needs_ampere(cuda):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("tuned convolutions need an Ampere or later GPU")


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("family", "layer"), [(f, layer) for f, layers in LAYERS.items() for layer in layers], ids=str
)
def test_layers_are_exact(cuda, precision, family, layer):
    input_shape, weight_shape, options = layer
    tensors = whole(*input_shape), whole(*weight_shape), whole(weight_shape[0])
    for layout in LAYOUTS:
        with PRECISIONS[precision].active(), kernel_log() as families:
            assert_exact(
                partial(tno.conv2d, **options, backend="tuned"),
                partial(F.conv2d, **options),
                place(tensors, cuda, PRECISIONS[precision].dtype, layout),
            )
        assert families == [family, family]


@pytest.mark.parametrize("outputs", [15, 16], ids=["portable", "wide"])
def test_strict_float32_does_not_drift_over_long_positive_sums(cuda, outputs):
    tensors = torch.rand(8, 512, 24, 24), torch.rand(outputs, 512, 3, 3)
    with PRECISIONS["float32"].active():
        got = results(partial(tno.conv2d, backend="tuned"), place(tensors, cuda, torch.float32))
    expected = results(F.conv2d, place(tensors, "cpu", torch.float64))
    for value, truth in zip(got, expected, strict=True):
        assert (value.cpu() - truth).norm() <= 1e-6 * truth.norm()


def test_strict_float32_keeps_the_whole_range(cuda):
    largest = torch.finfo(torch.float32).max
    values = torch.tensor([torch.inf, -torch.inf, torch.nan, largest, 1e-30, 1 + 2**-20])
    input = torch.stack([values, torch.full_like(values, 1e20)]).view(1, 2, 1, -1)
    weight = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1)
    with PRECISIONS["float32"].active():
        output = tno.conv2d(input.to(cuda), weight.to(cuda), backend="tuned")
    torch.testing.assert_close(output.cpu().flatten(), values, rtol=5e-7, atol=0, equal_nan=True)


def test_strict_float32_wide_layers_keep_infinity_and_nan(cuda):
    input = torch.ones(4, 8, 1, 1)
    input[:, 0, 0, 0] = torch.tensor([torch.inf, -torch.inf, torch.nan, 1 + 2**-16])
    weight = torch.ones(8, 8, 3, 3)
    with PRECISIONS["float32"].active():
        output = tno.conv2d(input.to(cuda), weight.to(cuda), padding=1, backend="tuned")
    expected = F.conv2d(input.double(), weight.double(), padding=1).float()
    torch.testing.assert_close(output.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_the_switch_forces_the_portable_kernels():
    script = """
import torch, torch_naive_ops as tno
from torch_naive_ops._extension import _C
image, weight = torch.ones(2, 8, 6, 6).cuda(), torch.ones(8, 8, 3, 3).cuda()
_C.start_kernel_log()
output = tno.conv_block(image, weight, activation="relu", backend="tuned")
print(*_C.stop_kernel_log(), output.max().item())
"""
    environment = os.environ | {"TNO_PORTABLE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == "portable 72.0\n"
