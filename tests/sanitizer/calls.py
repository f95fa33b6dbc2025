"""The calls that may run under the sanitizer: the op table's samples, called in many styles."""

import ctypes
import functools
import itertools
import math
import random
import re
from contextlib import nullcontext
from dataclasses import dataclass

import torch

from torch_naive_ops.launchers.compiling import OUR_LIBRARY
from torch_naive_ops.table import OPS, Op, Precision, Sample
from torch_naive_ops.table.entry import one_input

# Large samples are shrunk to each of these costs, since racecheck is thousands of times slower.
SMALL, LARGE = 100_000, 2_000_000
SHARE_OF_STYLES = 0.15


@dataclass(frozen=True)
class Style:
    name: str
    offset: int = 0
    spacing: int = 1
    padding: int = 0
    """The unused elements after each innermost run, as in one part of a `cat`."""
    transposed: tuple[int, ...] = ()
    """The positions of the arguments whose last two dimensions swap places in memory."""
    reformatted: bool = False
    summed: bool = False
    twice: bool = False
    frozen: tuple[int, ...] = ()
    """The positions of the arguments that need no gradient."""
    cast: tuple[int, ...] = ()
    """The positions of the arguments that are left to autocast."""
    from_16_bits: bool = False
    """Whether those have the other 16-bit dtype, and not float32."""
    always_for: tuple[str, ...] = ()
    """The ops that take it with every small sample, and not only with a share of them."""


