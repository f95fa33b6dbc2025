"""Reads the nodes of a graph that torch.compile traced as layers, however they were spelled."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.nn import functional

from .layers import Activation, Conv, Layer, Pool, Upsample


class Traced(NamedTuple):
    node: Node
    input: Node
    layer: Layer
    parameters: tuple[Node | None, ...] = ()  # A convolution's weight and bias.

    def result(self) -> Tensor:
        value: Tensor = self.node.meta["example_value"]
        return value


def example(node: object) -> Tensor | None:
    """The tensor, without its values, that torch's own op gave for `node`, if a plain one."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    if type(value) is not FakeTensor or value.layout != torch.strided:
        return None
    return None if torch._C._functorch.is_functorch_wrapped_tensor(value) else value


def _conv(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Any, ...]:
    kernel = weight.meta["example_value"]
    shape, strides = tuple(map(int, kernel.shape)), tuple(map(int, kernel.stride()))
    layer = Conv(shape, strides, bias is not None, stride, padding, dilation, groups)
    return input, layer, (weight, bias)


def _pool(input: Node, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    return input, Pool(*args, **kwargs)


def _upsample(
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,  # Changes nothing at a whole factor.
    antialias: bool = False,  # torch has refused it by now, if the mode is nearest.
) -> tuple[Any, ...]:
    return input, Upsample(size, scale_factor, mode, align_corners)


def _leaky_relu(input: Node, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return input, Activation("leaky_relu", inplace, negative_slope)


def _activation(name: str, inplace: bool) -> Callable[..., Any]:
    return lambda input, inplace=inplace: (input, Activation(name, inplace))


# By function, or by the name of a Tensor method. Each reader takes that function's arguments.
_READERS: dict[object, Callable[..., Any]] = {
    torch.conv2d: _conv,
    torch.max_pool2d: _pool,
    functional.max_pool2d: _pool,
    functional.interpolate: _upsample,
    functional.leaky_relu: _leaky_relu,
    functional.leaky_relu_: functools.partial(_leaky_relu, inplace=True),
    **{
        spelling: _activation(name, inplace)
        for name in ("relu", "tanh", "sigmoid")
        for method, inplace in ((name, False), (f"{name}_", True))
        for spelling in (method, getattr(torch, method), getattr(functional, method, method))
    },
}


def read(node: Node) -> Traced | None:
    """None unless `node` is a layer that we compute alike, on plain tensors."""
    reader = _READERS.get(node.target) if node.op in ("call_function", "call_method") else None
    if reader is None or "out" in node.kwargs:
        return None
    # An argument that is only known at run time, such as a symbolic size, is a node but no tensor.
    if any(example(other) is None for other in (node, *node.all_input_nodes)):
        return None
    traced = Traced(node, *reader(*node.args, **node.kwargs))
    if set(node.all_input_nodes) - {traced.input, *traced.parameters}:
        return None
    return traced if traced.layer.why_unsupported() is None else None
