"""The ops as modules.

Each subclasses its torch namesake, so constructors, initialisation and `state_dict` keys are
torch's. An option that the kernels do not implement raises at construction.
"""

from typing import Literal

import torch
from torch import Tensor

from . import functional
from ._arguments import check_backend, check_pool_stride, pair, whole_factors

__all__ = [
    "Conv2d",
    "LeakyReLU",
    "MSELoss",
    "MaxPool2d",
    "ReLU",
    "Sigmoid",
    "Softmax",
    "Tanh",
    "Upsample",
]

_Size2 = int | tuple[int, int]


class _OnBackend(torch.nn.Module):
    """What the modules share: a checked `backend`, shown when it is not the default."""

    backend: str

    def _use(self, backend: str) -> None:
        self.backend = check_backend(type(self).__name__, backend)

    def _require(self, implemented: bool, option: str, expected: str) -> None:
        if not implemented:
            raise ValueError(
                f"{type(self).__name__}: expected {option} to be {expected}, "
                f"got {getattr(self, option)!r}"
            )

    def extra_repr(self) -> str:
        backend = "" if self.backend == "auto" else f"backend={self.backend!r}"
        return ", ".join(filter(None, (super().extra_repr(), backend)))


class Conv2d(_OnBackend, torch.nn.Conv2d):
    """`torch.nn.Conv2d` with zero padding."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size2,
        stride: _Size2 = 1,
        padding: _Size2 | str = 0,
        dilation: _Size2 = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros"] = "zeros",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        geometry = (kernel_size, stride, padding, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        self._require(padding_mode == "zeros", "padding_mode", "'zeros'")
        self._use(backend)

    def forward(self, input: Tensor) -> Tensor:
        return functional.conv2d(
            input,
            self.weight,
            self.bias,
            self.stride,
            self.padding,
            self.dilation,
            self.groups,
            backend=self.backend,
        )


class MaxPool2d(_OnBackend, torch.nn.MaxPool2d):
    """`torch.nn.MaxPool2d` with non-overlapping windows and no padding."""

    def __init__(
        self,
        kernel_size: _Size2,
        stride: _Size2 | None = None,
        padding: _Size2 = 0,
        dilation: _Size2 = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation, return_indices, ceil_mode)
        check_pool_stride("MaxPool2d", kernel_size, self.stride)
        self._require(pair(padding) == (0, 0), "padding", "0")
        self._require(pair(dilation) == (1, 1), "dilation", "1")
        self._require(not ceil_mode, "ceil_mode", "False")
        self._use(backend)

    def forward(self, input: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return functional.max_pool2d(
            input,
            self.kernel_size,
            self.stride,
            return_indices=self.return_indices,
            backend=self.backend,
        )


class Upsample(_OnBackend, torch.nn.Upsample):
    """`torch.nn.Upsample` for images: nearest neighbour, by a whole `scale_factor`."""

    scale_factor: float | tuple[float, ...]

    def __init__(
        self,
        size: int | tuple[int, ...] | None = None,
        scale_factor: float | tuple[float, ...] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__(size, scale_factor, mode, align_corners, recompute_scale_factor)
        self._require(size is None, "size", "None (give scale_factor)")
        # At whole factors the two nearest modes pick the same pixels.
        self._require(mode in ("nearest", "nearest-exact"), "mode", "'nearest'")
        self._require(align_corners is None, "align_corners", "None")
        whole_factors("Upsample", self.scale_factor)
        self._use(backend)

    def forward(self, input: Tensor) -> Tensor:
        return functional.upsample_nearest2d(input, self.scale_factor, backend=self.backend)


class MSELoss(_OnBackend, torch.nn.MSELoss):
    """`torch.nn.MSELoss`."""

    def __init__(
        self,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        *,
        backend: str = "auto",
    ) -> None:
        super().__init__(size_average, reduce, reduction)
        self._require(reduction in ("mean", "sum", "none"), "reduction", "'mean', 'sum' or 'none'")
        self._use(backend)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return functional.mse_loss(input, target, self.reduction, backend=self.backend)


class ReLU(_OnBackend, torch.nn.ReLU):
    """`torch.nn.ReLU`."""

    def __init__(self, inplace: bool = False, *, backend: str = "auto") -> None:
        super().__init__(inplace)
        self._use(backend)

    def forward(self, input: Tensor) -> Tensor:
        function = functional.relu_ if self.inplace else functional.relu
        return function(input, backend=self.backend)


class LeakyReLU(_OnBackend, torch.nn.LeakyReLU):
    """`torch.nn.LeakyReLU`."""

    def __init__(
        self, negative_slope: float = 0.01, inplace: bool = False, *, backend: str = "auto"
    ) -> None:
        super().__init__(negative_slope, inplace)
        self._use(backend)

    def forward(self, input: Tensor) -> Tensor:
        function = functional.leaky_relu_ if self.inplace else functional.leaky_relu
        return function(input, self.negative_slope, backend=self.backend)


class Tanh(_OnBackend, torch.nn.Tanh):
    """`torch.nn.Tanh`."""

    def __init__(self, *, backend: str = "auto") -> None:
        super().__init__()
        self._use(backend)

    def forward(self, input: Tensor) -> Tensor:
        return functional.tanh(input, backend=self.backend)


class Sigmoid(_OnBackend, torch.nn.Sigmoid):
    """`torch.nn.Sigmoid`."""

    def __init__(self, *, backend: str = "auto") -> None:
        super().__init__()
        self._use(backend)

    def forward(self, input: Tensor) -> Tensor:
        return functional.sigmoid(input, backend=self.backend)


class Softmax(_OnBackend, torch.nn.Softmax):
    """`torch.nn.Softmax`."""

    def __init__(self, dim: int | None = None, *, backend: str = "auto") -> None:
        super().__init__(dim)
        self._use(backend)

    def forward(self, input: Tensor) -> Tensor:
        dim = self.dim
        if dim is None:  # torch's deprecated guess, with its warning.
            dim = torch.nn.functional._get_softmax_dim("softmax", input.dim(), 5)  # type: ignore[attr-defined]
        return functional.softmax(input, dim, backend=self.backend)
