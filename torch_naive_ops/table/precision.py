"""The modes that ops compute in, and the error that each is always allowed."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@contextlib.contextmanager
def _setting(owner: object, name: str, value: bool) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def cudnn_setting(name: str, value: bool) -> contextlib.AbstractContextManager[None]:
    """Changes one of `torch.backends.cudnn`'s switches; its own `flags()` resets all the others."""
    return _setting(torch.backends.cudnn, name, value)


@dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype
    floor: float
    """A relative L2 error up to this passes, however small torch's own is."""
    reach: float = 1e8
    """How far badly scaled inputs stray from 1: their products must still fit the dtype."""

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Sets torch's switches, which our ops obey too."""
        allow = self.name == "tf32"
        with (
            cudnn_setting("allow_tf32", allow),
            _setting(torch.backends.cuda.matmul, "allow_tf32", allow),
        ):
            yield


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
