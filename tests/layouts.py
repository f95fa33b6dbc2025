"""Helpers for the edge-case tests: one tensor in many layouts, and the backends of a device."""

import pytest
import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def backends(device):
    return ["naive", "tuned" if device == "cuda" else "auto"]


def shifted(tensor, elements):
    """The same values and strides, starting that many elements into a buffer."""
    buffer = tensor.new_empty(tensor.numel() + elements)
    return buffer.as_strided(tensor.shape, tensor.stride(), elements).copy_(tensor)


def view_of_nans(tensor, strides, offset):
    """The same values with NaN all around them, so that a stray read shows."""
    extent = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    buffer = tensor.new_full((offset + extent + 17,), float("nan"))
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


def layouts(image):
    """The image's values in both memory formats: dense, misaligned, and as a slice of more."""
    n, c, h, w = image.shape
    for memory_format in (torch.contiguous_format, torch.channels_last):
        dense = image.clone(memory_format=memory_format)
        yield dense
        yield shifted(dense, 3)
        wider = image.new_empty(n, 2 * c, h + 1, w).contiguous(memory_format=memory_format)
        yield wider[:, c:, :h].copy_(image)


def gradients_for(output):
    """Whole-numbered gradients in every layout, and the broadcasts that sums hand back."""
    grad = torch.randint_like(output, -8, 9)
    yield from layouts(grad)
    yield (grad[:1, :1, :1, :1] + 0.5).expand_as(output)
    yield grad[:, :, :1, :1].expand_as(output)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def require_gpu_memory(gigabytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 2**30:
        pytest.skip(f"needs {gigabytes} GB of free GPU memory")
