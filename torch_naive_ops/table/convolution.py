"""The convolution, and the block that fuses it with its neighbours."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import functional
from .entry import Benchmark, Op, Sample, Target, Traffic, cpu_benchmark, shape_text, tiny_benchmark

_GEOMETRY = ("stride", "dilation", "groups")


def _layer(
    batch: int,
    inputs: int,
    outputs: int,
    height: int,
    width: int,
    kernel: int | tuple[int, int] = 3,
    *,
    bias: bool = True,
    **options: Any,
) -> Sample:
    window = (kernel, kernel) if isinstance(kernel, int) else kernel
    shapes = {
        "input": (batch, inputs, height, width),
        "weight": (outputs, inputs // options.get("groups", 1), *window),
        **({"bias": (outputs,)} if bias else {}),
    }
    return Sample(shapes, options, channels_last=True)


def _same(*sizes: int, **options: Any) -> Sample:
    """A layer that keeps the image's size, but for any stride."""
    layer = _layer(*sizes, **options)
    padding = layer.shapes["weight"][-1] // 2 * options.get("dilation", 1)
    return layer.but(options={**layer.options, "padding": padding})


def _on_gpu(*samples: Sample) -> list[Sample]:
    return [sample.but(gpu_only=True) for sample in samples]


def _label(sample: Sample) -> str:
    outputs, _, *window = sample.shapes["weight"]
    parts = [f"{shape_text(sample.shapes['input'])} to {outputs}"]
    parts += [shape_text(tuple(window))] * (window != [3, 3])
    parts += [f"{name} {sample.options[name]}" for name in _GEOMETRY if name in sample.options]
    return ", ".join(parts)


def _flops(sample: Sample) -> float:
    """Of a same-padded layer. An upsample adds none: the taps can be applied to the small image."""
    batch, _, height, width = sample.shapes["input"]
    stride: int = sample.options.get("stride", 1)
    return 2 * batch * height * width / stride**2 * math.prod(sample.shapes["weight"])


def conv2d_benchmarks(*sizes: int, kind: str = "") -> list[Benchmark]:
    """Both passes of a same-padded layer: batch, inputs, outputs, height, width and kernel size."""
    forward, with_gradients = {
        "thin": (Target(each=3), Target(each=3)),
        "wide": (Target(mean=1.8, each=1), Target(mean=2, each=1)),
    }.get(kind, (None, None))
    return _both_passes(_same(*sizes), kind, forward, with_gradients)


def _both_passes(
    sample: Sample,
    kind: str,
    forward: Target | None,
    with_gradients: Target | None,
    precisions: tuple[str, ...] = ("tf32", "bfloat16"),
) -> list[Benchmark]:
    return [
        Benchmark(_label(sample), sample, dict.fromkeys(precisions, target), gradients, kind)
        for gradients, target in ((False, forward), (True, with_gradients))
    ]


_WIDE, _THIN_INPUT, _THIN_OUTPUT = (2, 8, 16, 5, 7), (2, 3, 16, 5, 7), (2, 16, 3, 5, 7)
_TIMED_LAYERS = {
    "thin": [(64, 3, 256, 32, 32), (64, 256, 3, 32, 32)],
    "wide": [
        (64, 256, 128, 16, 16),
        (64, 128, 128, 8, 8),
        (64, 128, 256, 16, 16),
        (32, 64, 64, 112, 112),
        (32, 256, 256, 56, 56),
        (8, 32, 32, 256, 256),
    ],
}
_OTHER_LAYERS = [
    # ResNet-50: the stem, both ends of a bottleneck, and the two ways down.
    _same(32, 3, 64, 224, 224, 7, stride=2),
    _same(32, 64, 256, 56, 56, 1),
    _same(32, 1024, 256, 14, 14, 1),
    _same(32, 128, 128, 56, 56, stride=2),
    _same(32, 256, 512, 56, 56, 1, stride=2),
    # MobileNetV2 and ConvNeXt.
    _same(32, 24, 144, 56, 56, 1),
    _same(32, 144, 144, 56, 56, groups=144),
    _same(32, 96, 96, 112, 112, stride=2, groups=96),
    _same(32, 192, 192, 28, 28, 7, groups=192),
    # Dilated, grouped, 5x5, and odd channel counts.
    _same(8, 256, 256, 64, 64, dilation=2),
    _same(32, 256, 256, 28, 28, groups=32),
    _same(32, 64, 64, 56, 56, 5),
    _same(32, 67, 99, 56, 56),
]
_OTHER_TARGET, _STRICT_TARGET = Target(mean=1.3, each=0.8), Target(mean=2)

