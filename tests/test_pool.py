"""max_pool2d only selects values, so everything here must equal torch exactly."""

import math

import pytest
import torch
import torch.nn.functional as F
from layouts import DTYPES, assert_same, backends, gradients_for, layouts, require_gpu_memory

import torch_naive_ops as tno

# Between them: every access width in both layouts, odd rows and columns, and several blocks.
SHAPES = [(2, 16, 12, 24), (3, 12, 7, 12), (2, 6, 6, 10), (5, 3, 9, 7), (2, 1, 4, 4), (2, 8, 2, 3)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_equals_torch_in_every_layout(device, dtype, shape):
    values = torch.randint(-3, 4, shape, device=device).to(dtype)  # Full of ties.
    for x in layouts(values):
        x.requires_grad_()
        expected = F.max_pool2d(x, 2)
        for backend in backends(device):
            output = tno.max_pool2d(x, backend=backend)
            assert_same(output, expected)
            assert_same(tno.max_pool2d(x.detach(), backend=backend), expected)
            for grad in gradients_for(expected):
                assert_same(
                    torch.autograd.grad(output, x, grad, retain_graph=True),
                    torch.autograd.grad(expected, x, grad, retain_graph=True),
                )


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(2, 4, 6, 6), (2, 1, 4, 4), (2, 4, 2, 2)], ids=str)
def test_strides_are_torchs_and_meta_agrees(device, shape, memory_format):
    def strides(pool, device):
        x = torch.zeros(shape, device=device).clone(memory_format=memory_format).requires_grad_()
        output = pool(x, 2)
        (grad,) = torch.autograd.grad(output.sum(), x)
        assert output.is_contiguous(memory_format=memory_format)
        assert grad.is_contiguous(memory_format=memory_format)
        return output.stride(), grad.stride()

    strides(F.max_pool2d, device)
    assert strides(tno.max_pool2d, device) == strides(tno.max_pool2d, "meta")


@pytest.mark.parametrize(
    ("window", "winner"),
    [
        ([1, 5, 5, 5], 1),
        ([0.0, -0.0, 0.0, 0.0], 0),
        ([math.nan, 9, math.nan, 7], 2),
        ([math.inf, 0, 0, math.nan], 3),
        ([-math.inf] * 4, 0),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_first_maximum_or_last_nan_wins(device, dtype, window, winner):
    cells = torch.tensor(window, device=device, dtype=dtype)
    expected_grad = torch.zeros_like(cells)
    expected_grad[winner] = math.inf  # The losers get zero, not zero times infinity.
    for x in layouts(cells.view(2, 2).repeat(1, 8, 1, 4)):
        for backend in backends(device):
            output = tno.max_pool2d(x.requires_grad_(), backend=backend)
            (grad,) = torch.autograd.grad(output, x, torch.full_like(output, math.inf))
            assert_same(output, cells[winner].expand_as(output))
            assert_same(grad, expected_grad.view(2, 2).repeat(1, 8, 1, 4))


# A window of more than 256 cells keeps its positions in a wider type.
@pytest.mark.parametrize("kernel_size", [1, 2, 3, (2, 5), (16, 16), (17, 16)], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 35, 33), (3, 35, 33)], ids=str)
def test_any_window_with_torchs_indices(device, shape, kernel_size):
    x = torch.randn(shape, device=device)
    x[..., 16, 15] = x[..., 15, 15] = 9  # The last cells of the two largest windows.
    x[..., 16, 15] += 1
    x.requires_grad_()
    expected, expected_indices = F.max_pool2d(x, kernel_size, return_indices=True)
    output, indices = tno.max_pool2d(x, kernel_size, return_indices=True)
    assert_same(output, expected)
    assert_same(indices, expected_indices)
    grad = torch.randn_like(output)
    assert_same(torch.autograd.grad(output, x, grad), torch.autograd.grad(expected, x, grad))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kernel_size", [3, (2, 5)], ids=str)
def test_enough_windows_for_a_thread_to_take_several_channels(cuda, dtype, kernel_size):
    x = torch.randint(-9, 10, (8, 64, 70, 71), device=cuda).to(dtype)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    output, expected = tno.max_pool2d(x, kernel_size), F.max_pool2d(x, kernel_size)
    assert_same(output, expected)
    grad = torch.randn_like(output)
    assert_same(torch.autograd.grad(output, x, grad), torch.autograd.grad(expected, x, grad))


def test_keeps_one_byte_for_each_output(device):
    saved = []
    x = torch.randn(2, 4, 8, 8, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: x):
        output = tno.max_pool2d(x)
    assert sum(tensor.nbytes for tensor in saved) == output.numel()


def test_third_derivative(device):
    x = torch.randn(1, 2, 5, 4, device=device, dtype=torch.float64, requires_grad=True)

    def gradient(x):
        return torch.autograd.grad(tno.max_pool2d(x).pow(4).sum(), x, create_graph=True)

    assert torch.autograd.gradgradcheck(gradient, x)


def test_empty_batch(device):
    x = torch.zeros(0, 3, 4, 6, device=device, requires_grad=True)
    for backend in backends(device):
        output, indices = tno.max_pool2d(x, return_indices=True, backend=backend)
        assert output.shape == indices.shape == (0, 3, 2, 3)
        assert torch.autograd.grad(output.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize(
    ("shape", "kernel_size", "message"),
    [
        ((4, 4), 2, "input to have 4 dimensions"),
        ((1, 0, 4, 4), 2, "at least one channel"),
        ((1, 1, 1, 4), 2, "at least as large as the 2x2 kernel_size, got 1x4"),
        ((1, 1, 4, 4), 0, "kernel_size to be one or two whole numbers"),
        ((1, 1, 4, 4), (2, 2, 2), "kernel_size to be one or two whole numbers"),
    ],
)
def test_bad_input(device, shape, kernel_size, message):
    with pytest.raises(RuntimeError, match=f"max_pool2d: expected .*{message}"):
        tno.max_pool2d(torch.zeros(shape, device=device), kernel_size)


def test_a_vast_window_is_not_tuned(cuda):
    with pytest.raises(RuntimeError, match="only windows of up to 256 cells are tuned"):
        tno.max_pool2d(torch.zeros(1, 1, 17, 17, device=cuda), 17, backend="tuned")


@pytest.mark.parametrize("shape", [(1, 1, 16777217, 2), (300, 300, 2, 2)], ids=str)
def test_no_grid_dimension_overflows(cuda, shape):
    x = torch.randn(shape, device=cuda, requires_grad=True)
    on_cpu = x.detach().cpu().requires_grad_()
    expected = F.max_pool2d(on_cpu, 2)
    expected.sum().backward()
    for backend in backends(cuda):
        output = tno.max_pool2d(x, backend=backend)
        assert_same(output.cpu(), expected)
        assert_same(torch.autograd.grad(output.sum(), x)[0].cpu(), on_cpu.grad)


@pytest.mark.huge
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_more_than_2_to_the_31_elements(cuda, memory_format):
    require_gpu_memory(24)
    x = torch.empty(190, 64, 64, 2933, device=cuda, memory_format=memory_format).normal_()
    last = x[-1:].clone().requires_grad_()
    expected = F.max_pool2d(last, 2)
    expected.backward(expected.detach())
    x.requires_grad_()
    for backend in backends(cuda):
        output = tno.max_pool2d(x, backend=backend)
        assert_same(output[-1:], expected)
        assert_same(torch.autograd.grad(output, x, output)[0][-1:], last.grad)