_PACKED = (601, 509)  # A smaller map gives each element a thread.
_TWELVE_CHANNELS = one_input(2, 12, 4, 6).but(channels_last=True)
_ARITHMETIC = [
    one_input(*_PACKED, b=0.3),
    Sample({"input": (3, 1_301), "b": (1_301,)}),
    Sample({"input": (2_048, 64), "b": (64,)}),
    Sample({"input": (30_001, 3), "b": (30_001, 1)}),
]
# For kernels that the table's samples do not reach.
FURTHER_SAMPLES = {
    "activation": [
        one_input(*shape, kind=kind)
        for kind in (1, -1, -2, -3, -4, -6)
        for shape in ((3, 67), _PACKED)
    ],
    # NCHW, which is copied in squares and, on a small GPU, in runs.
    "conv2d": [
        Sample(
            {"input": (1, 8, side, side), "weight": (64, 8, 3, 3)}, {"padding": 1}, gpu_only=True
        )
        for side in (8, 56)
    ],
    "add": _ARITHMETIC,
    "mul": _ARITHMETIC,
    "max_pool2d": [
        _TWELVE_CHANNELS,
        one_input(2, 64, 18, 18, kernel_size=3).but(channels_last=True),
    ],
    "upsample_nearest2d": [
        _TWELVE_CHANNELS,
        one_input(2, 6, 4, 6).but(channels_last=True),
        one_input(2, 64, 6, 6, scale_factor=3).but(channels_last=True),
    ],
    "heat_steps": [one_input(rows, 130, steps=41).but(gpu_only=True) for rows in (80, 180)],
    "adam": [Sample({f"tensor{i}": (5,) for i in range(2 * count)}) for count in (40, 200)],
    "softmax": [
        one_input(1, 600_001, dim=1).but(gpu_only=True),
        one_input(2, 16_384, dim=1),
        one_input(2, 16_001, dim=1),
        *(one_input(24 // length + 1, length, 1_025, dim=1) for length in (3, 7, 13, 21)),
        one_input(1, 21, 35, 35, dim=1).but(channels_last=True),
        *(one_input(1, length, 136_000 // length // 8 * 8, dim=1) for length in (1, 2, 3)),
        one_input(1, 100, 301, dim=1),
        *(one_input(1, length, 8_000 // length, dim=1) for length in (250, 500, 1_000)),
        one_input(2, 72, 16, 16, dim=1).but(channels_last=True),
    ],
}
OTHER_16_BITS = {torch.float16: torch.bfloat16, torch.bfloat16: torch.float16}
DENSE = Style("dense")
STYLES = [
    *(Style(f"offset by {elements}", offset=elements) for elements in (1, 2, 4)),
    Style("with gaps", spacing=2),
    Style("with padded rows", padding=8, always_for=("conv2d",)),
    Style("first transposed", transposed=(0,)),
    Style("second transposed", transposed=(1,)),
    Style("gradient of a sum", summed=True),
    Style("double backward", twice=True, always_for=("max_pool2d",)),
    Style("other memory format", reformatted=True, always_for=("conv2d",)),
    Style("first frozen", frozen=(0,), always_for=("conv_block",)),
    Style("autocast of the first", cast=(0,)),
    Style("autocast of the others", cast=(1, 2)),
    Style("autocast of the first, with gaps", cast=(0,), spacing=2),
    Style("autocast of the others, with gaps", cast=(1, 2), spacing=2),
    Style("autocast from 16 bits", cast=(0, 1, 2), from_16_bits=True),
]
# For kernels that take both a certain size and a certain style.
FURTHER_CALLS = [
    ("max_pool2d", one_input(2, 3, 4, 12), DENSE),
    ("softmax", one_input(1, 264, 24, 16, dim=1).but(channels_last=True), DENSE),
    ("softmax", one_input(65, 31, 11, dim=1), DENSE),
    ("upsample_nearest2d", one_input(1, 67, 13, 13), DENSE),
    ("upsample_nearest2d", one_input(2, 3, 4, 5), Style("with gaps", spacing=2)),
]
# For branches that a kernel's smallest call does not take. These always run.
BRANCH_SAMPLES = [
    # Blocks share a wide sum, forward and then backward.
    *(
        ("conv2d", Sample({"input": (1, i, 8, 8), "weight": (o, i, 3, 3)}, {"padding": 1}))
        for i, o in ((648, 64), (64, 648))
    ),
    # A strip loads its runs in vectors.
    ("softmax", one_input(3, 104, 7, 7, dim=1)),
]


@functools.cache
def _random_values(dtype):
    return torch.randn(2**16).div(4).to(dtype).repeat(2**6).cuda()


def filled(count, dtype=torch.float32):
    """An allocation with no room to spare. It is copied, so no kernel of torch's has to load."""
    values = _random_values(dtype)
    return values[:count].clone() if count <= len(values) else values.new_ones(count)


def unfilled(count, dtype=torch.float32):
    return torch.empty(count, dtype=dtype, device="cuda")


def laid_out(make, shape, dtype, channels_last, style, transposed=False):
    channels_last ^= style.reformatted
    order = [1, 3, 2, 0] if channels_last and len(shape) == 4 else list(range(len(shape)))[::-1]
    if transposed and len(shape) > 1:
        order[:2] = order[1::-1]
    strides, extent = [0] * len(shape), style.spacing
    for dim in order:
        strides[dim] = extent
        extent *= shape[dim] + (style.padding if dim == order[0] else 0)
    return make(style.offset + extent, dtype).as_strided(shape, strides, style.offset)


def cost_of(op, sample):
    """Roughly the accesses that a tool has to check."""
    cost = sample.elements
    if op.tensor_cores:
        first, second, *_ = sample.shapes.values()
        depth, rank = (first[-3], 4) if "weight" in sample.shapes else (first[-1], 2)
        cost += math.prod(first) * math.prod(second[-rank:]) / depth / min(depth, 32)
    return cost * (4 if sample.options.get("upsample") else 1)


@dataclass(frozen=True)
class OpCall:
    op: Op
    sample: Sample
    precision: Precision
    backend: str
    style: Style
    always_runs: bool = False

    def __str__(self):
        call = f"{self.op.name}({str(self.sample)[:150]})"
        return f"{call} in {self.precision.name}, {self.backend}, {self.style.name}"

    @property
    def cost(self):
        return cost_of(self.op, self.sample)

    def _tensors(self, make):
        for position, shape in enumerate(self.sample.shapes.values()):
            dtype = self.precision.dtype
            if position in self.style.cast:
                dtype = OTHER_16_BITS[dtype] if self.style.from_16_bits else torch.float32
            transposed = position in self.style.transposed
            yield laid_out(make, shape, dtype, self.sample.channels_last, self.style, transposed)

    def _gradient_for(self, make, output):
        if self.style.summed:
            gradient = make(1, output.dtype)[0].expand_as(output)
        else:
            gradient = laid_out(
                make, output.shape, output.dtype, self.sample.channels_last, self.style
            )
        return gradient.requires_grad_(self.style.twice)

    def _backward(self, make, outputs, leaves, again):
        outputs = [each for each in outputs if each is not None and each.requires_grad]
        if not outputs:
            return []
        gradients = [self._gradient_for(make, each) for each in outputs]
        results = torch.autograd.grad(
            outputs, leaves, gradients, create_graph=again, allow_unused=True
        )
        return [
            *results,
            *(self._backward(make, results, gradients + leaves, False) if again else ()),
        ]

    def __call__(self, make=filled):
        tensors = list(self._tensors(make))
        options = {**self.sample.options, "backend": self.backend}
        if self.op.stepper:
            self.op.stepper(*tensors, **options)()
            return tensors
        leaves = [t.requires_grad_() for i, t in enumerate(tensors) if i not in self.style.frozen]
        autocast = (
            torch.autocast("cuda", self.precision.dtype) if self.style.cast else nullcontext()
        )
        with self.precision.active():
            with autocast:
                results = self.op.function(*tensors, **options)
            outputs = results if isinstance(results, tuple) else [results]
            return [*outputs, *self._backward(make, outputs, leaves, self.style.twice)]


class LibraryCall:
    """The launchers of `kernels.h` that have kernels of their own."""

    cost = 1
    always_runs = False

    def __str__(self):
        return OUR_LIBRARY.name

    def __call__(self, make=filled):
        library, binary = ctypes.CDLL(str(OUR_LIBRARY)), OUR_LIBRARY.read_bytes()

        def launch(name, *arguments):
            symbol = re.search(rb"_Z%d%b\w+" % (len(name), name.encode()), binary)[0].decode()
            pointers = {id(x): ctypes.c_void_p(x.data_ptr()) for x in tensors}
            library[symbol](*(pointers.get(id(each), each) for each in arguments))

        height, width, channels = 6, 10, 3
        size = height * width * channels
        tensors = [make(count) for count in (size, size, size, size, size // 4, size // 4, 1)]
        image, grad, m, v, pooled, indices, loss = tensors
        launch("launch_maxpool_forward", image, pooled, indices, height, width, channels)
        launch("launch_maxpool_backward", pooled, grad, indices, size // 4)
        launch("launch_mse_loss", image, grad, loss, size)
        settings = map(ctypes.c_float, (1e-3, 0.9, 0.999, 1e-8))
        launch("launch_adam_update", image, grad, m, v, size, 1, *settings)
        return tensors


def shrunk(op, sample, most):
    """Halves the batch, the image, then the longest side. Equal sizes stay equal, odd ones odd."""
    while cost_of(op, sample) > most and max(map(max, sample.shapes.values())) > 8:
        first = next(iter(sample.shapes.values()))
        old = max(map(max, sample.shapes.values()))
        if len(first) == 4 and max(first[2:]) > 12:
            old = max(first[2:])
        if len(first) > 2 and first[0] > 7:
            old = first[0]
        new = old // 16 * 8 + old % 8 if old >= 16 else old - 6
        shapes = {
            name: tuple(new if size == old else size for size in shape)
            for name, shape in sample.shapes.items()
        }
        groups = {"groups": new} if sample.options.get("groups") == old else {}
        sample = sample.but(shapes=shapes, options={**sample.options, **groups})
    return sample


def is_valid(op, sample):
    tensors = [torch.empty(shape, device="meta") for shape in sample.shapes.values()]
    try:
        op.stepper or op.function(*tensors, **sample.options)
    except RuntimeError:
        return False
    return all(map(math.prod, sample.shapes.values()))


def samples_of(op):
    """Those of the tests, and small versions of those that are timed. Values choose no kernel."""
    timed = [each.sample.but(gpu_only=True) for each in op.benchmarks if op.differentiable]
    small = [shrunk(op, each, most) for each in (*op.samples, *timed) for most in (SMALL, LARGE)]
    samples = [*op.samples, *(each for each in small if is_valid(op, each))]
    if op.name == "max_pool2d":
        samples += [each.but(options={**each.options, "return_indices": True}) for each in samples]
    samples += FURTHER_SAMPLES.get(op.name, [])
    return {str(each): each for each in (one.but(values="normal") for one in samples)}.values()


def styles_of(op, sample, precision, draws):
    """All that apply for the examples, and for the other samples a share that falls with cost."""
    is_small = cost_of(op, sample) <= SMALL
    share = SHARE_OF_STYLES if is_small else SHARE_OF_STYLES / 4
    if len(sample.shapes) > 20:
        return  # Setting up an optimizer's state takes three launches for each parameter.
    has_several = op.differentiable and len(sample.shapes) > 1
    for style in STYLES:
        if (style.cast or style.frozen or 1 in style.transposed) and not has_several:
            continue
        if style.cast and precision.dtype not in OTHER_16_BITS:
            continue
        is_wanted = sample in op.examples or (is_small and op.name in style.always_for)
        if sample in FURTHER_SAMPLES.get(op.name, ()):
            is_wanted |= style.name == "with gaps" or (op.name == "conv2d" and bool(style.cast))
        if is_wanted or draws.random() < share:
            yield style


def all_calls():
    """The same list in every process."""
    draws = random.Random(0)
    calls = [LibraryCall()]
    for op in OPS.values():
        for sample, precision in itertools.product(samples_of(op), op.precisions("cuda")):
            for style in (DENSE, *styles_of(op, sample, precision, draws)):
                # The plain backends have no kernel for any particular layout.
                is_plain = not sample.gpu_only and (style is DENSE or style.twice or style.cast)
                backends = ["auto", "naive", *op.extra_backends] if is_plain else ["auto"]
                calls += [OpCall(op, sample, precision, backend, style) for backend in backends]
    for name, sample, style in FURTHER_CALLS:
        op = OPS[name]
        calls += [OpCall(op, sample, each, "auto", style) for each in op.precisions("cuda")]
    for name, sample in BRANCH_SAMPLES:
        op, images = OPS[name], sample.but(channels_last=True)
        tuned = [each for each in op.precisions("cuda") if each.dtype != torch.float64]
        calls += [OpCall(op, images, each, "tuned", DENSE, always_runs=True) for each in tuned]
    return calls
