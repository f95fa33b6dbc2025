"""Says where a launcher's output is wrong and, where the errors have a pattern, why."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..checking.trial import Tensors
from .calls import TF32_ROUNDING, Call, Sizes

_AXES = {1: ("i",), 3: ("h", "w", "c"), 4: ("c_out", "c_in", "ky", "kx")}
_BLOCK_SIZES = (1024, 512, 256, 128, 64, 32)
_WARP = 32


def is_close(actual: Tensor, expected: Tensor, tolerance: Tensor) -> Tensor:
    """For each cell. Never true of a NaN."""
    return (actual.double() - expected).abs() <= tolerance


@dataclass(frozen=True)
class _Layout:
    """Another order in memory for the tensors of one rank: images have 3, and weights 4."""

    rank: int
    order: tuple[int, ...]
    flips: tuple[int, ...] = ()

    def read(self, memory: Tensor) -> Tensor:
        if memory.dim() != self.rank:
            return memory
        stored = memory.reshape([memory.shape[axis] for axis in self.order])
        return stored.movedim(tuple(range(self.rank)), self.order).flip(self.flips)

    def write(self, values: Tensor) -> Tensor:
        if values.dim() != self.rank:
            return values
        return values.flip(self.flips).permute(self.order).reshape(values.shape)


_LAYOUTS = {
    "images are indexed as CHW, but they are HWC": _Layout(3, (2, 0, 1)),
    "H and W are swapped": _Layout(3, (1, 0, 2)),
    "the weights are flipped in ky and kx": _Layout(4, (0, 1, 2, 3), flips=(2, 3)),
    "the weights are transposed: ky and kx are swapped": _Layout(4, (0, 1, 3, 2)),
    "the weights are transposed: indexed as [C_in][C_out][K][K]": _Layout(4, (1, 0, 2, 3)),
    "the weights are transposed: indexed as [C_out][K][K][C_in]": _Layout(4, (0, 2, 3, 1)),
    "the weights are transposed: indexed as [K][K][C_in][C_out]": _Layout(4, (2, 3, 1, 0)),
}

Guesses = Iterator[tuple[str, Tensor]]


def _other_layouts(call: Call, name: str) -> Guesses:
    inputs, right = call.in_float64, call.expected[name]
    for cause, layout in _LAYOUTS.items():
        if any(each.dim() == layout.rank for each in inputs.values()):
            misread = call.formula({k: layout.read(v) for k, v in inputs.items()})[name]
            yield cause, layout.write(misread)
            yield f"in reading, {cause}", misread
            yield f"in writing, {cause}", layout.write(right)


def _other_adams(call: Call) -> Guesses:
    alpha, epsilon, step = (call.sizes[name] for name in ("alpha", "epsilon", "step"))
    m, v, before = call.expected["m"], call.expected["v"], call.in_float64["weights"]

    def corrections(count: float) -> tuple[float, float]:
        return 1 - call.sizes["beta1"] ** count, 1 - call.sizes["beta2"] ** count

    first, second = corrections(step)
    moves = {
        "epsilon is under the square root": m / first / (v / second + epsilon).sqrt(),
        "epsilon is added before v's bias correction, and torch adds it after": (
            m / first * math.sqrt(second) / (v.sqrt() + epsilon)
        ),
        "the weights move up the gradient": -m / first / ((v / second).sqrt() + epsilon),
    }
    for cause, (first, second) in {
        "the bias correction is missing": (1, 1),
        "the bias correction uses step + 1, but step already counts from 1": corrections(step + 1),
        "the bias correction uses step - 1": corrections(step - 1),
    }.items():
        moves[cause] = m / first / ((v / second).sqrt() + epsilon)
    for cause, move in moves.items():
        yield cause, before - alpha * move


def _other_formulas(call: Call, name: str) -> Guesses:
    inputs, right = call.in_float64, call.expected[name]
    if "bias" in inputs:
        yield "the bias is not added", right - inputs["bias"]
    if call.launcher.name == "launch_relu_backward":
        gradient = inputs["grad_output"]
        yield "the gradient passes at input 0: test > and not >=", gradient * (inputs["input"] >= 0)
        yield "it tests the sign of grad_output and not of input", gradient.relu()
    if call.launcher.name == "launch_maxpool_forward":
        width, channels = call.sizes["W"], call.sizes["C"]
        pixels = call.expected["indices"] // channels
        yield "the maximum starts at 0, and so is never negative", call.expected["output"].relu()
        yield "indices count pixels, and not floats: multiply by C and add c", pixels
        yield "indices are places in the window", pixels // width % 2 * 2 + pixels % width % 2
    if name == "loss":
        differences = inputs["output"] - inputs["target"]
        sums = F.pad(differences.square().cumsum(0), (1, 0))
        yield "the differences are not squared", differences.abs().sum()
        for block in _BLOCK_SIZES:
            whole = len(differences) // block * block
            yield f"the tail past the last full block of {block} is not summed", sums[whole]
            yield f"only the first {block} elements are summed", sums[min(block, whole)]
    if name == "weights":
        yield from _other_adams(call)


def _region(call: Call, wrong: Tensor) -> str | None:
    """Where the wrong cells lie, if that is somewhere in particular."""
    count, first = wrong.numel(), int(wrong.flatten().nonzero()[0])
    # Half of relu's outputs and three quarters of a pool's gradient are right if left at zero.
    start = first // _WARP * _WARP if int(wrong.sum()) > (count - first) / 8 else 0
    if start and any(start == count // block * block for block in _BLOCK_SIZES):
        return f"only the tail past the last full block is wrong, from element {start} on"
    if wrong.dim() == 3:
        ring = max(int(call.sizes.get("K", 0)) // 2, 1)
        inside = wrong[ring:-ring, ring:-ring]
        if inside.numel() and not inside.any():
            return "only the border is wrong: check the padding and the bounds"
        for axis, label in enumerate(_AXES[3]):
            lines = wrong.movedim(axis, 0).flatten(1).any(1)
            line = int(lines.nonzero()[0])
            if line and lines[line:].all():
                return f"only cells with {label} >= {line} are wrong: check the grid and the bounds"
    if start:
        return f"only the first {start} elements are right: the grid may be too small"
    return None


def _factor(actual: Tensor, expected: Tensor, tolerance: Tensor) -> str | None:
    factor = float((actual * expected).sum() / expected.square().sum())
    slack = abs(factor) * (tolerance + 1e-6 * expected.abs())
    if not factor or not is_close(actual, factor * expected, slack).all():
        return None
    # Any one number is some multiple of another, so there only a round factor means something.
    if actual.numel() == 1 and abs(math.remainder(math.log2(abs(factor)), 1)) > 1e-4:
        return None
    inverse = f" (1/{1 / factor:.5g})" if abs(factor) < 1 else ""
    return f"it is off by a constant factor of {factor:.5g}{inverse}"


def _cause(call: Call, name: str, actual: Tensor, wrong: Tensor) -> str | None:
    """A single mistake that would give the whole of `actual`."""
    expected, tolerance = call.expected[name], call.tolerance(name)
    if actual[wrong].isnan().any():
        return "NaN is what lies outside the buffers, so it probably reads out of bounds"
    if not actual.any():
        return "all cells are 0"
    for guesses in (_other_formulas, _other_layouts):
        for cause, guess in guesses(call, name):
            # The cells of a guess have their own sums, so the largest tolerance stands for all.
            if is_close(actual, guess, tolerance.max()).all():
                return cause
    if "K" in call.sizes:
        rounded = replace(call, operand_rounding=TF32_ROUNDING).tolerance(name)
        if is_close(actual, expected, rounded).all():
            return "the errors are of the size of TF32's or float16's; --precision tf32 allows that"
    if factor := _factor(actual, expected, tolerance):
        return factor
    if name == "loss" and 0 < actual < expected / 2:
        return "most of the sum is lost: threads or blocks may be adding without atomicAdd"
    return None


def describe(call: Call, name: str, actual: Tensor, wrong: Tensor, untouched: Tensor) -> list[str]:
    """The first wrong cell of the output `name`, and then any patterns."""
    first = tuple(wrong.nonzero()[0].tolist())
    got, expected = actual[first].item(), call.expected[name][first].item()
    place = (
        f" at ({', '.join(_AXES[len(first)])}) = ({', '.join(map(str, first))})" if first else ""
    )
    held = "was not written" if untouched[first] else f"is {got:.8g}"
    share = f"; {int(wrong.sum()):,} of {wrong.numel():,} cells are wrong" if first else ""
    lines = [f"{name}{place} {held}, expected {expected:.8g}{share}"]

    if untouched[wrong].all():
        only_zeros = not call.expected[name][wrong].any()
        lines.append("these cells are never written" + ", and they should be set to 0" * only_zeros)
    elif cause := _cause(call, name, actual.double(), wrong):
        lines.append(cause)
    if first and (region := _region(call, wrong)):
        lines.append(region)
    return lines


def describe_strays(buffers: Tensors, name: str, offsets: Sequence[int]) -> str:
    return (
        f"it writes out of bounds: {len(offsets):,} cells from {name}[{offsets[0]}] to "
        f"{name}[{offsets[-1]}], and {name} has {buffers[name].numel():,}"
    )


_CONDITIONS: dict[str, Callable[[Sizes], object]] = {
    "H differs from W": lambda sizes: sizes.get("H") != sizes.get("W"),
    "H or W is odd": lambda sizes: sizes.get("H", 0) % 2 or sizes.get("W", 0) % 2,
    "C_in differs from C_out": lambda sizes: sizes.get("C_in") != sizes.get("C_out"),
    "K is not 3": lambda sizes: sizes.get("K", 3) != 3,
    "K is 5": lambda sizes: sizes.get("K") == 5,
    "step is above 1": lambda sizes: sizes.get("step", 1) > 1,
}


def shared_condition(failed: Sequence[Sizes], passed: Sequence[Sizes]) -> str | None:
    """What sets the calls that failed apart from those that passed."""
    for condition, holds in _CONDITIONS.items():
        if passed and all(map(holds, failed)) and not any(map(holds, passed)):
            return f"it fails only where {condition}"
    return None


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    return first.view(torch.int32) == second.view(torch.int32)