_FAMILIES = ("wide", "thin_input", "thin_output")

CONV2D = Op(
    "conv2d",
    functional.conv2d,
    F.conv2d,
    examples=[
        _same(*_WIDE),
        _same(*_THIN_INPUT),
        _same(*_THIN_OUTPUT),
        _layer(2, 4, 6, 6, 5, (3, 2), stride=2, padding=(1, 0), groups=2),
        _same(2, 4, 4, 5, 7, groups=4),
        _same(2, 2, 3, 6, 7, stride=5),
        _same(2, 3, 5, 4, 6, 1),
    ],
    edge_cases=[
        # Unusual geometry.
        *_layer(1, 2, 3, 7, 6, 2, stride=(2, 3), padding=(2, 1), dilation=(3, 2)).in_both_layouts(),
        _layer(1, 2, 2, 4, 5, (2, 4), padding="same"),
        _layer(2, 3, 6, 4, 4, groups=3, padding="valid", bias=False),
        _layer(2, 5, 7, 4, 3, 1, padding=2),
        Sample({"input": (2, 4, 5), "weight": (3, 2, 3, 3), "bias": (3,)}, {"padding": 1}),
        # Each tuned family: both layouts, images smaller than a tile, no padding, no bias.
        *_same(2, 24, 8, 9, 11).in_both_layouts(),
        *_same(2, 1, 24, 13, 19).in_both_layouts(),
        *_same(2, 24, 2, 13, 19).in_both_layouts(),
        *_same(1, 4, 8, 9, 11, 5).in_both_layouts(),
        *_same(1, 8, 4, 9, 11, 5).in_both_layouts(),
        *(_same(5, *sizes[1:3], 1, 1) for sizes in (_WIDE, _THIN_INPUT, _THIN_OUTPUT)),
        *(_layer(*sizes) for sizes in (_WIDE, _THIN_INPUT, _THIN_OUTPUT)),
        *_same(*_WIDE, bias=False).badly_scaled(),
        *_same(*_THIN_INPUT, bias=False).badly_scaled(),
        *_same(*_THIN_OUTPUT, bias=False).badly_scaled(),
        *_same(2, 6, 6, 9, 11, stride=2, groups=6).in_both_layouts(),
        *_same(2, 6, 9, 6, 10, 1).in_both_layouts(),
        *_same(2, 3, 9, 7, 9, 1, stride=2).in_both_layouts(),
        *_same(2, 9, 13, 9, 11, stride=2, bias=False).badly_scaled(),
        # Several ragged channel slices; then more tiles than a GPU has room for at once.
        *_on_gpu(
            *_same(3, 72, 136, 17, 23).in_both_layouts(),
            _same(5, 264, 40, 8, 8),
            _same(3, 128, 256, 16, 16),
            _same(3, 3, 264, 17, 35),
            *_same(3, 3, 72, 17, 40).in_both_layouts(),
            *_same(3, 72, 3, 17, 40).in_both_layouts(),
            *_same(3, 3, 67, 17, 40).in_both_layouts(),
            *_same(3, 67, 3, 17, 40).in_both_layouts(),
            _same(3, 2, 72, 35, 17, 5),
            _same(3, 264, 3, 17, 35),
            _same(3, 72, 1, 35, 17, 5),
            _same(37, 16, 24, 45, 50),
            _same(37, 3, 24, 45, 50),
            _same(37, 24, 3, 45, 50),
            *_same(3, 67, 131, 17, 23, 5, dilation=2).in_both_layouts(),
            *_same(5, 72, 136, 29, 30, stride=2).in_both_layouts(),
            _same(5, 136, 72, 15, 22, 1, stride=2),
            _same(3, 80, 144, 15, 21, groups=2),
            _same(37, 3, 64, 45, 50, 7, stride=2),
            _same(37, 136, 264, 23, 25, 1),
            _same(37, 24, 36, 23, 25, stride=2, groups=3),
            *_same(5, 88, 88, 23, 25, groups=11).in_both_layouts(),
            *_same(5, 120, 3, 23, 25, 7).in_both_layouts(),
            _same(37, 1, 2, 45, 50),
            _same(37, 19, 19, 23, 25, groups=19),
            *_same(5, 136, 72, 14, 14, 1).in_both_layouts(),
            *_same(5, 40, 40, 23, 25, 5, groups=40).in_both_layouts(),
            _same(1, 300, 35, 7, 7, 5),
            *(_same(37, 40, 40, 23, 25, kernel, groups=40) for kernel in (5, 7, 9)),
            *(_same(19, 152, 152, 23, 25, groups=152, stride=stride) for stride in (1, 2)),
            *_same(37, 2, 36, 44, 48, 1).in_both_layouts(),
            *_same(3, 264, 256, 12, 14, 1).in_both_layouts(),
        ),
    ],
    invalid=[
        (Sample({"input": (4, 4), "weight": (2, 4, 3, 3)}), "input"),
        (Sample({"input": (1, 4, 5, 5), "weight": (2, 4, 3)}), "weight"),
        (Sample({"input": (1, 4, 5, 5), "weight": (2, 3, 3, 3)}), "channels"),
        (Sample({"input": (1, 4, 5, 5), "weight": (2, 4, 3, 3), "bias": (3,)}), "bias"),
        (_layer(1, 4, 2, 2, 5), "kernel"),
        (_layer(1, 4, 3, 5, 5, groups=2), "groups"),
        (_layer(1, 4, 2, 5, 5).but(options={"groups": 0}), "groups"),
        (_layer(1, 4, 2, 5, 5, stride=0), "stride"),
        (_layer(1, 4, 2, 5, 5, stride=(1, 1, 1)), "stride"),
        (_layer(1, 4, 2, 5, 5, dilation=0), "dilation"),
        (_layer(1, 4, 2, 5, 5, padding=-1), "padding"),
        (_layer(1, 4, 2, 5, 5, padding="full"), "padding"),
        (_layer(1, 4, 2, 5, 5, padding="same", stride=2), "stride"),
    ],
    benchmarks=[
        *(
            benchmark
            for kind, layers in _TIMED_LAYERS.items()
            for sizes in layers
            for benchmark in conv2d_benchmarks(*sizes, kind=kind)
        ),
        *(
            benchmark
            for sample in _OTHER_LAYERS
            for benchmark in _both_passes(sample, "other", _OTHER_TARGET, _OTHER_TARGET)
        ),
        *(
            benchmark
            for layers in _TIMED_LAYERS.values()
            for sizes in layers
            for benchmark in _both_passes(
                _same(*sizes), "strict", _STRICT_TARGET, _STRICT_TARGET, ("float32",)
            )
        ),
        tiny_benchmark(_same(1, 8, 8, 4, 4), "tf32", extra_us=0),
        *(
            cpu_benchmark(sample, _label(sample))
            for sample in (
                _same(4, 3, 256, 32, 32),
                _same(4, 256, 3, 32, 32),
                _same(4, 128, 128, 8, 8),
                _same(2, 3, 64, 224, 224, 7, stride=2),
                _same(2, 64, 256, 56, 56, 1),
                _same(4, 256, 256, 28, 28, groups=32),
                _same(4, 144, 144, 56, 56, groups=144),
            )
        ),
    ],
    tensor_cores=True,
    families=(*_FAMILIES, "narrow", "portable", "depthwise", "pointwise"),
    whole_numbers=lambda sample: 3,
    backward_traffic=Traffic(inputs=2),
    flops=_flops,
)


