"""Hopper's wide kernels beyond the plain 3x3: other windows, strides, dilation and channels."""

from functools import partial

import pytest
import torch
from conv_support import (
    LAYOUTS,
    assert_exact,
    exact_in_each_layout,
    kernel_log,
    place,
    require_tuned_convolutions,
    whole,
)

import torch_naive_ops as tno
from torch_naive_ops._extension import _C
from torch_naive_ops.table import OPS

# The input's shape, the weight's, and the options.
LAYERS = {
    "5x5": ((3, 40, 15, 21), (72, 40, 5, 5), {"padding": (2, 2)}),
    "7x7": ((2, 24, 15, 21), (40, 24, 7, 7), {"padding": (1, 4)}),
    "1x7": ((2, 72, 15, 21), (40, 72, 1, 7), {"padding": (0, 3)}),
    "even": ((2, 32, 15, 21), (32, 32, 4, 2), {"padding": "same"}),
    "1x1": ((8, 264, 15, 17), (328, 264, 1, 1), {}),
    "stride": ((5, 72, 29, 30), (136, 72, 3, 3), {"stride": (2, 2), "padding": (1, 1)}),
    **{
        f"strips of {images} images": (
            shape,
            (136, 72, 3, 3),
            {"stride": (2, 2), "padding": (1, 1)},
        )
        for images, shape in ((2, (6, 72, 23, 23)), (4, (4, 72, 28, 33)), (8, (15, 72, 27, 21)))
    },
    "patches": ((3, 24, 32, 56), (48, 24, 4, 4), {"stride": (4, 4)}),
    "gaps": ((3, 264, 15, 20), (264, 264, 1, 1), {"stride": (2, 3)}),
    "dilation": ((3, 40, 31, 45), (72, 40, 3, 3), {"dilation": (2, 3), "padding": (2, 3)}),
    "far dilation": ((2, 72, 23, 23), (72, 72, 3, 3), {"dilation": (12, 12), "padding": (12, 12)}),
    "both": ((2, 40, 31, 33), (40, 40, 3, 3), {"stride": (2, 2), "dilation": (2, 3)}),
    "groups": ((2, 120, 15, 21), (216, 40, 3, 3), {"groups": 3, "padding": (1, 1)}),
    "few long sums": ((1, 1000, 12, 12), (72, 1000, 3, 3), {"padding": (1, 1)}),
    "few long sums backward": ((2, 40, 7, 7), (840, 40, 3, 3), {"padding": (1, 1)}),
    "odd channels": ((3, 67, 15, 21), (99, 67, 3, 3), {"padding": (1, 1)}),
}
each_layer = pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
each_precision = pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
needs_cuda_build = pytest.mark.skipif(_C.build_info()["cuda"] is None, reason="built without CUDA")


def family_on_h100(input_shape, weight_shape, options):
    options = {"padding": (0, 0), **options}
    return _C.conv_kernel(input_shape, weight_shape, torch.bfloat16, **options, assume_h100=True)[0]


@needs_cuda_build
@each_layer
def test_an_h100_runs_them_on_the_wide_kernels(layer):
    assert family_on_h100(*layer) == "wide"


@needs_cuda_build
@pytest.mark.parametrize(
    ("layer", "family"),
    [
        pytest.param(((2, 16, 540, 960), (8, 16, 3, 3), {}), "narrow", id="few channels"),
        pytest.param(((256, 256, 4, 4), (256, 256, 3, 3), {}), "portable", id="empty tiles"),
    ],
)
def test_layers_that_fill_the_wide_tiles_poorly_run_elsewhere(layer, family):
    assert family_on_h100(*layer) == family


@each_precision
@each_layer
def test_layers_are_exact(cuda, precision, layer):
    require_tuned_convolutions()
    input_shape, weight_shape, options = layer
    taken = exact_in_each_layout(cuda, precision, input_shape, weight_shape, options)
    for layout, families in taken.items():
        # Strict float32 has wide kernels for only some, and in TF32 a 1x1 reads NCHW as it lies.
        reads_planes = (precision, layout, weight_shape[2:]) == ("tf32", "nchw", (1, 1))
        assert precision == "float32" or families[-1] == ("portable" if reads_planes else "wide")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("resize", ["upsample", "pool"])
@pytest.mark.parametrize(("inputs", "outputs", "kernel"), [(24, 72, 5), (35, 40, 3), (520, 24, 3)])
def test_blocks_stay_fused(cuda, dtype, resize, inputs, outputs, kernel):
    require_tuned_convolutions()
    tensors = whole(3, inputs, 11, 14), whole(outputs, inputs, kernel, kernel), whole(outputs)
    options = {resize: True, "activation": "relu"}
    for layout in LAYOUTS:
        with kernel_log() as families:
            assert_exact(
                partial(tno.conv_block, **options, backend="tuned"),
                partial(OPS["conv_block"].reference, **options),
                place(tensors, cuda, dtype, layout),
            )
        assert families == ["wide", "wide"]
