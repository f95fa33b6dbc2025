"""Holds each of a user's launchers to torch in float64: the rows of `check --kernels`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..checking.trial import Tensors
from . import diagnosis
from .calls import KINK_DISTANCE, SIZES, Call, Sizes, make_call
from .diagnosis import is_close, same_bits
from .isolation import CrashError, Runner
from .signatures import LAUNCHERS, Launcher

ADDS, OVERWRITES, NEEDS_ZEROS = "adds", "overwrites", "needs zeros"
_NO_INDEX = -1


@dataclass
class Verdict:
    """The findings for one launcher. A test that does not apply to it stays None."""

    launcher: str
    calls: int = 0
    failed_calls: int = 0
    worst: float = 0
    """The largest error among the calls that passed, as a share of its tolerance."""
    differences: bool | None = None
    """Whether it agrees with finite differences of the file's own forward launcher."""
    repeatable: bool | None = None
    habits: dict[str, str] = field(default_factory=dict)
    """What it does with each buffer's old contents."""
    reduction: str | None = None
    problems: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def notes(self) -> list[str]:
        """The choices that the file has made, and that are fair either way."""
        habits = set(self.habits.values())
        notes = list(habits) if len(habits) == 1 else [f"{k}: {v}" for k, v in self.habits.items()]
        return [self.reduction, *notes] if self.reduction else notes


def _litter(name: str, expected: Tensor) -> Tensor:
    """Old contents for an output: of its own size, so that adding to them shows, and never 0."""
    if name == "indices":
        return torch.full(expected.shape, _NO_INDEX, dtype=torch.int32)
    spread = torch.rand(expected.shape, generator=torch.Generator().manual_seed(1))
    return ((1 + spread) * (float(expected.abs().max()) or 1)).float()


