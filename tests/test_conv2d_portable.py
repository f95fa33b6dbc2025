"""The narrow, portable, depthwise and pointwise convolutions, and strict float32."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conv_support import (
    LAYOUTS,
    assert_exact,
    exact_in_each_layout,
    kernel_log,
    layer,
    place,
    results,
    whole,
)
from layouts import require_gpu_memory

import torch_naive_ops as tno
from torch_naive_ops._extension import _C
from torch_naive_ops.table import PRECISIONS

# The input's shape, the weight's, and the options.
LAYERS = {
    "narrow": [
        ((3, 3, 37, 41), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
        ((5, 88, 15, 17), (88, 8, 3, 3), {"padding": 1, "groups": 11}),
        ((2, 40, 15, 17), (60, 4, 3, 3), {"dilation": 2, "stride": 2, "groups": 10}),
        ((2, 120, 15, 17), (3, 120, 1, 9), {"padding": (2, 3)}),
        ((9, 1, 70, 67), (2, 1, 3, 3), {}),
        ((2, 3, 45, 50), (40, 3, 11, 11), {"stride": (4, 3), "padding": 2}),
    ],
    "portable": [
        ((9, 136, 15, 31), (264, 136, 1, 1), {"stride": (1, 9)}),
        ((2, 70, 15, 17), (74, 35, 1, 1), {"stride": (2, 3), "groups": 2}),
        ((2, 35, 15, 17), (37, 35, 1, 17), {"padding": (2, 3)}),
        ((2, 70, 15, 17), (74, 35, 3, 3), {"dilation": 2, "stride": 2, "groups": 2}),
        ((2, 3, 32, 48), (24, 3, 16, 16), {"stride": 16}),
    ],
    "depthwise": [
        ((9, 1, 70, 67), (1, 1, 3, 3), {}),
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
    for families in exact_in_each_layout(cuda, precision, *layer).values():
        assert families == [family, family]


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("family", "input_shape", "weight_shape", "options"),
    [
        ("pointwise", (5, 3, 23, 21), (125, 3, 1, 1), {}),
        ("pointwise", (5, 4, 22, 26), (24, 4, 1, 1), {}),
        ("pointwise", (3, 1, 9, 7), (531, 1, 1, 1), {"stride": (2, 3)}),
        ("pointwise", (9, 7, 64, 66), (1, 7, 1, 1), {}),
        ("depthwise", (3, 6, 15, 17), (18, 1, 3, 3), {"padding": 1, "groups": 6}),
    ],
    ids=str,
)
def test_layers_with_a_forward_kernel_of_their_own_are_exact(
    cuda, precision, family, input_shape, weight_shape, options
):
    taken = exact_in_each_layout(cuda, precision, input_shape, weight_shape, options)
    for families in taken.values():
        assert families[0] == family


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "passes"),
    [
        ((3, 1, 19, 16), (100, 1, 5, 5), ["thin_input", "thin_input"]),
        ((3, 3, 17, 40), (67, 3, 3, 3), ["thin_input", "thin_input"]),
        ((2, 4, 9, 35), (13, 4, 3, 3), ["narrow", "thin_input"]),
        ((3, 131, 17, 40), (3, 131, 3, 3), ["thin_output", "thin_output"]),
        ((2, 36, 9, 35), (1, 36, 5, 5), ["thin_output", "thin_output"]),
        ((2, 19, 9, 16), (4, 19, 3, 3), ["narrow", "thin_output"]),
    ],
    ids=str,
)
def test_thin_layers_whose_channels_fill_no_vectors_are_exact(
    cuda, precision, input_shape, weight_shape, passes
):
    options = {"padding": weight_shape[-1] // 2}
    taken = exact_in_each_layout(cuda, precision, input_shape, weight_shape, options)
    assert taken["nchw"] == passes


@pytest.mark.parametrize(
    ("sizes", "usual", "passes"),
    [
        ((8, 78, 8, 75, 97, 3), "wide", ["narrow", "narrow"]),
        ((1, 6, 136, 14, 14, 3), "wide", ["portable", "wide"]),
        ((1, 40, 8, 14, 14, 5), "narrow", ["wide", "portable"]),
        ((1, 136, 8, 75, 75, 5), "wide", ["wide", "narrow"]),
        ((4, 19, 19, 56, 56, 3), "portable", ["narrow", "wide"]),
        ((8, 6, 136, 29, 29, 5), "wide", ["narrow", "portable"]),
    ],
    ids=str,
)
def test_estimates_choose_a_family_for_each_pass(hopper, sizes, usual, passes):
    if torch.cuda.get_device_properties(hopper).multi_processor_count != 132:
        pytest.skip("the estimates depend on the number of multiprocessors")
    tensors, padding = place(layer(*sizes), hopper, torch.bfloat16), sizes[-1] // 2
    assert _C.conv_kernel(tensors[0].shape, tensors[1].shape, torch.bfloat16)[0] == usual
    _C.start_kernel_log()
    assert_exact(partial(tno.conv2d, padding=padding), partial(F.conv2d, padding=padding), tensors)
    assert _C.stop_kernel_log() == passes


def test_a_deep_1x1_layer_adds_its_bias_before_it_rounds(cuda):
    input, weight, bias = layer(3, 264, 256, 12, 14, kernel=1)
    assert_exact(tno.conv2d, F.conv2d, place([7 * input, 5 * weight, bias], cuda, torch.bfloat16))


@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
@pytest.mark.parametrize("size", [(16, 20), (14, 14), (9, 10)], ids=str)
@pytest.mark.parametrize(("outputs", "bias"), [(72, True), (72, False), (376, True)])
def test_1x1_layers_on_nchw_are_exact(cuda, precision, size, outputs, bias):
    tensors = [whole(5, 200, *size), whole(outputs, 200, 1, 1), *[whole(outputs)] * bias]
    with PRECISIONS[precision].active(), kernel_log() as families:
        assert_exact(tno.conv2d, F.conv2d, place(tensors, cuda, PRECISIONS[precision].dtype))
    assert families == ["portable", "portable"]


@pytest.mark.parametrize(
    ("inputs", "outputs", "family"),
    [
        (512, 40, "wide"),
        (512, 3, "thin_output"),
        (3, 512, "thin_input"),
        (63, 6, "narrow"),
        (511, 35, "wide"),
        (511, 1, "thin_output"),
        (203, 5, "portable"),
    ],
)
def test_strict_float32_does_not_drift_over_long_positive_sums(cuda, inputs, outputs, family):
    tensors = torch.rand(8, inputs, 24, 24), torch.rand(outputs, inputs, 3, 3)
    with PRECISIONS["float32"].active(), kernel_log() as families:
        got = results(partial(tno.conv2d, backend="tuned"), place(tensors, cuda, torch.float32))
    assert family == "wide" or families == [family, family]
    expected = results(F.conv2d, place(tensors, "cpu", torch.float64))
    for value, truth in zip(got, expected, strict=True):
        assert (value.cpu() - truth).norm() <= 1e-6 * truth.norm()


@pytest.mark.parametrize("stride", [1, 5], ids=["narrow", "portable"])
def test_strict_float32_keeps_the_whole_range(cuda, stride):
    largest = torch.finfo(torch.float32).max
    values = torch.tensor([torch.inf, -torch.inf, torch.nan, largest, 1e-30, 1 + 2**-20])
    input = torch.stack([values, torch.full_like(values, 1e20)]).view(1, 2, 1, -1)
    weight = torch.tensor([1.0, 0.0]).view(1, 2, 1, 1)
    # So few channels would not reach the tensor cores.
    input, weight = (F.pad(each, (0, 0, 0, 0, 0, 7)) for each in (input, weight))
    with PRECISIONS["float32"].active():
        output = tno.conv2d(input.to(cuda), weight.to(cuda), stride=(stride, 1), backend="tuned")
    torch.testing.assert_close(output.cpu().flatten(), values, rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize(("inputs", "outputs"), [(40, 40), (3, 8), (8, 3)])
def test_strict_float32_wide_and_thin_layers_keep_infinity_and_nan(cuda, inputs, outputs):
    input = torch.ones(4, inputs, 1, 1)
    input[:, 0, 0, 0] = torch.tensor([torch.inf, -torch.inf, torch.nan, 1 + 2**-16])
    weight = torch.ones(outputs, inputs, 3, 3)
    with PRECISIONS["float32"].active():
        output = tno.conv2d(input.to(cuda), weight.to(cuda), padding=1, backend="tuned")
    expected = F.conv2d(input.double(), weight.double(), padding=1).float()
    torch.testing.assert_close(output.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_the_switch_forces_the_portable_kernels_which_take_whole_blocks():
    script = """
