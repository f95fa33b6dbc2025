"""Runs an op's samples and sorts the findings into rows, by backend, precision and kernel."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from .._extension import _C
from ..table import PRECISIONS, Op, Precision, Sample
from .trial import Deviation, Trial, kernel_log

_GRADCHECK_SAMPLES = 4


@dataclass
class Row:
    """The findings for one kernel. A test that does not apply to it stays None."""

    op: str
    device: str
    backend: str
    precision: str
    kernel: str
    samples: int = 0
    worst: Deviation | None = None
    whole_numbers: bool | None = None
    gradcheck: bool | None = None
    repeatable: bool | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.problems

    def record(self, test: str, passed: bool, problem: str) -> None:
        setattr(self, test, passed and getattr(self, test) is not False)
        if not passed:
            self.problems.append(problem)


def summary_of(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


@contextlib.contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Our outputs and workspaces start as NaN, so a cell that no kernel writes cannot pass."""
    _C.poison_allocations(True)
    try:
        yield
    finally:
        _C.poison_allocations(False)


def gradcheck_trials(op: Op, device: str, backend: str) -> list[Trial]:
    """The smallest samples that `backend` takes in float64: none for a tensor-core kernel."""
    if not op.differentiable:
        return []
    plain = [sample for sample in op.samples if sample.values == "normal"]
    smallest = sorted(plain, key=lambda sample: sample.elements)[:_GRADCHECK_SAMPLES]
    trials = [Trial(op, sample, PRECISIONS["float64"], device) for sample in smallest]
    return [trial for trial in trials if backend != "tuned" or not trial.tuned_refusal()]


def _gradcheck(op: Op, device: str, backend: str) -> tuple[bool | None, str]:
    """Whether first and second derivatives match finite differences, and if not, where."""
    try:
        trials = gradcheck_trials(op, device, backend)
        for trial in trials:
            function = functools.partial(op.function, **trial.sample.options, backend=backend)
            leaves = [tensor.requires_grad_() for tensor in trial.tensors.values()]
            torch.autograd.gradcheck(function, leaves, fast_mode=True)
            torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
    except Exception as error:
        return False, f"gradcheck in float64: {summary_of(error)}"
    return (True if trials else None), ""


def _backends(trial: Trial, device: str) -> list[str]:
    if device == "cpu":
        return ["naive", "auto"]
    # Where a tuned kernel fits, "auto" is that kernel. TF32 means nothing to the naive one.
    fastest = "auto" if trial.tuned_refusal() else "tuned"
    extra = trial.op.extra_backends
    return [fastest] if trial.precision.name == "tf32" else ["naive", *extra, fastest]


class _Sheet:
    """The rows of one op on one device, made as their kernels turn up."""

    def __init__(self, op: Op, device: str) -> None:
        self.op, self.device = op, device
        self.rows: dict[tuple[str, str, str], Row] = {}

    def row(self, backend: str, precision: Precision, kernel: str) -> Row:
        key = (backend, precision.name, kernel)
        return self.rows.setdefault(key, Row(self.op.name, self.device, *key))

    def check(self, sample: Sample, precision: Precision) -> None:
        backend = "-"
        try:
            trial = Trial(self.op, sample, precision, self.device)
            size = self.op.whole_numbers(sample) if sample.values == "normal" else 0
            whole = Trial(self.op, sample, precision, self.device, whole=size) if size else None
            for backend in _backends(trial, self.device):
                self._check_backend(trial, whole, backend)
        except Exception as error:  # One broken kernel must not hide the state of the others.
            self.row(backend, precision, "-").problems.append(f"{sample}: {summary_of(error)}")

    def _check_backend(self, trial: Trial, whole: Trial | None, backend: str) -> None:
        with kernel_log() as kernels:
            results = trial.ours(backend)
        row = self.row(backend, trial.precision, "+".join(sorted(kernels)) or "none")
        row.samples += 1

        worst = trial.worst(results)
        if row.worst is None or worst.severity > row.worst.severity:
            row.worst = worst
        if not worst.passed:
            row.problems.append(f"{trial.sample}: {worst}")

        again = trial.ours(backend)
        changed = [name for name in results if not _same_bits(results[name], again[name])]
        row.record("repeatable", not changed, f"{trial.sample}: a second run changed {changed}")

        if whole:
            worst = whole.worst(whole.ours(backend))
            row.record("whole_numbers", worst.passed, f"{trial.sample}, whole numbers: {worst}")


def _same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[first.itemsize]
    return torch.equal(first.view(integer), second.view(integer))


def check_op(op: Op, device: str, precisions: Sequence[Precision] | None = None) -> list[Row]:
    """Checks every backend of `op` on "cpu" or "cuda", by default in every precision."""
    sheet = _Sheet(op, device)
    with poisoned_allocations():
        for precision in precisions or op.precisions(device):
            for sample in op.samples:
                if device == "cuda" or not sample.gpu_only:
                    sheet.check(sample, precision)

        # Other dtypes run the same kernel template as float64, so they share its verdict.
        gradcheck = functools.cache(functools.partial(_gradcheck, op, device))
        rows = sorted(sheet.rows.values(), key=lambda row: row.backend != "naive")
        for row in rows:
            passed, problem = gradcheck(row.backend) if row.samples else (None, "")
            if passed is not None:
                row.record("gradcheck", passed, problem)
    return rows
