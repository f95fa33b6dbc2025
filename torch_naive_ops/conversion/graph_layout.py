"""Keeps tensors channels_last from one of our convolutions to the next, across Inductor's code.

A tensor is "loose" once its strides may differ from those that torch would have given it. It stays
so through ops that cannot tell, and gets torch's strides back before any other op sees it. Inductor
folds these changes of layout into the kernels on either side.
"""

from collections.abc import Set
from typing import Any

import torch
from torch.fx import Graph, Node

from .layers import memory_format_of
from .tracing import example

# Thin kernels read and write any layout at full speed.
MOST_THIN_CHANNELS = 4

# Ops that mean the same in any layout, keep it in their gradients too, and never return a view.
_BLIND_OPS = frozenset(
    """
    abs add avg_pool2d batch_norm cat clamp clip concat concatenate conv2d conv_transpose2d div
    dropout dropout2d elu exp gelu hardsigmoid hardswish hardtanh iadd imul interpolate isub
    itruediv leaky_relu lerp max_pool2d maximum minimum mish mul neg pow prelu relu relu6 rsub
    sigmoid silu softplus sub tanh truediv where
    """.split()  # noqa: SIM905
)
_BLIND_MODULES = ("torch", "torch.nn.functional", "torch._C._nn", "_operator")
_SIZE_QUERIES = ("size", "dim", "numel", "shape", "ndim", "dtype", "device")


def choose_layouts(graph: Graph, ours: Set[Node]) -> None:
    loose: set[Node] = set()
    for node in list(graph.nodes):
        result = example(node)
        if result is None or result.dim() != 4:
            continue
        name = node.target.__name__.partition(".")[0] if node in ours else None
        if name in ("conv_block", "conv2d"):
            _feed_channels_last(node, loose)
        if name == "conv_block":
            is_loose = result.shape[1] > MOST_THIN_CHANNELS
            layout = torch.channels_last if is_loose else memory_format_of(result)
            node.update_kwarg("memory_format", layout)
        else:
            overwritten = _overwritten_input(node)
            is_loose = not loose.isdisjoint([overwritten] if overwritten else node.all_input_nodes)
        if is_loose and all(_is_blind(user, node, ours) for user in node.users):
            loose.add(node)
        elif is_loose:
            _restore_layout(node, memory_format_of(result))


def _method(name: str, node: Node, *args: Any, **kwargs: Any) -> Node:
    return node.graph.call_method(name, (node, *args), kwargs)


def _feed_channels_last(conv: Node, loose: set[Node]) -> None:
    input: Any = conv.args[0]
    if input.meta["example_value"].shape[1] > MOST_THIN_CHANNELS:
        with conv.graph.inserting_before(conv):
            fed = _method("contiguous", input, memory_format=torch.channels_last)
        conv.update_arg(0, fed)
        loose.add(fed)


def _restore_layout(node: Node, layout: torch.memory_format) -> None:
    """Every user gets the one copy, so that they still see each other's changes in place."""
    users = list(node.users)
    with node.graph.inserting_before(node.next):
        # These views do nothing, but their backward pass makes the gradient channels_last.
        pixels = _method("permute", node, 0, 2, 3, 1)
        pixels = _method("view_as", _method("flatten", pixels, 1), pixels)
        restored = _method("clone", _method("permute", pixels, 0, 3, 1, 2), memory_format=layout)
    restored.meta.update(node.meta)
    for user in users:
        user.replace_input_with(node, restored)


def _overwritten_input(node: Node) -> Node | None:
    """The input that `node` returns, as an in-place op or an idle dropout does."""
    result = example(node)
    for input in node.all_input_nodes:
        value = example(input)
        if result is None or value is None:
            continue
        if result.untyped_storage() is value.untyped_storage():
            return input
    return None


def _is_blind(user: Node, node: Node, ours: Set[Node]) -> bool:
    """Whether `user` cannot tell the layout of `node`, and has a layout that we can restore."""
    if user.target is getattr or user.op == "call_method":
        name = str(user.args[1] if user.target is getattr else user.target)
        if name in _SIZE_QUERIES:
            return True
    elif getattr(user.target, "__module__", None) in _BLIND_MODULES:
        name = getattr(user.target, "__name__", "")
    else:
        name = ""
    result = example(user)
    if not (user in ours or name.removesuffix("_") in _BLIND_OPS) or result is None:
        return False
    if result.dim() != 4 or not result.is_contiguous(memory_format=memory_format_of(result)):
        return False
    # A restored copy of an overwritten tensor would part ways with the name that it had before.
    return _overwritten_input(user) is not node or user is max(node.users)
