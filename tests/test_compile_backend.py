"""torch.compile(backend="naive_ops"). Most tests stop short of Inductor, which is slow to run."""

import copy

import pytest
import torch
from conversion_checks import assert_same_behaviour, conv
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from torch_naive_ops._extension import _C
from torch_naive_ops.conversion.graphs import rewrite

BLOCK = "conv_block"


class Net(nn.Module):
    """A few layers, and a function of them and the input as the forward."""

    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.join, self.out = conv(), conv(), conv(16), conv(8, 3)
        self.norm = nn.BatchNorm2d(8)
        self.function = function

    def forward(self, input):
        return self.function(self, input)


def up(input):
    return functional.interpolate(input, scale_factor=2)


def unet(net, x):
    skip = functional.relu(net.a(x))
    inner = net.b(up(functional.max_pool2d(skip, 2))).tanh()
    return net.out(torch.relu(net.join(torch.cat([skip, inner], dim=1))))


def residual(net, x):
    features = net.a(x)
    features = features + net.b(features)
    changed = net.norm(net.b(features))
    changed += features
    return net.a(changed.relu_()).mean((2, 3))


def read_elsewhere(net, x):
    before = net.a(x)
    return functional.max_pool2d(before.relu(), 2), before


def changed_between(net, x):
    big = up(x)
    x.mul_(2)
    return net.a(big), x


def changed_through_a_view(net, x):
    features = net.a(x)
    features.view(2, -1).mul_(3)
    return net.b(features)


def two_names(net, x):
    first = net.a(x * 2)
    second = first.add_(1)
    second.view(-1).mul_(2)
    return first + 1, x.add_(net.b(first))


def result_overwritten(net, x):
    pooled = functional.max_pool2d(net.a(x).relu(), 2)
    pooled += 1
    return pooled


def input_overwritten(net, x):
    small, weight = net.out(x), net.a.weight[:, :3]
    big = functional.conv2d(up(small), weight, padding=1)
    return big, small.mul_(2)


def no_grad_between(net, x):
    features = net.a(x)
    with torch.no_grad():
        features = features.relu()
    return net.b(features)


CASES = {
    "functional": (
        lambda net, x: torch.max_pool2d(
            functional.leaky_relu(functional.conv2d(up(x), net.a.weight, padding="same"), 0.3), 2
        ),
        [BLOCK],
    ),
    "keywords": (
        lambda net, x: functional.max_pool2d(
            input=torch.sigmoid(input=torch.conv2d(x, weight=net.a.weight, padding=[1, 1])),
            kernel_size=(2, 2),
        ),
        [BLOCK],
    ),
    "computed weight": (
        lambda net, x: functional.conv2d(x, net.a.weight.tanh(), stride=2),
        ["tanh", "conv2d"],
    ),
    "unet": (unet, [BLOCK, "max_pool2d", BLOCK, BLOCK, BLOCK]),
    "residual": (residual, [BLOCK, BLOCK, BLOCK, "relu_", BLOCK]),
    "read elsewhere": (read_elsewhere, [BLOCK, "relu", "max_pool2d"]),
    "changed between": (changed_between, ["upsample_nearest2d", BLOCK]),
    "changed through a view": (changed_through_a_view, [BLOCK, BLOCK]),
    "result overwritten": (result_overwritten, [BLOCK]),
    "input overwritten": (input_overwritten, [BLOCK, BLOCK]),
    "two names": (two_names, [BLOCK, BLOCK]),
    "no_grad between": (no_grad_between, [BLOCK, "relu", BLOCK]),
    "viewed": (lambda net, x: (net.a(x) * 2).view(2, -1), [BLOCK]),
    "reshaped in place": (lambda net, x: net.a(x).transpose_(2, 3), []),
    "not ours": (
        lambda net, x: functional.max_pool2d(
            net.a(functional.interpolate(x, scale_factor=2, mode="bilinear")), 3, 2
        ),
        [BLOCK],
    ),
    "conditional": (
        lambda net, x: torch.cond(x.sum() > 0, lambda y: net.a(y), lambda y: -y, (x,)),
        [],
    ),
    "checkpointed": (
        lambda net, x: checkpoint(lambda y: net.a(y).relu(), x, use_reentrant=False),
        [BLOCK],
    ),
}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compile_without_inductor(model, **options):
    """Returns the compiled model, and a list that receives the names of our ops in its graphs."""
    names = []

    def backend(graph_module, inputs):
        rewrite(graph_module, "auto", fallback=False)
        for module in graph_module.modules():
            targets = (str(node.target).split(".") for node in module.graph.nodes)
            names.extend(parts[1] for parts in targets if parts[0] == "naive_ops")
        return graph_module

    return torch.compile(model, backend=backend, fullgraph=True, **options), names


def image(device="cpu", side=6):
    return torch.randn(2, 8, side, side + 2, dtype=torch.float64, device=device)


@pytest.mark.parametrize("case", CASES)
def test_a_forward_keeps_its_meaning(case):
    function, expected = CASES[case]
    model = Net(function).double()
    compiled, names = compile_without_inductor(model)
    assert_same_behaviour(compiled, model.parameters(), copy.deepcopy(model), image())
    assert names == expected


def test_a_channels_last_input_gives_a_channels_last_output():
    model = Net(unet).double()
    input = image().contiguous(memory_format=torch.channels_last)
    compiled, _ = compile_without_inductor(model)
    assert_same_behaviour(compiled, model.parameters(), copy.deepcopy(model), input)


def test_one_graph_serves_every_size():
    model = Net(unet).double()
    compiled, names = compile_without_inductor(model, dynamic=True)
    for side in (4, 10):
        assert_same_behaviour(compiled, model.parameters(), copy.deepcopy(model), image(side=side))
    assert names == CASES["unet"][1]


@pytest.mark.parametrize("function", [unet, residual])
def test_wide_tensors_reach_our_convolutions_channels_last(function):
    strides = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "naive_ops" and "conv" in op.name() and args[0].shape[1] > 3:
                strides.append(args[0].stride(1))  # The input, or the output's gradient.
            return op(*args, **(kwargs or {}))

    graphs = []
    model, input = Net(function).double(), image()

    def keep(graph_module, inputs):
        rewrite(graph_module, "auto", fallback=False)
        graphs.append((graph_module, inputs))
        return graph_module

    torch.compile(model, backend=keep, fullgraph=True)(input)
    graph_module, inputs = graphs[0]
    with Recorder():
        graph_module(*inputs)[0].square().sum().backward()
    assert len(strides) >= 7
    assert set(strides) == {1}


def test_by_name_and_through_inductor(device):
    model = Net(unet).to(device, torch.float64)
    compiled = torch.compile(model, backend="naive_ops", options={"backend": "naive"})
    _C.start_kernel_log()
    assert_same_behaviour(compiled, model.parameters(), copy.deepcopy(model), image(device))
    assert set(_C.stop_kernel_log()) == {"cpu" if device == "cpu" else "naive"}


def test_an_unknown_backend_is_refused():
    compiled = torch.compile(conv(), backend="naive_ops", options={"backend": "fast"})
    with pytest.raises(RuntimeError, match="naive_ops: expected backend"):
        compiled(image().float())
