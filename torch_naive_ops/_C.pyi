from collections.abc import Sequence
from typing import TypedDict

import torch

MOST_WINDOW_CELLS: int

class _BuildInfo(TypedDict):
    torch: str
    cuda: str | None
    architectures: list[str]
    compiler: str

def build_info() -> _BuildInfo: ...
def set_rebuild_command(command: str, /) -> None: ...
def start_kernel_log() -> None: ...
def stop_kernel_log() -> list[str]: ...
def poison_allocations(enabled: bool) -> None: ...
def use_conv_estimates(enabled: bool) -> None: ...
def conv_kernel(
    input_shape: Sequence[int],
    weight_shape: Sequence[int],
    dtype: torch.dtype,
    *,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] | str = "same",
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    upsample: bool = False,
    activation: str = "identity",
    negative_slope: float = 0.01,
    pool: bool = False,
    device: int | None = None,
    assume_h100: bool = False,
) -> tuple[str, str | None]: ...
