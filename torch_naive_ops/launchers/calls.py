"""The calls that launchers are checked on, and what torch makes of them in float64."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from ..checking.trial import Tensors, evaluate
from ..table import OPS
from .signatures import Launcher

Sizes = Mapping[str, float]

ROUNDING = 2.0**-24
TF32_ROUNDING = 2.0**-9  # Of a product whose two operands were both truncated.
KINK_DISTANCE = 0.25
"""No two cells of a pool's window are closer, and no input of relu but 0 itself is closer to 0."""
# 1 - powf(beta, step) cancels in float32, which costs Adam's step about four digits.
_ADAM_STEP_ERROR = 1e-3


def _sizes(names: str, *rows: Sequence[float]) -> list[Sizes]:
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


# Each list starts with a small, ragged call, in which a failure is easiest to read.
_FLAT = _sizes("size", (2_500,), (1,), (7,), (256,), (4_096,), (70_001,), (2**20 + 3,))
_IMAGES = _sizes(
    "H W C",
    *((10, 14, 19), (2, 2, 1), (8, 8, 4), (7, 9, 3), (6, 6, 5), (16, 16, 128), (38, 70, 3)),
    (32, 32, 256),
)
SIZES = {
    "relu": _FLAT,
    "max_pool2d": _IMAGES,
    "upsample_nearest2d": [*_IMAGES[:-1], *_sizes("H W C", (1, 1, 1), (16, 16, 256))],
    "mse_loss": _FLAT,
    "conv2d": _sizes(
        "H W C_in C_out K",
        *((9, 11, 3, 5, 3), (8, 8, 8, 8, 3), (1, 1, 2, 2, 3), (6, 7, 4, 3, 5), (5, 5, 6, 6, 1)),
        *((19, 37, 5, 35, 3), (32, 32, 3, 256, 3), (32, 32, 256, 3, 3), (8, 8, 128, 128, 3)),
    ),
    "adam": _sizes(
        "size step alpha beta1 beta2 epsilon",
        (2_500, 3, 0.25, 0.75, 0.875, 0.125),
        (1, 2, 0.01, 0.9, 0.999, 1e-8),
        (4_096, 1, 0.001, 0.9, 0.999, 1e-8),
        (300_007, 1_000, 0.001, 0.9, 0.999, 1e-8),
    ),
}


