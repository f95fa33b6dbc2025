"""softmax at every kind of size that its tuned kernel tells apart, and at special values."""

import math

import pytest
import torch
from layouts import DTYPES, assert_same, backends, require_gpu_memory, shifted

import torch_naive_ops as tno

TOLERANCE = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1e-2}

# (outer, length, inner)
SHORT_ROWS = [(1, 1, 1), (3_000, 2, 1), (1_500, 10, 1), (700, 16, 1), (300, 64, 1), (99, 100, 1)]
ROWS = [(2, 513, 1), (19, 1_024, 1), (5, 4_099, 1)]
COLUMNS = [(500, 5, 3), (9, 64, 8), (7, 30, 48), (2, 3, 9_001), (3, 100, 33), (2, 256, 200)]
IN_A_CLUSTER = [(3, 16_384, 1), (3, 20_001, 1), (2, 100_000, 1), (2, 9_000, 3), (2, 1_027, 77)]
# From about a million elements, short and strided lines go through shared memory. These leave a
# thread each number of elements that has code of its own.
TILED_ROWS = [(5_000_000 // n, n, 1) for n in (2, 3, 7, 10, 15, 19, 21, 27, 31, 63)]
TILED_COLUMNS = [(99_000, 5, 3), (9_000, 64, 4), (249, 21, 999), (9, 4_096, 31), (5, 150, 2_048)]
ROWS_WITH_EDGES = [(30_000, 67, 1), (9_000, 255, 1), (4_000, 1_023, 1), (900, 4_099, 1)]
FEW_ROWS = [(9, n, 50_008) for n in (1, 2, 3, 4)]
VECTOR_COLUMNS = [(9, 5, 50_000), (3, 21, 40_000), (900, 77, 24), (9, 256, 1_000), (1, 4_096, 520)]
# Their rows start at two, four or eight places within a vector of 16-bit values.
RAGGED_COLUMNS = [(2, 25, 99_999), (19, 256, 999), (25, 200, 998), (49, 500, 196), (1, 4_096, 521)]
SHORT_COLUMNS = [(3, n, 999_999 // n // 2 * 2 + 1) for n in (1, 4, 5, 8, 9, 16, 17, 21, 24)]
STRIPS = [(1, 256, 1_024), (9, 97, 777), (3, 1_001, 33), (2, 500, 999), (64, 64, 154)]
SMALL_COLUMNS = [(2, 191, 33), (3, 3, 35), (3_000, 31, 11)]
# With lines innermost, a thread takes a run of 8 or 16 values, and the last run may be short.
WIDE_STRIPS = [
    (3, 104, 49),
    (21, 8, 9_001),
    (99, 20, 777),
    (99, 200, 77),
    (9, 504, 333),
    (9, 91, 3_001),
    (9, 256, 999),
    (199, 24, 1_001),
    (33, 256, 999),
]
PARTLY_ON_CHIP = [(3, 240_000, 1), (3, 480_001, 1)]
READ_TWICE = [
    (2, 1_000_000, 1),
    (2, 1_000_003, 1),
    (2, 99_001, 7),
    (2, 40_001, 67),
    (2, 40_000, 40),
]
LARGE_COLUMNS = TILED_COLUMNS + FEW_ROWS + VECTOR_COLUMNS + RAGGED_COLUMNS + SHORT_COLUMNS
LARGE_COLUMNS += STRIPS + WIDE_STRIPS
LARGE = TILED_ROWS + ROWS_WITH_EDGES + LARGE_COLUMNS + PARTLY_ON_CHIP + READ_TWICE


def output_and_gradient(function, input, grad):
    leaf = input.detach().requires_grad_()
    output = function(leaf)
    return output.detach(), *torch.autograd.grad(output, leaf, grad)


def assert_each_line_accurate(shape, dtype, device, lay_out=lambda input: input):
    input, grad = (torch.randn(2, *shape, device=device) * 2).to(dtype)
    for backend in backends(device):
        output, grad_input = output_and_gradient(
            lambda x, backend=backend: tno.softmax(x, 1, backend=backend),
            lay_out(input),
            lay_out(grad),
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
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_every_element_of_a_large_tensor(cuda, shape, dtype):
    assert_each_line_accurate(shape, dtype, cuda)


def test_equal_values_share_equally(device):
    zeros = torch.zeros(2, 513, dtype=torch.float64, device=device)
    for backend in backends(device):
        assert_same(tno.softmax(zeros, 1, backend=backend), torch.full_like(zeros, 1 / 513))


def special_lines(length, dtype, device):
    """Six rows, and their softmax."""
    input = torch.full((6, length), -math.inf, dtype=dtype, device=device)
    input[0, -1] = 0
    input[2:] = 1
    input[2, length // 2], input[3, -1] = math.nan, math.inf
    input[4, 0] = torch.finfo(dtype).max
    input[5, :-1], input[5, -1] = -math.inf, torch.finfo(dtype).min
    expected = torch.zeros_like(input)
    expected[0, -1] = expected[4, 0] = expected[5, -1] = 1
    expected[1:4] = math.nan
    return input, expected


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [3, 1_000, 32_768, 500_001])
@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("fills_the_gpu", [False, True])
def test_special_values_stay_in_their_lines(device, fills_the_gpu, dim, length, dtype):
    if device == "cpu" and (length > 32_768 or fills_the_gpu):
        pytest.skip("only the GPU treats this size differently")
    input, expected = special_lines(length, dtype, device)
    if fills_the_gpu:
        copies = 4 * math.ceil(50_000 / length)
        input, expected = input.repeat(copies, 1), expected.repeat(copies, 1)
    if dim == 0:
        input, expected = input.T.contiguous(), expected.T
    for backend in backends(device):
        assert_same(tno.softmax(input, dim, backend=backend), expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [91, 104])
def test_special_values_stay_in_their_lines_of_a_wide_strip(cuda, length, dtype):
    input, expected = (rows.repeat(3_001, 1).T for rows in special_lines(length, dtype, cuda))
    for each in (input, input.contiguous()):
        assert_same(tno.softmax(each, 0, backend="tuned"), expected)


ONE_OF_EACH_KIND = [
    (50, 1_000, 1),
    (50, 1_001, 1),
    (3, 50_257, 1),
    (9, 21, 35),
    (2, 21, 30_001),
    (5, 256, 1_024),
    (5, 256, 1_025),
    (2, 3_001, 200),
    (2, 90_000, 9),
    (9, 3, 50_008),
    (99, 200, 77),
    (19, 256, 1_025),
    (19, 264, 1_000),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", ONE_OF_EACH_KIND, ids=str)
def test_the_same_bits_at_any_alignment(cuda, shape, dtype):
    input, grad = torch.randn(2, *shape, device=cuda, dtype=dtype)

    def results(input, grad):
        return output_and_gradient(lambda x: tno.softmax(x, 1), input, grad)

    for lay_out in (torch.clone, lambda tensor: tensor.mT.contiguous().mT):
        x, g = lay_out(input), lay_out(grad)
        assert_same(results(shifted(x, 1), shifted(g, 3)), results(x, g))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", ONE_OF_EACH_KIND[3:] + SMALL_COLUMNS + LARGE_COLUMNS + READ_TWICE[2:], ids=str
)
def test_every_element_of_operands_whose_lines_are_innermost(cuda, shape, dtype):
    assert_each_line_accurate(shape, dtype, cuda, lambda input: input.mT.contiguous().mT)


def test_softmax_over_the_channels_of_a_channels_last_image_makes_no_copy(cuda):
    input = torch.randn(8, 21, 128, 128, device=cuda).contiguous(memory_format=torch.channels_last)
    torch.cuda.reset_peak_memory_stats()
    output = tno.softmax(input.requires_grad_(), 1)
    (grad_input,) = torch.autograd.grad(output, input, input.detach())
    assert output.is_contiguous()
    assert grad_input.is_contiguous()
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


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
        last_rows = tno.softmax(input[-10_000:], 1, backend=backend)
        assert_same(tno.softmax(input, 1, backend=backend)[-10_000:], last_rows)
