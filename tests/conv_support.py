"""What the convolution tests share. On small whole numbers, every kernel must be exact."""

import contextlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import torch_naive_ops as tno
from torch_naive_ops._extension import _C
from torch_naive_ops.table import PRECISIONS

LAYOUTS = {"nchw": torch.contiguous_format, "nhwc": torch.channels_last}
TENSOR_CORE_DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def whole(*shape):
    """Values from -1, 0 and 1, so that even long sums stay exact in bfloat16."""
    return torch.randint(-1, 2, shape, dtype=torch.float64)


def layer(batch, inputs, outputs, height, width, kernel=3):
    """An input, a weight and a bias."""
    return (
        whole(batch, inputs, height, width),
        whole(outputs, inputs, kernel, kernel),
        whole(outputs),
    )


def place(tensors, device, dtype, layout="nchw"):
    return [
        t.to(device, dtype, memory_format=LAYOUTS[layout if t.dim() == 4 else "nchw"], copy=True)
        for t in tensors
    ]


def results(function, tensors, wanted=None):
    """The output, then the gradients for a whole-number upstream gradient that its shape fixes."""
    wanted = wanted or [True] * len(tensors)
    leaves = [t.detach().requires_grad_(want) for t, want in zip(tensors, wanted, strict=True)]
    output = function(*leaves)
    upstream = torch.randint(-1, 2, output.shape, generator=torch.Generator().manual_seed(1))
    upstream = torch.empty_like(output).copy_(upstream)
    return [output, *torch.autograd.grad(output, [t for t in leaves if t.requires_grad], upstream)]


def assert_exact(ours, reference, tensors, wanted=None):
    """`ours` equals `reference` in float64 on the CPU, once both are rounded to the output type."""
    got = results(ours, tensors, wanted)
    expected = results(reference, [t.to("cpu", torch.float64) for t in tensors], wanted)
    for index, (value, truth) in enumerate(zip(got, expected, strict=True)):
        torch.testing.assert_close(
            value.to("cpu", got[0].dtype),
            truth.to(got[0].dtype),
            rtol=0,
            atol=0,
            equal_nan=True,
            msg=lambda text, index=index: f"result {index} (0 is the output): {text}",
        )
    return got


@contextlib.contextmanager
def kernel_log():
    """Meanwhile each layer keeps the usual family for its kind, however small it is."""
    families = []
    _C.use_conv_estimates(False)
    _C.start_kernel_log()
    try:
        yield families
    finally:
        families.extend(_C.stop_kernel_log())
        _C.use_conv_estimates(True)


def exact_in_each_layout(device, precision, input_shape, weight_shape, options):
    """Asserts that a tuned layer is exact. Returns the kernel families that each layout took."""
    taken = {}
    tensors = whole(*input_shape), whole(*weight_shape), whole(weight_shape[0])
    for layout in LAYOUTS:
        with PRECISIONS[precision].active(), kernel_log() as families:
            assert_exact(
                partial(tno.conv2d, **options, backend="tuned"),
                partial(F.conv2d, **options),
                place(tensors, device, PRECISIONS[precision].dtype, layout),
            )
        taken[layout] = families
    return taken


def require_tuned_convolutions():
    if _C.conv_kernel((1, 8, 8, 8), (8, 8, 3, 3), torch.bfloat16)[0] != "wide":
        pytest.skip("needs Hopper's kernels")
