"""Argument types and checks that the functions and the modules share."""

from collections.abc import Sequence

BACKENDS = ("auto", "naive", "tuned")

Size2 = int | Sequence[int]
Scale2 = float | Sequence[float]


def check_backend(owner: str, backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"{owner}: expected backend to be one of {BACKENDS}, got {backend!r}")
    return backend


def pair(size: Size2) -> tuple[int, ...]:
    """A height and a width, from one number for both or a sequence of one or two."""
    sizes = tuple(size) if isinstance(size, Sequence) else (size,)
    return sizes * 2 if len(sizes) == 1 else sizes


def check_pool_stride(owner: str, kernel_size: Size2, stride: Size2) -> None:
    # To torch an empty stride means the same as none.
    if pair(stride) not in (pair(kernel_size), ()):
        raise ValueError(
            f"{owner}: expected stride to equal kernel_size ({kernel_size}), so that windows "
            f"neither overlap nor leave gaps, got {stride}"
        )


def whole_factors(owner: str, scale_factor: Scale2) -> list[int]:
    factors = scale_factor if isinstance(scale_factor, Sequence) else (scale_factor,) * 2
    if len(factors) != 2 or not all(
        isinstance(factor, int | float) and factor >= 1 and factor % 1 == 0 for factor in factors
    ):
        raise ValueError(
            f"{owner}: expected scale_factor to be one or two whole numbers of at least 1, "
            f"got {scale_factor!r}"
        )
    return [int(factor) for factor in factors]
