"""conv2d's edge cases. The op table's tests cover values, gradcheck and opcheck."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conv_support import (
    LAYOUTS,
    TENSOR_CORE_DTYPES,
    assert_exact,
    kernel_log,
    layer,
    place,
    require_tuned_convolutions,
    results,
    whole,
)

import torch_naive_ops as tno
from torch_naive_ops._extension import _C

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

FAMILIES = {
    "wide": (16, 24),
    "thin_input": (3, 24),
    "thin_output": (24, 3),
    "narrow": (7, 10),
    "portable": (19, 21),
}
each_family = pytest.mark.parametrize("channels", FAMILIES.values(), ids=FAMILIES)
each_backend = pytest.mark.parametrize("backend", ["naive", "auto"])

ours = partial(tno.conv2d, padding=1)
torchs = partial(F.conv2d, padding=1)


@each_backend
@pytest.mark.parametrize("dtype", [*TENSOR_CORE_DTYPES, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("weight_shape", "options"),
    [
        ((4, 6, 3, 2), {"stride": (2, 3), "padding": (2, 0)}),
        ((4, 3, 2, 3), {"dilation": (3, 2), "padding": 4, "groups": 2}),
        ((12, 1, 3, 3), {"groups": 6, "stride": 2}),
        ((4, 6, 2, 4), {"padding": "same", "dilation": (3, 1)}),
        ((4, 6, 7, 8), {"padding": "valid"}),
        ((4, 6, 1, 1), {"stride": 9}),
    ],
)
def test_every_geometry_is_exact(device, backend, dtype, weight_shape, options):
    tensors = whole(2, 6, 7, 8), whole(*weight_shape), whole(weight_shape[0])
    for layout in LAYOUTS:
        assert_exact(
            partial(tno.conv2d, **options, backend=backend),
            partial(F.conv2d, **options),
            place(tensors, device, dtype, layout),
        )


@each_backend
def test_second_derivatives_of_a_strided_grouped_layer(device, backend):
    shapes = (2, 4, 5, 4), (2, 2, 2, 3), (2,)
    tensors = [torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]
    conv = partial(tno.conv2d, stride=(2, 1), padding=1, dilation=(2, 1), groups=2, backend=backend)
    assert torch.autograd.gradgradcheck(conv, tensors, fast_mode=True)


@each_family
def test_only_the_wanted_gradients_are_computed(device, channels):
    tensors = place(layer(2, *channels, 5, 7), device, torch.float32)
    for wanted in itertools.product([False, True], repeat=3):
        if any(wanted):
            assert_exact(ours, torchs, tensors, wanted)


@each_family
@each_backend
def test_an_empty_batch_has_zero_parameter_gradients(device, backend, channels):
    tensors = place(layer(0, *channels, 5, 7), device, torch.float32)
    output, _, weight, bias = results(partial(ours, backend=backend), tensors)
    assert output.shape == (0, channels[1], 5, 7)
    assert not weight.any()
    assert not bias.any()


@each_family
def test_operands_may_start_anywhere_and_have_any_strides(device, channels):
    def misaligned(tensor):
        buffer = tensor.new_zeros(tensor.numel() + 3)
        return buffer.as_strided(tensor.shape, tensor.stride(), 3).copy_(tensor)

    def spread_out(tensor):
        return torch.stack([tensor, tensor + 5], dim=-1)[..., 0]

    for layout, change in itertools.product(LAYOUTS, [misaligned, spread_out]):
        tensors = place(layer(2, *channels, 6, 8), device, torch.bfloat16, layout)
        assert_exact(ours, torchs, [change(t) for t in tensors])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_input_may_be_some_channels_of_a_wider_image(device, dtype):
    input, *parameters = place(layer(2, 32, 32, 4, 6), device, dtype, "nhwc")
    part = torch.cat([input + 1, input], dim=1)[:, 32:]
    assert_exact(ours, torchs, [part, *parameters])


@each_family
@pytest.mark.parametrize(
    "consume",
    [lambda y: y.sum(dim=(2, 3)), lambda y: torch.cat([y.detach()[:, :3], y], dim=1)],
    ids=["broadcast", "sliced"],
)
def test_the_upstream_gradient_may_have_any_strides(device, channels, consume):
    tensors = place(layer(2, *channels, 4, 6), device, torch.float32, "nhwc")
    assert_exact(lambda *t: consume(ours(*t)), lambda *t: consume(torchs(*t)), tensors)


@pytest.mark.parametrize("input_layout", LAYOUTS)
@pytest.mark.parametrize("weight_layout", LAYOUTS)
def test_the_result_has_torchs_layout(device, input_layout, weight_layout):
    input, weight, _ = layer(2, 8, 16, 5, 7)
    [input] = place([input], device, torch.float32, input_layout)
    [weight] = place([weight], device, torch.float32, weight_layout)
    output, grad_input, grad_weight = results(ours, [input, weight])
    assert output.stride() == torchs(input, weight).stride()
    assert (grad_input.stride(), grad_weight.stride()) == (input.stride(), weight.stride())


@each_family
@each_backend
def test_a_nan_pixel_spreads_only_as_far_as_in_torch(device, backend, channels):
    for (row, column), readers in [((4, 5), 9), ((0, 10), 4), ((8, 3), 6)]:
        tensors = place(layer(3, *channels, 9, 11), device, torch.float32, "nhwc")
        tensors[0][1, 2, row, column] = torch.nan
        output, *_ = assert_exact(partial(ours, backend=backend), torchs, tensors)
        assert output.isnan().sum() == readers * channels[1]


@each_family
@each_backend
@pytest.mark.parametrize("input_dtype", TENSOR_CORE_DTYPES, ids=str)
def test_autocast_gives_each_gradient_its_operands_dtype(device, backend, channels, input_dtype):
    def under_autocast(*tensors):
        with torch.autocast(device, torch.float16):
            return ours(*tensors, backend=backend)

    input, *parameters = place(layer(2, *channels, 5, 7), device, torch.float32)
    got = assert_exact(under_autocast, torchs, [input.to(input_dtype), *parameters])
    assert [t.dtype for t in got] == [torch.float16, input_dtype, torch.float32, torch.float32]


def test_autocast_leaves_float64_alone(device):
    input, weight, _ = place(layer(1, 2, 2, 3, 3), device, torch.float64)
    with torch.autocast(device, torch.bfloat16):
        assert ours(input, weight).dtype == torch.float64
        with pytest.raises(RuntimeError, match=r"conv2d: expected weight .* same dtype"):
            ours(input, weight.float())


def test_an_operand_changed_before_backward_is_noticed(device):
    input, weight, _ = place(layer(1, 2, 2, 3, 3), device, torch.float32)
    output = ours(input, weight.requires_grad_())
    input.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_operands_on_two_devices_are_refused(cuda):
    input, weight, bias = place(layer(1, 8, 8, 3, 3), cuda, torch.float32)
    for name, tensors in (("weight", (input.cpu(), weight)), ("bias", (input, weight, bias.cpu()))):
        with pytest.raises(RuntimeError, match=f"conv2d: expected {name} to be on the same device"):
            ours(*tensors)


# Batch, channels in and out, height, width, kernel.
RAGGED = {
    "wide": [
        (1, 8, 8, 1, 1, 3),
        (3, 72, 136, 17, 23, 3),
        (5, 136, 40, 7, 7, 3),
        (3, 67, 131, 17, 23, 3),
        (2, 40, 35, 19, 13, 7),
    ],
    "thin_input": [(1, 1, 8, 1, 1, 3), (3, 3, 136, 17, 35, 3), (2, 4, 40, 19, 9, 5)],
    "thin_output": [(1, 8, 1, 1, 1, 3), (3, 136, 3, 17, 35, 3), (2, 40, 4, 19, 9, 5)],
    "narrow": [(1, 1, 2, 1, 1, 3), (3, 3, 7, 17, 23, 3), (2, 40, 3, 19, 9, 7)],
    "portable": [(3, 19, 23, 17, 23, 3), (2, 3, 131, 19, 9, 7)],
}


@pytest.mark.parametrize("dtype", TENSOR_CORE_DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("family", "sizes"), [(f, sizes) for f, cases in RAGGED.items() for sizes in cases], ids=str
)
def test_tuned_kernels_are_exact_at_ragged_sizes(cuda, dtype, layout, family, sizes):
    require_tuned_convolutions()
    tensors = place(layer(*sizes), cuda, dtype, layout)
    kernel = sizes[-1]
    for padding in ["same"] if sizes[3] < kernel else ["same", 0, (kernel - 1, 1)]:
        with kernel_log() as families:
            assert_exact(
                partial(tno.conv2d, padding=padding, backend="tuned"),
                partial(F.conv2d, padding=padding),
                tensors,
            )
        assert families == [family, family]


@pytest.fixture
def conv_precision():
    switch = torch.backends.cudnn.conv
    before = switch.fp32_precision
    yield switch
    switch.fp32_precision = before


FINE = 1 + 2**-16  # TF32 rounds it to 1.


def telltale_layer(device):
    """Each result shows the precision that it was computed in."""
    return torch.full((1, 3, 1, 1), FINE, device=device), torch.ones(8, 3, 3, 3, device=device)


@pytest.mark.parametrize(
    ("forward", "backward", "seen"), [("tf32", "ieee", 1), ("ieee", "tf32", FINE)]
)
def test_backward_keeps_the_forwards_precision(cuda, conv_precision, forward, backward, seen):
    require_tuned_convolutions()
    input, weight = telltale_layer(cuda)
    conv_precision.fp32_precision = forward
    output = ours(input, weight.requires_grad_())
    conv_precision.fp32_precision = backward
    output.sum().backward()
    assert (output.max().item(), weight.grad.max().item()) == (3 * seen, seen)


def test_a_compiled_graph_follows_the_precision_switch(cuda, conv_precision):
    require_tuned_convolutions()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for conv_precision.fp32_precision, seen in (("tf32", 1), ("ieee", FINE)):
        assert compiled(*telltale_layer(cuda)).max().item() == 3 * seen


@pytest.mark.skipif(_C.build_info()["cuda"] is None, reason="built without CUDA")
class TestKernelQuery:
    ask = staticmethod(partial(_C.conv_kernel, assume_h100=True))

    @pytest.mark.parametrize(("family", "channels"), FAMILIES.items())
    def test_names_the_family(self, family, channels):
        inputs, outputs = channels
        shapes = (2, inputs, 9, 9), (outputs, inputs, 3, 3)
        assert self.ask(*shapes, torch.bfloat16) == (family, None)

    @pytest.mark.parametrize(
        ("dtype", "options", "cause"),
        [
            (torch.float64, {}, "float64"),
            (torch.float16, {"stride": (1, 33), "padding": (1, 1)}, "stride"),
            (torch.float16, {"padding": (1, 70_000)}, "padding"),
        ],
    )
    def test_says_why_a_call_is_naive(self, dtype, options, cause):
        family, reason = self.ask((2, 16, 9, 9), (16, 16, 3, 3), dtype, **options)
        assert family == "naive"
        assert cause in reason
