"""transpose and insert: ragged sizes, overhangs and views."""

import itertools

import pytest
import torch
from layouts import DTYPES, assert_same, backends, layouts, require_gpu_memory

import torch_naive_ops as tno
from torch_naive_ops._extension import _C
from torch_naive_ops.table import OPS


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("elements", [70_000, 7_000_000], ids=["small", "large"])
def test_transpose_at_every_width_of_tile(device, dtype, elements):
    if elements > 70_000 and device == "cpu":
        pytest.skip("only a GPU has another kernel for large tensors")
    for rows, columns in itertools.product((1, 3, 8, 13, 31, 64, 67, 600), repeat=2):
        batch = 3 + elements // (rows * columns)
        a = torch.randn(batch, rows, columns, device=device).to(dtype)
        for backend in backends(device):
            assert_same(tno.transpose(a, backend=backend), a.mT)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(246, 16, 7, 7), (3, 67, 45, 31), (9, 3, 99, 64), (21, 193, 60, 60)], ids=str
)
def test_transpose_of_channels_last_images(cuda, shape, dtype):
    a = torch.randn(shape, device=cuda).to(dtype, memory_format=torch.channels_last)
    assert_same(tno.transpose(a), a.mT)


def test_transpose_of_any_view_is_new_and_contiguous(device):
    base = torch.randn(3, 4, 5, 6, 7, device=device)
    for order in itertools.permutations(range(5)):
        view = base.permute(order)[1:, :, :, 1:]
        output = tno.transpose(view)
        assert_same(output, view.mT)
        assert output.is_contiguous()
        assert output.untyped_storage().data_ptr() != base.untyped_storage().data_ptr()


def results_of(function, a, b, row, col, **options):
    leaves = [a.detach().requires_grad_(), b.detach().requires_grad_()]
    output = function(*leaves, row, col, **options)
    grad = torch.arange(a.numel(), device=a.device).view(a.shape) % 7
    return output, *torch.autograd.grad(output, leaves, grad.to(a.dtype))


@pytest.mark.parametrize("block", [(0, 2), (1, 1), (3, 19), (5, 21), (9, 30)], ids=str)
@pytest.mark.parametrize("corner", [(0, 0), (1, 3), (4, 20), (5, 0), (0, 2**40)], ids=str)
def test_insert_drops_what_overhangs(device, corner, block):
    b = torch.randn(3, *block, device=device).bfloat16()
    for a in layouts(torch.randn(2, 3, 5, 21, device=device).bfloat16()):
        expected = results_of(OPS["insert"].reference, a, b, *corner)
        for backend in backends(device):
            assert_same(results_of(tno.insert, a, b, *corner, backend=backend), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "block", "corner"),
    [
        ((2, 3, 201, 203), (2, 3, 150, 170), (5, 7)),
        ((2, 3, 200, 208), (3, 160, 176), (8, 16)),
        ((2, 3, 201, 203), (2, 1, 200, 200), (100, 101)),
        ((2, 3, 201, 203), (201, 1), (0, 202)),
        ((900, 5, 7, 7), (900, 5, 6, 6), (1, 0)),
    ],
    ids=str,
)
def test_insert_in_whole_packs(cuda, shape, block, corner, dtype):
    b = torch.randn(block, device=cuda).to(dtype)
    for a in layouts(torch.randn(shape, device=cuda).to(dtype)):
        expected = results_of(OPS["insert"].reference, a, b, *corner)
        assert_same(results_of(tno.insert, a, b, *corner), expected)


def test_insert_and_its_gradients_take_one_launch_each(cuda):
    a, b = torch.randn(37, 67, device=cuda), torch.randn(20, 41, device=cuda)
    _C.start_kernel_log()
    results_of(tno.insert, a, b, 5, 9)
    assert _C.stop_kernel_log() == ["tuned", "tuned"]


@pytest.mark.parametrize("needs_a", [False, True])
def test_each_gradient_of_insert_alone_has_a_gradient(device, needs_a):
    a = torch.randn(2, 3, 4, dtype=torch.float64, device=device, requires_grad=needs_a)
    b = torch.randn(2, 3, dtype=torch.float64, device=device, requires_grad=not needs_a)
    assert torch.autograd.gradcheck(tno.insert, (a, b, 2, 2))
    assert torch.autograd.gradgradcheck(tno.insert, (a, b, 2, 2))


def test_insert_around_a_large_block(device):
    a = torch.randn(1_000, 1_003, dtype=torch.float64, device=device)
    b = torch.randn(901, 905, dtype=torch.float64, device=device)
    assert_same(results_of(tno.insert, a, b, 3, 5), results_of(OPS["insert"].reference, a, b, 3, 5))


def test_insert_reads_a_view_of_a_as_it_was(device):
    a = torch.arange(36.0, device=device).view(6, 6)
    before = a.clone()
    for backend in backends(device):
        output = tno.insert(a, a[:4, :4], 1, 1, backend=backend)
        assert_same(output[1:5, 1:5], before[:4, :4])
        assert_same(a, before)


@pytest.mark.huge
def test_more_than_2_to_the_31_elements(cuda):
    require_gpu_memory(10)
    a = torch.zeros(46_341, 46_343, dtype=torch.float16, device=cuda)
    a[-1].normal_()
    assert_same(tno.transpose(a)[:, -1], a[-1])
    last_row = tno.insert(a, a.new_ones(9, 9), 46_340, 46_340)[-1]
    assert_same(last_row, torch.cat([a[-1, :-3], a.new_ones(3)]))
