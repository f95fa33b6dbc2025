"""`explain`: runs a model once, and reports what each layer did."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from . import modules
from .fusion import Block
from .schedule import Task


class Row(NamedTuple):
    name: str  # As in named_modules().
    layer: str
    runs_on: str  # The name of our op, or "torch".
    why: str


class Explanation(str):
    """A table as text. `rows` has the same facts, one row for each layer."""

    rows: tuple[Row, ...]

    def __new__(cls, rows: Sequence[Row]) -> "Explanation":
        lines = [Row("name", "layer", "runs on", "why"), *rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        padded = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        explanation = super().__new__(cls, "\n".join(padded))
        explanation.rows = tuple(rows)
        return explanation

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.rows,)

    def __repr__(self) -> str:
        return str(self)


@contextlib.contextmanager
def _converted_for_now(model: nn.Module) -> Iterator[None]:
    classes = {module: type(module) for module in model.modules()}
    if any(isinstance(module, modules.Converted) for module in classes):
        yield
        return
    modules.convert(model)
    try:
        yield
    finally:
        for module, cls in classes.items():
            if issubclass(type(module), modules.Converted):
                module.__class__ = cls


def _run_without_a_trace(model: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Leaves the inputs, the buffers (such as BatchNorm's) and the random state as they were."""
    inputs = tuple(value.clone() if isinstance(value, Tensor) else value for value in inputs)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    tensors = [value for value in (*inputs, *model.parameters()) if isinstance(value, Tensor)]
    gpus = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(gpus), torch.compiler.set_stance("force_eager"):
        torch.func.functional_call(model, buffers, inputs)


def _outcome(task: Task, names: Sequence[str], module: nn.Module) -> tuple[str, str]:
    if task.call is None:
        return "torch", task.step.reason
    notes = [f"{task.step.family} kernel"] if task.step.family else []
    if isinstance(task.step.work, Block) and len(names) > 1:
        notes.append(f"fused: {' + '.join(names)}")
    elif modules.is_observed(module):
        notes.append("not fused: a hook watches it")
    else:
        notes.append("nothing beside it in a Sequential fuses with it")
    return task.call.name, "; ".join(notes)


def explain(model: nn.Module, example_input: Any) -> Explanation:
    """Says what became of each layer of a converted model for this input, and why.

    For a model that is not converted, it says what `convert(model)` would do. A tuple is taken as
    several arguments. The answer depends on the device, dtype, autocast and TF32 switch.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"explain: expected model to be a torch.nn.Module, got {type(model)}")
    if any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise ValueError(
            "explain: expected model to be initialised, got lazy layers; call it once first"
        )
    names = {module: name or "(model)" for name, module in model.named_modules()}
    outcomes: dict[nn.Module, list[tuple[str, str]]] = {}

    def observe(layers: Sequence[nn.Module], task: Task) -> None:
        for layer in layers:
            outcome = _outcome(task, [names.get(other, "?") for other in layers], layer)
            outcomes.setdefault(layer, []).append(outcome)

    with _converted_for_now(model):
        modules.observers.append(observe)
        try:
            inputs = example_input if isinstance(example_input, tuple) else (example_input,)
            # DataParallel would run replicas, which have no names.
            runnable = model.module if isinstance(model, nn.DataParallel) else model
            _run_without_a_trace(runnable, inputs)
        finally:
            modules.observers.remove(observe)
        rows = [
            Row(names[module], type(module).__name__, *outcome)
            for module in _layers(model)
            for outcome in dict.fromkeys(outcomes.get(module, [("torch", _why_idle(module))]))
        ]
    return Explanation(rows)


def _layers(model: nn.Module) -> list[nn.Module]:
    """The modules that do work of their own, not those that only hold others."""
    hidden = {
        part
        for module in model.modules()
        if nn.utils.parametrize.is_parametrized(module)
        for part in module.get_submodule("parametrizations").modules()
    }
    return [
        module
        for module in model.modules()
        if module not in hidden and all(child in hidden for child in module.children())
    ]


def _why_idle(module: nn.Module) -> str:
    unused = "this input did not reach it"
    reason = unused if isinstance(module, modules.Converted) else "it was not converted"
    return modules.why_not_convertible(module) or reason
