"""The modes that ops compute in, and the error that each is always allowed."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@contextlib.contextmanager
def cudnn_setting(name: str, value: bool) -> Iterator[None]:
    """Changes one of `torch.backends.cudnn`'s switches; its own `flags()` resets all the others."""
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype
    floor: float
    """A relative L2 error up to this passes, however small torch's own is."""
    reach: float = 1e8
    """How far badly scaled inputs stray from 1: their products must still fit the dtype."""

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Sets torch's switch, which our ops obey too."""
        return cudnn_setting("allow_tf32", self.name == "tf32")


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("float64", torch.float64, 1e-12),
        Precision("float32", torch.float32, 1e-6),
        Precision("tf32", torch.float32, 5e-4),
        Precision("bfloat16", torch.bfloat16, 4e-3),
        Precision("float16", torch.float16, 6e-4, reach=16),
    )
}