class _Examiner:
    def __init__(self, runner: Runner, launcher: Launcher, allow_tf32: bool = False) -> None:
        self.runner, self.launcher, self.allow_tf32 = runner, launcher, allow_tf32
        self.verdict = Verdict(launcher.name)

    def _run(self, call: Call, buffers: Tensors, problems: list[str]) -> Tensors:
        outcome = self.runner.run(call.launcher.name, buffers, call.numbers)
        for name, offsets in outcome.strays.items():
            problems.append(diagnosis.describe_strays(buffers, name, offsets))
        for name in call.inputs.keys() - call.expected.keys():
            if name == "grad" and not outcome.buffers[name].any():
                self.verdict.habits[name] = "clears grad"
            elif not same_bits(outcome.buffers[name], buffers[name]).all():
                problems.append(f"it writes to {name}, which it should only read")
        return outcome.buffers

    def _as_sum(self, call: Call, loss: Tensor) -> float:
        """What turns the launcher's loss into a sum. The first call tells a mean from a sum."""
        if self.verdict.reduction is None:
            is_mean = is_close(
                loss.double() * call.sizes["size"], call.expected["loss"], call.tolerance("loss")
            )
            self.verdict.reduction = "mean" if is_mean else "sum"
        return call.sizes["size"] if self.verdict.reduction == "mean" else 1

    def _judge(self, call: Call, name: str, values: Tensor, untouched: Tensor) -> list[str]:
        """For an output that began as zeros."""
        if name == "loss":
            values = values.double() * self._as_sum(call, values)
        expected, tolerance = call.expected[name], call.tolerance(name)
        wrong = ~is_close(values, expected, tolerance)
        if wrong.any():
            return diagnosis.describe(call, name, values, wrong, untouched)
        shares = ((values - expected).abs() / tolerance).nan_to_num(0)
        self.verdict.worst = max(self.verdict.worst, float(shares.max()))
        return []

    def _judge_habit(self, call: Call, name: str, old: Tensor, new: Tensor) -> list[str]:
        """For an output that is right if it begins as zeros, and this time began as `old`."""
        scale = self._as_sum(call, new) if name == "loss" else 1
        expected, tolerance = call.expected[name] / scale, call.tolerance(name) / scale
        wrong = ~is_close(new, expected, tolerance)
        added = call.tolerance(name, old * scale) / scale + 2**-22 * old.abs()
        if not wrong.any():
            habit = OVERWRITES
        elif is_close(new, expected + old, added).all():
            habit = ADDS
        elif self.launcher.adds:
            habit = NEEDS_ZEROS
        else:
            return diagnosis.describe(call, name, new, wrong, same_bits(old, new))
        self.verdict.habits.setdefault(name, habit)
        return []

    def _judge_repeat(self, call: Call, name: str, first: Tensor, second: Tensor) -> list[str]:
        repeats = bool(same_bits(first, second).all())
        self.verdict.repeatable = repeats and self.verdict.repeatable is not False
        if repeats or is_close(second, first.double(), 2 * call.tolerance(name)).all():
            return []
        return [f"{name} differs between two runs by more than rounding: look for a race"]

    def problems_in_one_run(self, call: Call) -> list[str]:
        problems: list[str] = []
        outputs = self._run(call, call.blank_buffers(), problems)
        for name, expected in call.expected.items():
            unknown = torch.zeros_like(expected, dtype=torch.bool)
            problems += self._judge(call, name, outputs[name], unknown)
        return problems

    def _problems_in(self, call: Call) -> list[str]:
        """Runs it twice on outputs of zeros, and once on outputs that hold something else."""
        problems: list[str] = []
        blank = call.blank_buffers()
        litter = {name: _litter(name, each) for name, each in call.expected.items()}
        old = {**litter, **call.inputs}
        clean, again, new = (self._run(call, each, problems) for each in (blank, blank, old))
        for name in call.expected:
            found = self._judge(call, name, clean[name], same_bits(old[name], new[name]))
            if not found and name not in call.inputs:
                found = self._judge_habit(call, name, old[name], new[name])
            problems += found + self._judge_repeat(call, name, clean[name], again[name])
        return list(dict.fromkeys(problems))

    def _agrees_with_forward(self, backward: Call, forward: Call) -> bool:
        """Compares each gradient with central differences along two directions.

        These ops are at most quadratic between their kinks, so such differences are exact at any
        step that crosses none, and a long step drowns float32's rounding.
        """
        step = KINK_DISTANCE / 4 if self.launcher.op in ("relu", "max_pool2d") else 1
        gradients = self._run(backward, backward.blank_buffers(), [])
        result = "loss" if "loss" in forward.expected else "output"

        def evaluate(argument: str, shift: Tensor) -> Tensor:
            moved = {**forward.blank_buffers(), argument: forward.inputs[argument] + shift}
            return self._run(forward, moved, [])[result].double()

        if result == "loss":  # The gradient is of the mean, whatever the forward launcher returns.
            size = forward.sizes["size"]
            factor = self._as_sum(forward, evaluate("output", torch.zeros(())))
            weights, self.verdict.reduction = torch.tensor(factor / size), None
        else:
            weights = backward.in_float64["grad_output"]
        # Moving by a step makes the sums larger, and the moved inputs are themselves rounded.
        noise = 4 * forward.tolerance(result) + 2**-22 * (forward.expected[result].abs() + step)
        for name, expected in backward.expected.items():
            argument = "output" if result == "loss" else name.removeprefix("grad_")
            random = torch.randn(expected.shape, generator=torch.Generator().manual_seed(2))
            # Along the gradient itself nothing cancels, so that a wrong scale shows.
            for signs in (random.sign(), expected.sign().float()):
                direction = signs * (forward.inputs[argument] != 0)  # relu has no slope at 0.
                rise = evaluate(argument, step * direction) - evaluate(argument, -step * direction)
                measured = (weights * rise).sum() / (2 * step)
                slack = (weights.abs() * noise).sum() / step + backward.tolerance(name).sum()
                if not is_close((gradients[name].double() * direction).sum(), measured, slack):
                    return False
        return True

    def _check_differences(self, sizes: Sizes, forward: Verdict) -> None:
        verdict = self.verdict
        calls = (self.launcher, LAUNCHERS[forward.launcher])
        try:
            verdict.differences = self._agrees_with_forward(
                *(make_call(each, sizes, self.allow_tf32) for each in calls)
            )
        except CrashError:  # The forward launcher's own row says so.
            return
        if forward.passed and not verdict.differences:
            verdict.problems.append(f"it disagrees with finite differences of {forward.launcher}")
        elif verdict.differences and not forward.passed and not verdict.passed:
            verdict.problems.append(f"it agrees with {forward.launcher}: look for a shared mistake")

    def examine(self, all_sizes: Sequence[Sizes], forward: Verdict | None) -> Verdict:
        verdict = self.verdict
        failed: list[Sizes] = []
        for sizes in all_sizes:
            call = make_call(self.launcher, sizes, self.allow_tf32)
            verdict.calls += 1
            try:
                problems = self._problems_in(call)
            except CrashError as error:  # It would only crash again, and each restart takes time.
                verdict.failed_calls += 1
                verdict.problems += [f"with {call}:", f"  {error}"]
                return verdict
            if problems:
                verdict.failed_calls += 1
                if not failed:
                    verdict.problems += [f"with {call}:", *(f"  {line}" for line in problems)]
                failed.append(sizes)
        passed = [sizes for sizes in all_sizes if sizes not in failed]
        if failed and (condition := diagnosis.shared_condition(failed, passed)):
            verdict.problems.append(condition)
        if forward and forward.repeatable is not None:  # It has run at least once.
            self._check_differences(all_sizes[0], forward)
        return verdict


def check_values(runner: Runner, call: Call) -> list[str]:
    """The problems that a single run shows."""
    try:
        return _Examiner(runner, call.launcher).problems_in_one_run(call)
    except CrashError as error:
        return [str(error)]


def check_op(runner: Runner, op: str, *, allow_tf32: bool = False) -> list[Verdict]:
    """Checks those of an op's launchers that the file defines."""
    verdicts: dict[str | None, Verdict] = {}
    for name, launcher in LAUNCHERS.items():
        if launcher.op == op and name in runner.build.misfits:
            verdicts[name] = Verdict(name, problems=[runner.build.misfit(name)])
        elif launcher.op == op and name in runner.build.definitions:
            examiner = _Examiner(runner, launcher, allow_tf32)
            verdicts[name] = examiner.examine(SIZES[op], verdicts.get(launcher.forward))
    return list(verdicts.values())