def _activate(values: Tensor, activation: str, negative_slope: float) -> Tensor:
    if activation == "leaky_relu":
        return F.leaky_relu(values, negative_slope)
    function: Callable[[Tensor], Tensor] = getattr(torch, activation, lambda same: same)
    return function(values)


def _conv_block(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    upsample: bool = False,
    activation: str = "identity",
    negative_slope: float = 0.01,
    pool: bool = False,
) -> Tensor:
    if upsample:
        input = F.interpolate(input, scale_factor=2, mode="nearest")
    values = F.conv2d(input, weight, bias, padding="same")
    values = _activate(values, activation, negative_slope)
    return F.max_pool2d(values, 2) if pool else values


def _undecided(
    *tensors: Tensor,
    tolerance: float,
    upsample: bool = False,
    activation: str = "identity",
    negative_slope: float = 0.01,
    pool: bool = False,
) -> Tensor:
    """The outputs with a sum next to the activation's kink, or a near tie for the pool."""
    sums = _conv_block(*tensors, upsample=upsample)
    typical = sums.square().mean().sqrt()
    at_kink = (sums.abs() <= tolerance * typical) & (activation in ("relu", "leaky_relu"))
    if not pool:
        return at_kink

    def windows(image: Tensor) -> Tensor:
        return image.unfold(2, 2, 2).unfold(3, 2, 2).flatten(-2)

    # A window that relu turns off ties at 0, yet its gradient is 0 whichever cell wins.
    rivals = sums if activation == "relu" else _activate(sums, activation, negative_slope)
    *_, second, winner = windows(rivals).sort().values.unbind(-1)
    return windows(at_kink).any(-1) | (winner - second <= tolerance * (typical + winner.abs()))


