"""add, mul, reciprocal and abs: broadcasts, promotion, numbers and special values."""

import itertools
import math

import pytest
import torch
from layouts import DTYPES, assert_same, backends, layouts, require_gpu_memory

import torch_naive_ops as tno
from torch_naive_ops._extension import _C

each_binary = pytest.mark.parametrize("name", ["add", "mul"])


def results_of(function, operands, grad=None):
    leaves = [tensor.detach().requires_grad_() for tensor in operands]
    output = function(*leaves)
    grad = torch.ones_like(output) if grad is None else grad.to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, grad)


def whole(shape, device, dtype):
    return torch.randint(-2, 3, shape, device=device).to(dtype)


def assert_exact(name, a, b, grad):
    """For whole numbers, whose sums are exact until they are rounded to the result."""
    exact = results_of(getattr(torch, name), (a.double(), b.double()), grad)
    for backend in backends(a.device.type):
        function = getattr(tno, name)
        ours = results_of(lambda *pair, f=function, on=backend: f(*pair, backend=on), (a, b), grad)
        assert_same(ours, tuple(each.to(a.dtype) for each in exact))


@each_binary
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 16, 5, 8), (2, 3, 7, 9)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_broadcast_along_any_dimensions(device, name, layout, shape, dtype):
    full, grad = (whole(shape, device, dtype).contiguous(memory_format=layout) for _ in range(2))
    for index, sizes in enumerate(itertools.product(*((1, size) for size in shape))):
        small = whole(sizes, device, dtype).contiguous(memory_format=layout)
        assert_exact(name, *((full, small) if index % 2 else (small, full)), grad)


@each_binary
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(8, 1, 1), (4, 8, 6, 16)], ids=str)
def test_every_layout_of_operand_and_gradient(device, name, sizes, dtype):
    a, grad = whole((2, 4, 8, 6, 16), device, dtype)
    b = whole(sizes, device, dtype)
    grads = [*layouts(grad), grad[0, 0, 0, 0].expand_as(grad)]
    for laid_out, upstream in itertools.product(layouts(a), grads):
        assert_exact(name, laid_out, b, upstream)


@each_binary
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        ((300_000,), ()),
        ((100_003,), (1,)),
        ((70_001, 3), (3,)),
        ((70_001, 3), (70_001, 1)),
        ((3_001, 520), (520,)),
        ((2, 100_000), (100_000,)),
        ((3, 70_000), (3, 1)),
        ((1_501, 1_027), (1_027,)),
        ((300, 24, 7, 7), (24, 1, 1)),
        ((17, 5, 3, 3), (5, 1, 1)),
        ((301, 23, 7, 7), (23, 1, 1)),
        ((9, 13, 35, 35), (13, 1, 1)),
        ((5_001, 49), (5_001, 1)),
        ((100_001, 3), (3,)),
        ((2, 3, 4, 5, 6, 7), (3, 1, 5, 1, 7)),
    ],
    ids=str,
)
def test_long_and_many_sums(device, name, shapes, dtype):
    a, b = (whole(shape, device, dtype) for shape in shapes)
    assert_exact(name, a, b, whole(a.shape, device, dtype))


@each_binary
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shapes",
    [
        pytest.param(((10, 512, 8), (512, 1)), id="boxes of packs that share a sum"),
        pytest.param(((6, 98, 891), (6, 1, 891)), id="boxes of elements"),
        pytest.param(((2_048, 64), (64,)), id="a cluster of boxes"),
        pytest.param(((40_000, 128), (128,)), id="boxes in two launches"),
        pytest.param(((2_201, 2_057), (2_057,)), id="columns"),
        pytest.param(((301, 301, 7, 7), (301, 1, 1)), id="columns of planes"),
        pytest.param(((3, 5, 100_003), (3, 1, 100_003)), id="short columns"),
        pytest.param(((9, 13, 141, 141), (13, 1, 1)), id="rows"),
        pytest.param(((2, 400_001, 3), (400_001, 1)), id="short rows"),
    ],
)
def test_every_kernel_for_sums(cuda, name, shapes, dtype):
    a, b = (whole(shape, cuda, dtype) for shape in shapes)
    grad = whole(a.shape, cuda, dtype)
    exact = results_of(getattr(torch, name), (a.double(), b.double()), grad)
    assert_same(results_of(getattr(tno, name), (a, b), grad), tuple(x.to(dtype) for x in exact))


