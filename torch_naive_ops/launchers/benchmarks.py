"""Times a user's launchers on the cases that `bench` then gives to our kernels and to torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .. import timing
from ..benchmarking.cases import Case, cases_of
from ..benchmarking.measure import Result
from ..checking.rows import summary_of
from ..checking.trial import Tensors
from ..table import OPS, Benchmark, Sample
from ..table.convolution import conv2d_benchmarks
from ..table.entry import Shape, shape_text
from .calls import Sizes, make_call
from .compiling import Build
from .isolation import Runner
from .library import Library
from .signatures import Launcher, launchers_of
from .verdicts import check_values

YOURS = "yours"

# Launchers take one image, so everyone gets one, large enough that its launch hardly counts.
_IMAGE = (1, 256, 128, 128)
_SMALL_IMAGE = (1, 256, 64, 64)
_LAYERS = [(1, 3, 256, 32, 32), (1, 256, 128, 16, 16), (1, 256, 3, 32, 32), (1, 64, 64, 128, 128)]
_TENSORS: dict[str, dict[str, Shape]] = {
    "relu": {"input": _IMAGE},
    "max_pool2d": {"input": _IMAGE},
    "upsample_nearest2d": {"input": _SMALL_IMAGE},
    "mse_loss": {"input": _IMAGE, "target": _IMAGE},
    "adam": {"param0": (2**22,), "grad0": (2**22,)},
}
_ADAM_SETTINGS = {"step": 1, "alpha": 1e-3, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
_MOST_COPIES = 24


def _benchmarks(op: str, layers: Sequence[Sequence[int]]) -> list[Benchmark]:
    if op == "conv2d":
        return [each for sizes in layers or _LAYERS for each in conv2d_benchmarks(*sizes)]
    sample = Sample(_TENSORS[op], channels_last=True)
    label = shape_text(next(iter(sample.shapes.values())))
    passes = (False, True) if OPS[op].differentiable else (False,)
    return [Benchmark(label, sample, {"float32": None}, gradients) for gradients in passes]


def cases_for(
    build: Build, ops: Sequence[str], layers: Sequence[Sequence[int]], precisions: list[str] | None
) -> list[Case]:
    """A forward case for each forward launcher, and one with gradients for each backward one."""
    return [
        case
        for op in ops
        for case in cases_of(OPS[op], _benchmarks(op, layers), "cuda", precisions or ["tf32"])
        if launchers_of(op)[case.benchmark.gradients].name not in build.missing
    ]


def _sizes_of(case: Case) -> tuple[Sizes, int]:
    """Of one launch, and the number of launches."""
    shapes = case.benchmark.sample.shapes
    first = next(iter(shapes.values()))
    if case.op_name in ("relu", "mse_loss", "adam"):
        return {"size": math.prod(first), **(_ADAM_SETTINGS if case.op_name == "adam" else {})}, 1
    images, channels, height, width = first
    if case.op_name != "conv2d":
        return {"H": height, "W": width, "C": channels}, images
    outputs, _, side, _ = shapes["weight"]
    return {"H": height, "W": width, "C_in": channels, "C_out": outputs, "K": side}, images


@dataclass(frozen=True)
class _Launch:
    """A call, less the reference that it was checked against."""

    launcher: Launcher
    numbers: Sizes
    buffers: Tensors
    zeroed: Sequence[str]
    problems: Sequence[str]

    def on_own_copy(self, library: Library) -> timing.Step:
        own = {name: each.cuda() for name, each in self.buffers.items()}
        values: dict[str, Tensor | float] = {**self.numbers, **own}
        arguments = [values[name] for name in self.launcher.parameters]

        def step() -> None:
            for name in self.zeroed:
                own[name].zero_()
            library.launch(self.launcher.name, *arguments)

        return step


def _checked_launch(runner: Runner, launcher: Launcher, case: Case) -> _Launch:
    call = make_call(launcher, _sizes_of(case)[0], allow_tf32=case.precision.name == "tf32")
    problems = []
    if launcher.name in runner.build.misfits:
        problems = [runner.build.misfit(launcher.name)]
    elif launcher.name in runner.build.definitions:
        problems = check_values(runner, call)
    zeroed = list(call.expected) if launcher.adds else []
    return _Launch(launcher, call.numbers, call.blank_buffers(), zeroed, problems)


class Stopwatch:
    """Checks every case in the child process first, so that only what works runs in this one."""

    def __init__(self, runner: Runner, cases: Sequence[Case]) -> None:
        self._launches: dict[str, list[_Launch]] = {}
        shared: dict[tuple[str, str, str], _Launch] = {}
        for case in cases:
            for launcher in launchers_of(case.op_name)[: 1 + case.benchmark.gradients]:
                key = (launcher.name, case.benchmark.label, case.precision.name)
                shared[key] = shared.get(key) or _checked_launch(runner, launcher, case)
                self._launches.setdefault(case.name, []).append(shared[key])
        self._library = Library(runner.build)

    def add_time(self, result: Result, seconds: float) -> None:
        """Makes the user's launchers the subject of `result`, with their time or their problem."""
        result.subject = YOURS
        launches = self._launches[result.case.name]
        for launch in launches:
            if launch.problems:
                result.problems.append(f"{launch.launcher.name}: {'; '.join(launch.problems)}")
                return
        held = sum(each.nbytes for launch in launches for each in launch.buffers.values())
        copies = min(timing.copies_to_outrun_cache(held), _MOST_COPIES)
        try:
            steps = [each.on_own_copy(self._library) for _ in range(copies) for each in launches]
            step_time = timing.alternate({YOURS: timing.QueueTimer(steps)}, seconds)[YOURS]
        except RuntimeError as error:
            result.problems.append(f"{YOURS}: {summary_of(error)}")
        else:
            result.times[YOURS] = step_time * len(launches) * _sizes_of(result.case)[1]