def _block_benchmark(*sizes: int, **options: Any) -> Benchmark:
    sample = _layer(*sizes, **options)
    fused = [value if isinstance(value, str) else name for name, value in options.items()]
    targets = dict.fromkeys(("tf32", "bfloat16"), Target(mean=4, each=1.5))
    return Benchmark(", ".join([_label(sample), *fused]), sample, targets, gradients=True)


_RELU_POOL: dict[str, Any] = {"activation": "relu", "pool": True}
_UPSAMPLE_RELU: dict[str, Any] = {"upsample": True, "activation": "relu"}

CONV_BLOCK = Op(
    "conv_block",
    functional.conv_block,
    _conv_block,
    examples=[
        _layer(*_THIN_INPUT, **_RELU_POOL),
        _layer(*_WIDE, **_RELU_POOL),
        _layer(*_WIDE, **_UPSAMPLE_RELU),
        _layer(*_THIN_OUTPUT, upsample=True, activation="sigmoid"),
    ],
    edge_cases=[
        _layer(1, 2, 4, 3, 2, upsample=True, activation="tanh", pool=True),
        _layer(1, 2, 2, 5, 4, activation="leaky_relu", negative_slope=-0.5, pool=True),
        _layer(1, 2, 2, 3, 3, **_UPSAMPLE_RELU),
        *(
            _layer(*sizes, **options).but(channels_last=channels_last)
            for sizes in (_WIDE, _THIN_INPUT, _THIN_OUTPUT)
            for options, channels_last in (
                ({"activation": "leaky_relu", "negative_slope": 0.2}, True),
                ({"activation": "tanh", "pool": True}, False),
                ({"upsample": True, "bias": False}, False),
                ({"upsample": True, **_RELU_POOL}, True),
            )
        ),
        _layer(1, 4, 8, 9, 11, 5, pool=True),
        _layer(1, 8, 4, 5, 6, 5, **_UPSAMPLE_RELU),
        *_layer(*_WIDE, bias=False, **_RELU_POOL).badly_scaled(),
        *_on_gpu(
            _layer(3, 72, 136, 17, 23, **_RELU_POOL),
            _layer(3, 72, 136, 9, 13, **_UPSAMPLE_RELU),
            _layer(3, 35, 40, 9, 13, 5, **_UPSAMPLE_RELU),
            _layer(3, 3, 264, 17, 35, **_RELU_POOL),
            _layer(3, 136, 3, 9, 19, upsample=True),
            _layer(37, 16, 24, 45, 50, **_RELU_POOL),
            _layer(37, 16, 24, 23, 25, **_UPSAMPLE_RELU),
            _layer(37, 3, 24, 45, 50, **_RELU_POOL),
            _layer(37, 24, 3, 23, 25, upsample=True),
            _layer(37, 1, 6, 23, 25, 5, **_RELU_POOL),
            _layer(37, 3, 24, 23, 25, **_UPSAMPLE_RELU),
            _layer(3, 35, 67, 17, 23, **_RELU_POOL),
            _layer(3, 35, 67, 9, 13, 5, **_UPSAMPLE_RELU),
        ),
    ],
    invalid=[
        (Sample({"input": (4, 4), "weight": (2, 4, 3, 3)}), "input"),
        (Sample({"input": (1, 4, 5, 5), "weight": (2, 3, 3, 3)}), "channels"),
        (Sample({"input": (1, 4, 5, 5), "weight": (2, 4, 3, 3), "bias": (3,)}), "bias"),
        (_layer(1, 4, 2, 5, 5, activation="softmax"), "activation"),
        (_layer(1, 4, 2, 1, 5, pool=True), "pool"),
    ],
    benchmarks=[
        _block_benchmark(64, 3, 256, 32, 32, **_RELU_POOL),
        _block_benchmark(64, 256, 128, 16, 16, **_RELU_POOL),
        _block_benchmark(64, 128, 256, 8, 8, **_UPSAMPLE_RELU),
        _block_benchmark(64, 256, 3, 16, 16, upsample=True),
        cpu_benchmark(_layer(4, 3, 256, 32, 32, **_RELU_POOL), "4x3x32x32 to 256, relu, pool"),
    ],
    tensor_cores=True,
    families=_FAMILIES,
    # Ties and folded weights are exact only while the sums stay under bfloat16's 256.
    whole_numbers=lambda sample: int(sample.options.get("activation") in (None, "relu")),
    undecided=_undecided,
    backward_traffic=Traffic(inputs=2),
    flops=_flops,
)

OPS = [CONV2D, CONV_BLOCK]
