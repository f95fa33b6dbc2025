"""Loads the compiled extension, which registers the ops under torch.ops.naive_ops."""

import importlib.util
import mmap
import re

import torch

__all__ = ["_C"]

_REBUILD = "In the source folder, run: pip install --no-build-isolation --no-deps ."


def _check_build() -> None:
    """Reads the extension as plain bytes: loading it under another torch could crash."""
    spec = importlib.util.find_spec(f"{__package__}._C")
    if spec is None or spec.origin is None:
        raise ImportError(f"torch_naive_ops has not been built for this Python. {_REBUILD}")
    with (
        open(spec.origin, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents,
    ):
        stamp = re.search(rb"built for torch=([^\0]+)", contents)
        built_for = stamp[1].decode() if stamp else "(unknown)"
    if built_for != str(torch.__version__):
        raise ImportError(
            f"torch_naive_ops was built for torch {built_for}, "
            f"but torch {torch.__version__} is installed. {_REBUILD}"
        )


_check_build()

from . import _C  # noqa: E402
