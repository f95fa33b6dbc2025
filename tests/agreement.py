"""Judges results of any size, down to one element, and with values that are not finite."""

import torch

from torch_naive_ops.checking.trial import relative_error


def assert_agrees(actual, torchs, in_float64, floor):
    """`actual` meets the accuracy rule or, element by element, PyTorch's own test tolerances.

    The rule alone bounds an average, which says nothing of a NaN and little of a few elements.
    """
    assert (actual.shape, actual.dtype) == (torchs.shape, torchs.dtype)
    torchs_error = relative_error(torchs, in_float64)
    limit = max(floor, 2 * torchs_error) if torchs_error < 1 else floor
    if relative_error(actual, in_float64) > limit:
        # Where torch's own steps overflow or cancel, the true value is right too.
        is_true = actual == in_float64.to(actual.dtype)
        torch.testing.assert_close(actual, torch.where(is_true, actual, torchs), equal_nan=True)