@dataclass
class Call:
    """One call of a launcher. Images are (H, W, C), as they lie in memory."""

    launcher: Launcher
    sizes: Sizes
    inputs: Tensors
    formula: Callable[[Tensors], Tensors]
    """The outputs, from float64 inputs."""
    terms: Mapping[str, int] = field(default_factory=dict)
    """For each output that rounds, the length of its sums. Any other must be exact."""
    magnitudes: Callable[[Tensors], Tensors] | None = None
    """What rounding errors scale with, if not the formula on absolute values."""
    operand_rounding: float = 0

    def __str__(self) -> str:
        return ", ".join(f"{name}={value:.8g}" for name, value in self.sizes.items())

    @property
    def numbers(self) -> Sizes:
        """The sizes, under every name that a launcher has for them."""
        if "C" not in self.sizes:
            return self.sizes
        height, width, channels = (self.sizes[name] for name in "HWC")
        pooled = (height // 2) * (width // 2) * channels
        return {**self.sizes, "H_in": height, "W_in": width, "size_out": pooled}

    @property
    def in_float64(self) -> Tensors:
        return {k: v.double() if v.is_floating_point() else v for k, v in self.inputs.items()}

    @functools.cached_property
    def expected(self) -> Tensors:
        return {name: each.contiguous() for name, each in self.formula(self.in_float64).items()}

    @functools.cached_property
    def _magnitudes(self) -> Tensors:
        absolute = {name: each.abs() for name, each in self.in_float64.items()}
        return (self.magnitudes or self.formula)(absolute)

    def tolerance(self, name: str, start: Tensor | None = None) -> Tensor:
        """How far each cell may stray, if it is a plain float32 sum that began at `start`.

        Roundings of either sign add up as the root of their number. In a very long sum, small terms
        are lost outright, always the same way, and that grows as the number itself.
        """
        if name not in self.terms:
            return torch.zeros_like(self.expected[name])
        terms = self.terms[name]
        relative = ROUNDING * (16 + 4 * math.sqrt(terms) + terms / 16) + self.operand_rounding
        return relative * (self._magnitudes[name] + (0 if start is None else start.abs()))

    def blank_buffers(self) -> dict[str, Tensor]:
        """The inputs, and zeros for each output."""
        blanks = {
            name: torch.zeros(each.shape, dtype=torch.int32 if name == "indices" else torch.float32)
            for name, each in self.expected.items()
        }
        return {**blanks, **self.inputs}


def as_batch(image: Tensor) -> Tensor:
    return image.permute(2, 0, 1)[None] if image.dim() == 3 else image


def as_image(batch: Tensor) -> Tensor:
    return batch[0].permute(1, 2, 0) if batch.dim() == 4 else batch


def _through_table(op: str, arguments: Sequence[str], **options: int) -> Callable[..., Tensors]:
    """The op table's reference as a formula: the output, or given `grad_output` the gradients."""

    def formula(inputs: Tensors) -> Tensors:
        tensors = {name: as_batch(inputs[name]) for name in arguments}
        grad_output = as_batch(inputs["grad_output"]) if "grad_output" in inputs else None
        results = evaluate(OPS[op].reference, tensors, options, grad_output)
        if grad_output is None:
            return {"output": as_image(results["output"])}
        gradients = {f"grad_{name}": results[f"{name} gradient"] for name in arguments}
        return {**gradients, "grad_input": as_image(gradients["grad_input"])}

    return formula


class _Maker:
    """Makes an op's calls. Its forward and backward launchers get the same inputs."""

    def __init__(self, launcher: Launcher, sizes: Sizes) -> None:
        self.sizes, self.backward = sizes, launcher.forward is not None
        self.call = functools.partial(Call, launcher, sizes)
        self.generator = torch.Generator().manual_seed(0)

    def whole(self, names: str) -> list[int]:
        return [int(self.sizes[name]) for name in names.split()]

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32)

    def relu(self) -> Call:
        values = self.draw(*self.whole("size"))
        inputs = {"input": values + KINK_DISTANCE * values.sign()}
        inputs["input"][5::97] = 0
        if self.backward:
            inputs["grad_output"] = self.draw(len(values))
        return self.call(inputs, _through_table("relu", ["input"]))

    def max_pool2d(self) -> Call:
        height, width, channels = shape = self.whole("H W C")

        def pool(inputs: Tensors) -> Tensors:
            output, pixels = F.max_pool2d(as_batch(inputs["input"]), 2, return_indices=True)
            indices = as_image(pixels) * channels + torch.arange(channels)
            return {"output": as_image(output), "indices": indices.double()}

        def route(inputs: Tensors) -> Tensors:
            cells = inputs["grad_output"].new_zeros(math.prod(shape))
            cells.index_add_(0, inputs["indices"].flatten(), inputs["grad_output"].flatten())
            return {"grad_input": cells.view(shape)}

        # Each place in a window has its own remainder, so there are no ties.
        places = 2 * (torch.arange(height) % 2)[:, None] + torch.arange(width) % 2
        image = (8 * self.draw(*shape)).floor() + KINK_DISTANCE * places[..., None]
        image += self.draw(channels).round(decimals=3)
        if not self.backward:
            return self.call({"input": image}, pool)
        indices = pool({"input": image})["indices"].int().contiguous()
        return self.call({"grad_output": self.draw(*indices.shape), "indices": indices}, route)

    def upsample_nearest2d(self) -> Call:
        height, width, channels = self.whole("H W C")
        image = self.draw(height, width, channels)
        formula = _through_table("upsample_nearest2d", ["input"])
        if not self.backward:
            return self.call({"input": image}, formula)
        return self.call(
            {"grad_output": self.draw(2 * height, 2 * width, channels)},
            lambda inputs: formula({**inputs, "input": image.double()}),
            {"grad_input": 4},
        )

    def mse_loss(self) -> Call:
        (size,) = self.whole("size")
        inputs = {"output": self.draw(size), "target": self.draw(size)}

        def formula(inputs: Tensors) -> Tensors:
            pair = {"input": inputs["output"], "target": inputs["target"]}
            one = torch.ones((), dtype=torch.float64)
            results = evaluate(OPS["mse_loss"].reference, pair, {}, one)
            if self.backward:
                return {"grad_input": results["input gradient"]}
            return {"loss": size * results["output"]}

        def magnitudes(absolute: Tensors) -> Tensors:
            return formula({**absolute, "target": -absolute["target"]})

        return self.call(inputs, formula, {"loss": size, "grad_input": 1}, magnitudes)

    def conv2d(self) -> Call:
        height, width, c_in, c_out, side = self.whole("H W C_in C_out K")
        inputs = {
            "input": self.draw(height, width, c_in),
            "weights": self.draw(c_out, c_in, side, side) / math.sqrt(c_in * side**2),
            "bias": self.draw(c_out),
        }
        formula = _through_table("conv2d", list(inputs), padding=side // 2)
        if not self.backward:
            return self.call(inputs, formula, {"output": c_in * side**2 + 1})
        bias = inputs.pop("bias").double()
        pixels = height * width
        return self.call(
            {**inputs, "grad_output": self.draw(height, width, c_out)},
            lambda inputs: formula({**inputs, "bias": bias}),
            {"grad_input": c_out * side**2, "grad_weights": pixels, "grad_bias": pixels},
        )

    def adam(self) -> Call:
        size, step = self.whole("size step")
        as_passed = torch.tensor([self.sizes[k] for k in ("alpha", "beta1", "beta2", "epsilon")])
        lr, beta1, beta2, eps = as_passed.float().tolist()
        inputs = {name: self.draw(size) for name in ("weights", "grad", "m", "v")}
        inputs["m"] *= step > 1
        inputs["v"] = (step > 1) * (inputs["v"].square() + 0.01)

        def formula(inputs: Tensors) -> Tensors:
            state = {name: inputs[name].clone() for name in ("weights", "m", "v")}
            adam(
                params=[state["weights"]],
                grads=[inputs["grad"]],
                exp_avgs=[state["m"]],
                exp_avg_sqs=[state["v"]],
                max_exp_avg_sqs=[],
                state_steps=[torch.tensor(step - 1.0)],
                amsgrad=False,
                beta1=beta1,
                beta2=beta2,
                lr=lr,
                weight_decay=0,
                eps=eps,
                maximize=False,
            )
            return state

        def magnitudes(absolute: Tensors) -> Tensors:
            after, before = formula(absolute), absolute["weights"]
            moved = (after["weights"] - before).abs()
            weights = before + moved * _ADAM_STEP_ERROR / (20 * ROUNDING)
            return {"weights": weights, "m": absolute["m"] + absolute["grad"], "v": after["v"]}

        return self.call(inputs, formula, {"weights": 1, "m": 2, "v": 2}, magnitudes)


def make_call(launcher: Launcher, sizes: Sizes, allow_tf32: bool = False) -> Call:
    call: Call = getattr(_Maker(launcher, sizes), launcher.op)()
    if allow_tf32 and OPS[launcher.op].tensor_cores:
        call.operand_rounding = TF32_ROUNDING
    return call
