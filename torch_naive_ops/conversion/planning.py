"""Decides, for consecutive layers, which run on our ops and which stay with torch."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .._arguments import pair
from .._extension import _C
from .fusion import IDENTITY, Block, match_block
from .layers import Activation, Conv, Layer, Pool, Size, Softmax, Upsample

DEVICES = ("cpu", "cuda")
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

# We ask about this batch and size, so that a plan serves any, and symbolic sizes stay symbolic.
TYPICAL_BATCH, TYPICAL_SIZE = 32, (64, 64)
# Wide kernels multiply whole patches of pixels, however few of them lie inside the image.
PATCH_SIDE = 8
LEAST_PIXELS_PER_PATCH = 32
MOST_PORTABLE_TERMS = 160


class Situation(NamedTuple):
    """What a plan depends on, besides the layers."""

    backend: str
    fallback: bool  # Whether backend="auto" on CUDA may leave a layer with torch for speed.
    device: torch.device
    dtype: torch.dtype  # That of the convolutions, so autocast's if it is on.
    rank: int
    size: Size  # The input's height and width.
    channels_last: bool

    def weighs_speed(self) -> bool:
        return self.fallback and self.backend == "auto" and self.device.type == "cuda"


class Step(NamedTuple):
    """Layers `start` to `stop` run as one op of ours, or, with no `work`, on torch."""

    start: int
    stop: int
    work: Block | Layer | None
    reason: str = ""  # Why they stay with torch.
    family: str = ""  # The kernel that a convolution takes, where speed was weighed.


def conv_of(work: Block | Layer | None) -> Conv | None:
    if isinstance(work, Block):
        return work.conv
    return work if isinstance(work, Conv) else None


def plan(layers: Sequence[Layer], situation: Situation) -> list[Step]:
    """Covers `layers`, in order, with steps."""
    reason = _why_none_can_run(layers, situation)
    if reason is not None:
        return [Step(0, len(layers), None, reason)]
    steps: list[Step] = []
    start, size = 0, situation.size
    while start < len(layers):
        step = _choose_step(layers, start, size, situation)
        for layer in layers[step.start : step.stop]:
            size = layer.output_size(size)
        steps.append(step)
        start = step.stop
    return _without_idle_steps(steps, situation) if situation.weighs_speed() else steps


def _why_none_can_run(layers: Sequence[Layer], situation: Situation) -> str | None:
    if situation.device.type not in DEVICES:
        return f"we have no kernels for {situation.device.type}"
    if situation.dtype not in DTYPES:
        return f"we have no kernels for {situation.dtype}"
    for layer in layers:
        # To an upsample, three dimensions are a batch of signals, not one image.
        ranks = (4,) if isinstance(layer, Upsample) else (3, 4)
        if situation.rank not in ranks and not isinstance(layer, Activation | Softmax):
            return f"its input has {situation.rank} dimensions"
        reason = layer.why_unsupported()
        if reason is not None:
            return reason
    return None


def _choose_step(layers: Sequence[Layer], start: int, size: Size, situation: Situation) -> Step:
    layer, block = layers[start], match_block(layers[start:])
    if block is not None:
        step = Step(start, start + block.length(), block)
        if situation.weighs_speed():
            step = _weigh_conv(step, block, size, situation)
        if step.work is not None:
            return step
    step = Step(start, start + 1, layer)
    if not situation.weighs_speed() or isinstance(layer, Activation | Softmax):
        return step
    if isinstance(layer, Conv):
        return _weigh_conv(step, Block(False, layer, IDENTITY, False), size, situation)
    window = layer.window() if isinstance(layer, Pool) else layer.factors()
    if math.prod(window) > _C.MOST_WINDOW_CELLS:
        return _with_torch(step, f"only windows of up to {_C.MOST_WINDOW_CELLS} cells are tuned")
    return step


def _with_torch(step: Step, reason: str) -> Step:
    return Step(step.start, step.stop, None, reason)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _conv_kernel(*args: Any, **kwargs: Any) -> tuple[str, str | None]:
    return _C.conv_kernel(*args, **kwargs)


def _weigh_conv(step: Step, block: Block, size: Size, situation: Situation) -> Step:
    conv = block.conv
    weight_shape = tuple([guard_scalar(length) for length in conv.weight_shape])
    family, reason = _conv_kernel(
        (TYPICAL_BATCH, weight_shape[1] * conv.groups, *TYPICAL_SIZE),
        weight_shape,
        situation.dtype,
        stride=pair(conv.stride),
        padding=conv.padding if isinstance(conv.padding, str) else pair(conv.padding),
        dilation=pair(conv.dilation),
        groups=conv.groups,
        upsample=block.upsample,
        activation=block.activation.name,
        negative_slope=guard_scalar(block.activation.negative_slope),
        pool=block.pool,
        device=situation.device.index,
    )
    if family == "naive":
        return _with_torch(step, f"no tuned kernel fits: {reason}")
    if not _beats_cudnn(family, conv, weight_shape):
        return _with_torch(step, f"our {family} kernel is not known to beat cuDNN on such a layer")
    height, width = conv.output_size(size)
    patches = ((height + PATCH_SIDE - 1) // PATCH_SIDE) * ((width + PATCH_SIDE - 1) // PATCH_SIDE)
    # Behind an upsample the patches cover the small image, and save over half the multiplies.
    worth = height * width * (2 if block.upsample else 1)
    has_patches = family == "wide" and weight_shape[2:] != (1, 1)
    if has_patches and worth < patches * LEAST_PIXELS_PER_PATCH:
        return _with_torch(step, f"its image leaves our {PATCH_SIDE}x{PATCH_SIDE} tiles too empty")
    return Step(step.start, step.stop, step.work, family=family)


def _beats_cudnn(family: str, conv: Conv, weight_shape: Sequence[float]) -> bool:
    """The kernels on mma.sync win where torch goes over the output again for the bias, unless
    cuDNN's faster products make up for that in a long sum. The other families win without it.
    """
    outputs, inputs, height, width = weight_shape
    # These have only a forward kernel of their own, and take their gradients on mma.sync.
    is_forward_only = family == "pointwise" or (family == "depthwise" and outputs != conv.groups)
    # So may these, depending on the layout.
    is_ragged_thin = family.startswith("thin") and max(inputs, outputs) % 8 != 0
    if family == "narrow" or is_forward_only or is_ragged_thin:
        return conv.has_bias
    if family != "portable":
        return True
    is_short = inputs * height * width <= MOST_PORTABLE_TERMS
    return conv.has_bias and conv.groups == 1 and is_short and outputs >= 4 * inputs


def runs_of(steps: list[Step]) -> list[list[Step]]:
    """Consecutive steps that are all ours, or all torch's."""
    return [list(run) for _, run in itertools.groupby(steps, key=lambda step: step.work is None)]


def _without_idle_steps(steps: list[Step], situation: Situation) -> list[Step]:
    """Gives back to torch the steps that would move just the bytes that torch moves."""
    reason = "with no bias and nothing to fuse, between NCHW tensors, cuDNN does the same work"
    weighed: list[Step] = []
    for run in runs_of(steps):
        alone = len([step for step in run if conv_of(step.work) is not None]) == 1
        for step in run:
            idle = alone and _only_transposes(step, situation)
            weighed.append(_with_torch(step, reason) if idle else step)
    kept: list[Step] = []
    for run in runs_of(weighed):
        idle = all(isinstance(step.work, Activation) for step in run)
        for step in run:
            kept.append(_with_torch(step, "on its own, torch runs it as fast") if idle else step)
    return kept


def _only_transposes(step: Step, situation: Situation) -> bool:
    """The convolution before a BatchNorm: like cuDNN, we would transpose on the way in and out."""
    conv = conv_of(step.work)
    if conv is None or step.family != "wide" or step.stop - step.start > 1:
        return False
    return not (conv.has_bias or situation.channels_last or conv.is_channels_last())
