"""softmax at every kind of size that its tuned kernel tells apart, and at special values."""

import math

import pytest
import torch
from layouts import DTYPES, assert_same, backends, require_gpu_memory

import torch_naive_ops as tno

TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1e-2}

# (outer, length, inner)
SHORT_ROWS = [(1, 1, 1), (3_000, 2, 1), (1_500, 10, 1), (700, 16, 1), (300, 64, 1), (99, 100, 1)]
ROWS = [(2, 513, 1), (19, 1_024, 1), (5, 4_099, 1)]
COLUMNS = [(500, 5, 3), (9, 64, 8), (7, 30, 48), (2, 3, 9_001), (3, 100, 33), (2, 256, 200)]
IN_A_CLUSTER = [(3, 16_384, 1), (3, 20_001, 1), (2, 100_000, 1), (2, 9_000, 3), (2, 1_027, 77)]
READ_TWICE = [(2, 1_000_000, 1), (2, 1_000_003, 1), (2, 40_001, 35)]


def output_and_gradient(function, input, grad):
    leaf = input.detach().requires_grad_()
    output = function(leaf)
    return output.detach(), *torch.autograd.grad(output, leaf, grad)


def assert_each_line_accurate(shape, dtype, device):
    input, grad = (torch.randn(2, *shape, device=device) * 2).to(dtype)
    for backend in backends(device):
        output, grad_input = output_and_gradient(
            lambda x, backend=backend: tno.softmax(x, 1, backend=backend), input, grad
        )
        y, g = output.double(), grad.double()
        # A float16 result below 2^-14 keeps fewer digits.
        spacing = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
        torch.testing.assert_close(
            y, input.double().softmax(1), rtol=TOLERANCE[dtype], atol=spacing
        )
        error = grad_input - y * (g - (g * y).sum(1, keepdim=True))
        scale = y * (g.abs() + (g * y).abs().sum(1, keepdim=True))
        assert (error.abs() <= TOLERANCE[dtype] * scale + spacing).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHORT_ROWS + ROWS + COLUMNS + IN_A_CLUSTER, ids=str)
def test_every_element(device, shape, dtype):
    assert_each_line_accurate(shape, dtype, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", READ_TWICE, ids=str)
def test_every_element_of_lines_too_long_for_the_chip(cuda, shape, dtype):
    assert_each_line_accurate(shape, dtype, cuda)


def test_equal_values_share_equally(device):
    zeros = torch.zeros(2, 513, dtype=torch.float64, device=device)
    for backend in backends(device):
        assert_same(tno.softmax(zeros, 1, backend=backend), torch.full_like(zeros, 1 / 513))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [3, 1_000, 32_768, 500_001])
@pytest.mark.parametrize("dim", [0, 1])
def test_special_values_stay_in_their_lines(device, dim, length, dtype):
    if device == "cpu" and length > 32_768:
        pytest.skip("only the GPU treats this length differently")
    input = torch.full((6, length), -math.inf, dtype=dtype, device=device)
    input[0, -1] = 0
    input[2:] = 1
    input[2, length // 2], input[3, -1] = math.nan, math.inf
    input[4, 0] = torch.finfo(dtype).max
    input[5, :-1], input[5, -1] = -math.inf, torch.finfo(dtype).min
    expected = torch.zeros_like(input)
    expected[0, -1] = expected[4, 0] = expected[5, -1] = 1
    expected[1:4] = math.nan
    if dim == 0:
        input, expected = input.T.contiguous(), expected.T
    for backend in backends(device):
        assert_same(tno.softmax(input, dim, backend=backend), expected)


@pytest.mark.parametrize("shape", [(70_000, 3), (50, 1_001), (5, 20_001), (9, 21, 35)], ids=str)
def test_a_line_has_the_same_bits_in_any_batch(device, shape):
    input = torch.randn(shape, device=device)
    assert_same(tno.softmax(input, 1)[-1:], tno.softmax(input[-1:], 1))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 3)], ids=str)
def test_no_dimensions_or_no_elements(device, shape):
    input, grad = torch.randn(2, *shape, device=device)
    assert_same(
        output_and_gradient(lambda x: tno.softmax(x, -1), input, grad),
        output_and_gradient(lambda x: torch.softmax(x, -1), input, grad),
    )


def test_the_module_guesses_a_missing_dim_as_torchs_does(device):
    input = torch.randn(2, 3, 4, device=device)
    with pytest.warns(UserWarning, match="Implicit dimension"):
        output = tno.nn.Softmax()(input)
    torch.testing.assert_close(output, input.softmax(0))


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(cuda):
    require_gpu_memory(10)
    input = torch.zeros(2**21 + 1, 1_025, dtype=torch.bfloat16, device=cuda)
    input[-1].normal_()
    for backend in backends(cuda):
        alone = tno.softmax(input[-1], 0, backend=backend)
        assert_same(tno.softmax(input, 1, backend=backend)[-1], alone)