import torch, torch_naive_ops as tno
from torch_naive_ops._extension import _C
image, weight = torch.ones(2, 40, 6, 6).cuda(), torch.ones(40, 40, 3, 3).cuda()
for resize in ({}, {"pool": True}, {"upsample": True}):
    _C.start_kernel_log()
    output = tno.conv_block(image, weight, activation="relu", **resize, backend="tuned")
    print(*_C.stop_kernel_log(), output.max().item())
"""
    environment = os.environ | {"TNO_PORTABLE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed == "portable 360.0\n" * 3


@pytest.mark.huge
@pytest.mark.parametrize(
    ("family", "inputs", "outputs", "kernel", "options"),
    [
        ("portable", 40, 48, (1, 17), {"padding": (0, 8)}),
        ("narrow", 32, 32, (3, 3), {"padding": 1, "groups": 4}),
        ("depthwise", 32, 32, (3, 3), {"padding": 1, "groups": 32}),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_than_2_to_the_31_elements(cuda, family, inputs, outputs, kernel, options, layout):
    """Only the last two images are not zero, so they alone decide every result."""
    require_gpu_memory(48)
    weight = whole(outputs, inputs // options.get("groups", 1), *kernel)
    tensors = place([whole(2, inputs, 9, 14), weight, whole(outputs)], cuda, torch.bfloat16)

    def after_zeros(input, *parameters):
        shape = (2**31 // input[0].numel() + 3, *input.shape[1:])
        batch = torch.empty(shape, dtype=input.dtype, device=cuda, memory_format=LAYOUTS[layout])
        batch.zero_()[-2:] = input
        return tno.conv2d(batch, *parameters, **options, backend="tuned")[-2:]

    with kernel_log() as families:
        assert_exact(after_zeros, partial(F.conv2d, **options), tensors)
    assert families == [family, family]