def test_a_sum_has_the_memory_format_of_the_gradient(device):
    a = torch.ones(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert results_of(tno.add, (a, a[:1]))[2].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("sizes", [(5, 24), (24,), (5, 1)], ids=str)
def test_both_gradients_of_a_product_take_one_pass(cuda, sizes):
    operands = [torch.randn(shape, device=cuda, requires_grad=True) for shape in ((5, 24), sizes)]
    loss = tno.mul(*operands).square().sum()
    _C.start_kernel_log()
    loss.backward()
    assert _C.stop_kernel_log() == ["tuned"]


@each_binary
def test_each_gradient_alone_has_a_gradient(device, name):
    a = torch.randn(3, 4, dtype=torch.float64, device=device)
    b = torch.randn(4, dtype=torch.float64, device=device)
    for needs_a in (False, True):
        operands = (a.requires_grad_(needs_a), b.requires_grad_(not needs_a))
        assert torch.autograd.gradcheck(getattr(tno, name), operands)
        assert torch.autograd.gradgradcheck(getattr(tno, name), operands)


def test_a_factor_that_no_gradient_needs_may_change(device):
    a = torch.ones(3, device=device, requires_grad=True)
    product = tno.mul(a, torch.full((3,), 2.0, device=device))
    a.detach().zero_()
    product.sum().backward()
    assert a.grad.tolist() == [2, 2, 2]


@each_binary
@pytest.mark.parametrize("shapes", [((3,), (3,)), ((3,), ()), ((), (3,)), ((), ())], ids=str)
def test_dtypes_are_promoted_as_in_torch(device, name, shapes):
    for dtypes in itertools.product(DTYPES, repeat=2):
        pair = [whole(shape, device, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
        assert_same(results_of(getattr(tno, name), pair), results_of(getattr(torch, name), pair))


def test_a_number_keeps_its_fraction_and_its_range(device):
    small = torch.tensor([2.0**-10], dtype=torch.float16, device=device)
    for backend in backends(device):
        for number in (2**17, 2.0**17, torch.tensor(2.0**17)):  # Beyond float16.
            assert_same(tno.mul(small, number, backend=backend), small.new_tensor([128]))
        assert tno.mul(small, 0.5, backend=backend).item() == 2**-11
        assert tno.add(small.double(), 0.1, backend=backend).item() == 2**-10 + 0.1


@each_binary
def test_the_result_has_torchs_strides(device, name):
    base = torch.zeros(2, 3, 4, 5, device=device)
    last = base.contiguous(memory_format=torch.channels_last)
    tensors = [base, last, base.mT.contiguous().mT, last[:, :, :, :1], base[0, :, :1, :1], base[0]]
    tensors += [last[:1].expand_as(base), base[0, 0, 0, 0]]
    for a, b in itertools.product(tensors, repeat=2):
        ours, theirs = getattr(tno, name)(a, b), getattr(torch, name)(a, b)
        assert ours.squeeze().stride() == theirs.squeeze().stride()


@each_binary
def test_the_sum_of_nothing_is_zero(device, name):
    operands = torch.ones(0, 3, device=device), torch.ones(3, device=device)
    assert results_of(getattr(tno, name), operands)[2].tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_special_values(device, dtype):
    nan, inf = math.nan, math.inf
    input = torch.tensor([nan, -inf, -2, -0.0, 0, 2, inf], dtype=dtype, device=device)
    for backend in backends(device):
        size, sign = results_of(lambda a, on=backend: tno.abs(a, backend=on), [input])
        assert_same(size, input.new_tensor([nan, inf, 2, 0, 0, 2, inf]))
        assert not size[1:].signbit().any()
        assert sign.tolist() == [0, -1, -1, 0, 0, 1, 1]
        inverse, slope = results_of(lambda a, on=backend: tno.reciprocal(a, backend=on), [input])
        assert_same(inverse, input.new_tensor([nan, 0, -0.5, -inf, inf, 0.5, 0]))
        assert_same(slope, input.new_tensor([nan, 0, -0.25, -inf, -inf, -0.25, 0]))


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(cuda):
    require_gpu_memory(14)
    a = torch.zeros(2**21 + 1, 1_025, dtype=torch.float16, device=cuda)
    a[0], a[-1] = 1, 2
    scale = whole((1_025,), cuda, a.dtype).requires_grad_()
    output = tno.mul(a.requires_grad_(), scale)
    assert_same(output[-1], 2 * scale)
    grad_a, grad_scale = torch.autograd.grad(output, (a, scale), a.detach())
    assert_same(grad_a[-1], 2 * scale)
    assert_same(grad_scale, torch.full_like(scale, 5))
