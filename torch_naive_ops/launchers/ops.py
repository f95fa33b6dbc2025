"""`load`: a user's launchers as autograd ops with our signatures."""

import functools
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import functional, optim
from .._arguments import Scale2, Size2, check_backend, check_pool_stride, pair, whole_factors
from . import functions
from .compiling import Build, KernelsError, build_to_run
from .library import Library
from .optimizer import LauncherAdam
from .signatures import launchers_of

DEVICE_TYPE = "cuda"
_MOST_CELLS = 2**31 - 1


def _expect(op: str, holds: object, expected: str, got: object) -> None:
    if not holds:
        raise ValueError(f"{op}: for a loaded launcher, expected {expected}, got {got}")


def _check_tensors(op: str, **tensors: Tensor) -> None:
    first = next(iter(tensors.values()))
    for name, tensor in tensors.items():
        fits = tensor.dtype == torch.float32 and tensor.device.type == DEVICE_TYPE
        got = f"{tensor.dtype} on {tensor.device}"
        _expect(op, fits and tensor.device == first.device, f"{name} in float32 on one GPU", got)


def _check_cells(op: str, cells: int) -> None:
    _expect(op, cells <= _MOST_CELLS, "under 2^31 elements in a launch", cells)


def _to_hwc(op: str, input: Tensor, least_side: int = 1) -> Tensor:
    shape = tuple(input.shape)
    _expect(op, input.dim() in (3, 4), "input to be (N, C, H, W) or (C, H, W)", f"shape {shape}")
    large_enough = shape[-3] > 0 and min(shape[-2:]) >= least_side
    _expect(op, large_enough, f"input to have channels and sides of at least {least_side}", shape)
    _check_cells(op, math.prod(shape[-3:]))
    return (input if input.dim() == 4 else input[None]).permute(0, 2, 3, 1)


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.stride(1) < tensor.stride(3)


def _from_hwc(batch: Tensor, input: Tensor) -> Tensor:
    """In the shape and memory format that torch gives for `input`."""
    output = batch.permute(0, 3, 1, 2)
    if _is_channels_last(input):
        return output
    return output.contiguous() if input.dim() == 4 else output[0].contiguous()


