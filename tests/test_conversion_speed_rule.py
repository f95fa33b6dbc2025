"""Which layers backend="auto" leaves with torch on an H100. No GPU is needed to ask."""

import functools
import re

import pytest
import torch
from conversion_checks import conv
from torch import nn

import torch_naive_ops as tno
from torch_naive_ops._extension import _C
from torch_naive_ops.conversion.graphs import rewrite
from torch_naive_ops.conversion.modules import _remembered_schedule
from torch_naive_ops.conversion.planning import Situation
from torch_naive_ops.training.autoencoder import autoencoder


@pytest.fixture(autouse=True)
def _as_if_on_h100(monkeypatch):
    """Plans on the CPU follow the rules for an H100."""
    if not _C.build_info()["cuda"]:
        pytest.skip("the extension was built without CUDA, so it has no tuned kernels to ask about")

    def weighs_speed(situation):
        return situation.fallback and situation.backend == "auto"

    monkeypatch.setattr(Situation, "weighs_speed", weighs_speed)
    monkeypatch.setattr(_C, "conv_kernel", functools.partial(_C.conv_kernel, assume_h100=True))
    _remembered_schedule.cache_clear()
    yield
    _remembered_schedule.cache_clear()


def ops_of(layers, side=16, channels=8, dtype=torch.float32, **options):
    model = tno.convert(nn.Sequential(*layers).to(dtype), **options)
    image = torch.rand(1, channels, side, side, dtype=dtype)
    return [row.runs_on for row in tno.explain(model, image).rows]


def test_the_whole_autoencoder_is_ours():
    assert set(ops_of(autoencoder(), side=32, channels=3)) == {"conv_block"}


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"groups": 2}, {"outputs": 12}, {"kernel_size": 7, "padding": 3}]
)
def test_a_conv_that_cudnn_may_run_faster_stays_with_torch(options):
    layers = [conv(**options, bias=False), nn.ReLU(), nn.MaxPool2d(2)]
    assert ops_of(layers)[0] == "torch"
    assert "torch" not in ops_of(layers, fallback=False)
    assert "torch" not in ops_of(layers, backend="naive")


def test_the_portable_kernel_takes_layers_that_mostly_write():
    assert ops_of([nn.Conv2d(3, 192, 7, stride=2)], channels=3) == ["conv2d"]
    assert ops_of([nn.Conv2d(3, 192, 7, stride=2, bias=False)], channels=3) == ["torch"]
    assert ops_of([nn.Conv2d(192, 2, 7)], channels=192) == ["torch"]


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1, "padding": 0},
        {"kernel_size": 5},
        {"stride": 2},
        {"dilation": 2},
        {"outputs": 99},
        {"groups": 2},
        {"groups": 16},
        {"groups": 64, "bias": False},
    ],
    ids=str,
)
def test_other_geometries_are_ours(options):
    assert "torch" not in ops_of([conv(64, **{"outputs": 64, **options})], side=32, channels=64)


@pytest.mark.parametrize(
    ("channels", "options"), [(32, {"groups": 32}), (3, {"kernel_size": 1, "padding": 0})]
)
def test_a_forward_kernel_of_its_own_does_not_make_a_layer_ours(channels, options):
    for bias in (False, True):
        layer = conv(channels, 64, bias=bias, **options)
        assert (ops_of([layer], channels=channels) != ["torch"]) == bias


def test_float64_stays_with_torch():
    assert ops_of([conv(), nn.ReLU()], dtype=torch.float64) == ["torch", "torch"]


def test_the_tf32_switch_is_read_on_every_call(monkeypatch):
    model, image = tno.convert(nn.Conv2d(8, 3, 3, padding=1)), torch.rand(1, 8, 16, 16)
    ask = _C.conv_kernel

    def only_in_tf32(*arguments, **options):
        return ask(*arguments, **options) if torch.backends.cudnn.allow_tf32 else ("naive", "")

    monkeypatch.setattr(_C, "conv_kernel", only_in_tf32)
    assert tno.explain(model, image).rows[0].runs_on == "conv_block"
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert tno.explain(model, image).rows[0].runs_on == "torch"


def test_before_a_batchnorm_we_only_take_what_saves_a_pass():
    def layers(inputs=32, **options):
        return [conv(inputs, 32, **options), nn.BatchNorm2d(32), nn.ReLU(inplace=True)]

    assert ops_of(layers(bias=False), channels=32) == ["torch", "torch", "torch"]
    pooled = [nn.MaxPool2d(2), *layers(bias=False)]
    assert ops_of(pooled, channels=32)[:2] == ["max_pool2d", "torch"]
    assert ops_of(layers(bias=True), channels=32) == ["conv_block", "torch", "torch"]
    assert ops_of(layers(inputs=3, bias=False), channels=3)[0] == "conv_block"
    channels_last = nn.Sequential(*layers(bias=False)).to(memory_format=torch.channels_last)
    assert ops_of(channels_last, channels=32)[0] == "conv_block"


@pytest.mark.parametrize(("side", "op"), [(4, "torch"), (7, "conv_block"), (14, "conv_block")])
def test_an_image_far_smaller_than_a_tile_stays_with_torch(side, op):
    assert ops_of([conv(32, 32), nn.ReLU()], side=side, channels=32) == [op, op]


def test_the_rule_asks_about_the_kernel_of_a_real_batch():
    assert ops_of([conv(16, 16, bias=False), nn.ReLU()], channels=16) == ["torch", "torch"]


def test_vast_windows_stay_with_torch():
    layers = [nn.MaxPool2d(3), nn.Upsample(scale_factor=17), nn.MaxPool2d(17)]
    assert ops_of(layers) == ["max_pool2d", "torch", "torch"]


def test_torch_compile_traces_the_rule():
    graphs = []
    model = tno.convert(nn.Sequential(conv(), nn.ReLU(), conv(stride=2, bias=False)))

    def record(graph_module, _):
        graphs.append(graph_module.code)
        return graph_module

    image = torch.rand(2, 8, 16, 20)
    compiled = torch.compile(model, backend=record, fullgraph=True, dynamic=True)
    assert torch.equal(compiled(image), model(image))
    assert (graphs[0].count("naive_ops.conv_block"), graphs[0].count("torch.conv2d")) == (1, 1)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_compile_backend_leaves_inductor_what_it_can_fuse(dynamic):
    names = []
    wide = functools.partial(conv, 32, 32, bias=False)
    block, norm = [wide(), nn.ReLU()], nn.BatchNorm2d(32)
    model = nn.Sequential(*block, wide(), norm, nn.ReLU(), nn.MaxPool2d(2), wide(groups=4))

    def backend(graph_module, _):
        rewrite(graph_module, "auto", fallback=True)
        names.extend(re.findall(r"naive_ops\.(\w+)", graph_module.code))
        return graph_module

    image = torch.rand(2, 32, 16, 20)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    with torch.inference_mode():
        torch.testing.assert_close(compiled(image), model(image), check_stride=True)
    assert names == ["conv_block", "conv_block"]
