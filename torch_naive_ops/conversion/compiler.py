"""The backend of `torch.compile(model, backend="naive_ops")`."""

from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import Any

import torch

from .._arguments import check_backend

NAME = "naive_ops"


def compile_graph(
    graph_module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    """Puts our ops into the traced graph, and hands the rest to Inductor.

    The options "backend" and "fallback" are those of `convert`. The others, and `mode`, are
    Inductor's.
    """
    from .graphs import rewrite

    options = dict(options or {})
    backend = check_backend(NAME, options.pop("backend", "auto"))
    fallback = bool(options.pop("fallback", True))
    rewrite(graph_module, backend, fallback)
    return torch._TorchCompileInductorWrapper(mode, options, None)(graph_module, example_inputs)


def register_compiler() -> None:
    """Only for a checkout that is not installed: torch refuses to register a name twice."""
    if not entry_points(group="torch_dynamo_backends", name=NAME):
        from torch._dynamo import register_backend

        register_backend(compile_graph, NAME)