class Kernels:
    """The ops of a file of launchers, for float32 tensors on a GPU. They have first derivatives.

    Whatever the file lacks is ours, and `missing` names it. `backend` applies only to an op of
    which the file defines no launcher; that op is simply our function.
    """

    def __init__(self, build: Build) -> None:
        for name in build.misfits:
            raise KernelsError(build.misfit(name))
        self.defined = list(build.definitions)
        self.missing = build.missing
        self._library = Library(build)

    def __repr__(self) -> str:
        return f"Kernels(defined={self.defined}, missing={self.missing})"

    def _lacks(self, op: str, backend: str) -> bool:
        check_backend(op, backend)
        return all(launcher.name in self.missing for launcher in launchers_of(op))

    def _apply(self, function: type[torch.autograd.Function], *arguments: object) -> Any:
        return function.apply(self._library, *arguments)

    def relu(self, input: Tensor, *, backend: str = "auto") -> Tensor:
        """One launch for the whole tensor."""
        if self._lacks("relu", backend):
            return functional.relu(input, backend=backend)
        if _is_channels_last(input):
            return _from_hwc(self._relu(input.permute(0, 2, 3, 1)), input)
        return self._relu(input)

    def _relu(self, input: Tensor) -> Tensor:
        _check_tensors("relu", input=input)
        _check_cells("relu", input.numel())
        output: Tensor = self._apply(functions.Relu, input)
        return output

    def max_pool2d(
        self,
        input: Tensor,
        kernel_size: Size2 = 2,
        stride: Size2 | None = None,
        *,
        return_indices: bool = False,
        backend: str = "auto",
    ) -> Any:
        """For 2x2 windows. The indices are torch's."""
        op = "max_pool2d"
        if self._lacks(op, backend):
            return functional.max_pool2d(
                input, kernel_size, stride, return_indices=return_indices, backend=backend
            )
        _expect(op, pair(kernel_size) == (2, 2), "kernel_size to be 2", kernel_size)
        check_pool_stride(op, kernel_size, kernel_size if stride is None else stride)
        _check_tensors(op, input=input)
        output, indices = self._apply(functions.MaxPool, _to_hwc(op, input, least_side=2))
        if not return_indices:
            return _from_hwc(output, input)
        return _from_hwc(output, input), _from_hwc(indices.long() // input.shape[-3], input)

    def upsample_nearest2d(
        self, input: Tensor, scale_factor: Scale2 = 2, *, backend: str = "auto"
    ) -> Tensor:
        """For a factor of 2."""
        op = "upsample_nearest2d"
        if self._lacks(op, backend):
            return functional.upsample_nearest2d(input, scale_factor, backend=backend)
        _expect(op, whole_factors(op, scale_factor) == [2, 2], "scale_factor to be 2", scale_factor)
        _check_tensors(op, input=input)
        batch = _to_hwc(op, input)
        _check_cells(op, 4 * math.prod(batch.shape[1:]))
        return _from_hwc(self._apply(functions.Upsample, batch), input)

    @functools.cached_property
    def _loss_is_sum(self) -> bool:
        ones = torch.ones(1024, dtype=torch.float32, device=DEVICE_TYPE)
        loss = ones.new_zeros(())
        self._library.launch("launch_mse_loss", ones, torch.zeros_like(ones), loss, len(ones))
        return loss.item() > math.sqrt(len(ones))

    def mse_loss(
        self, input: Tensor, target: Tensor, reduction: str = "mean", *, backend: str = "auto"
    ) -> Tensor:
        """For "mean" and "sum", whichever of the two the launcher returns."""
        op = "mse_loss"
        if self._lacks(op, backend):
            return functional.mse_loss(input, target, reduction, backend=backend)
        _expect(op, reduction in ("mean", "sum"), "reduction to be 'mean' or 'sum'", reduction)
        _check_tensors(op, input=input, target=target)
        _check_cells(op, input.numel())
        shapes = tuple(input.shape), tuple(target.shape)
        _expect(op, shapes[0] == shapes[1], f"target to have input's shape {shapes[0]}", shapes[1])
        if not input.numel():
            return functional.mse_loss(input, target, reduction)
        mean: Tensor = self._apply(functions.MeanSquaredError, self._loss_is_sum, input, target)
        return mean if reduction == "mean" else mean * input.numel()

    def conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Size2 = 1,
        padding: Size2 | str = 0,
        dilation: Size2 = 1,
        groups: int = 1,
        *,
        backend: str = "auto",
    ) -> Tensor:
        """For an odd, square kernel with stride 1, and a padding that keeps the image's size."""
        op = "conv2d"
        if self._lacks(op, backend):
            options = (stride, padding, dilation, groups)
            return functional.conv2d(input, weight, bias, *options, backend=backend)
        batch, shape = _to_hwc(op, input), tuple(weight.shape)
        channels, side = batch.shape[-1], shape[-1] if shape else 0
        fits = shape[1:] == (channels, side, side) and side % 2 and shape[0]
        _expect(op, fits, f"weight to be (C_out, {channels}, K, K) with K odd", f"shape {shape}")
        bias = weight.new_zeros(shape[0]) if bias is None else bias
        _expect(op, bias.shape == shape[:1], f"bias to have shape {shape[:1]}", tuple(bias.shape))
        _check_tensors(op, input=input, weight=weight, bias=bias)
        _check_cells(op, max(weight.numel(), math.prod(batch.shape[1:3]) * shape[0]))
        for name, value in {"stride": stride, "dilation": dilation, "groups": groups}.items():
            _expect(op, pair(value) == (1, 1), f"{name} to be 1", value)
        named = {"same": side // 2, "valid": 0}
        amount = named.get(padding, -1) if isinstance(padding, str) else padding
        _expect(
            op, pair(amount) == pair(side // 2), f"padding to be 'same' or {side // 2}", padding
        )
        return _from_hwc(self._apply(functions.Convolution, batch, weight, bias), input)

    def Adam(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Any,
    ) -> torch.optim.Optimizer:
        """One launch for each parameter. The launcher has none of torch's further options."""
        if self._lacks("adam", options.get("backend", "auto")):
            return optim.Adam(params, lr, betas, eps, **options)
        options.pop("backend", None)
        check = self._check_parameter
        return LauncherAdam(self._library, check, params, lr=lr, betas=betas, eps=eps, **options)

    @staticmethod
    def _check_parameter(parameter: Tensor) -> None:
        _check_tensors("Adam", parameter=parameter)
        _check_cells("Adam", parameter.numel())


def load(file: str | os.PathLike[str], *more_files: str | os.PathLike[str]) -> Kernels:
    """Compiles launchers of `kernels.h` with nvcc, or finds them in the cache, and loads them.

    They run in this process, as native code with your rights: try `check --kernels` first. Raises
    `KernelsError` for a compile error, a file with no launcher, or a missing nvcc or GPU.
    """
    return Kernels(build_to_run([Path(each) for each in (file, *more_files)]))
