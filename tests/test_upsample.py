"""upsample_nearest2d must equal torch exactly; so must its gradient, on whole numbers."""

import pytest
import torch
import torch.nn.functional as F
from layouts import DTYPES, assert_same, backends, gradients_for, layouts, require_gpu_memory

import torch_naive_ops as tno

# Between them: every access width in both layouts, and several blocks.
SHAPES = [(2, 16, 6, 12), (3, 12, 3, 6), (2, 6, 4, 5), (5, 3, 5, 7), (2, 1, 2, 2), (2, 8, 1, 1)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_equals_torch_in_every_layout(device, dtype, shape):
    for x in layouts(torch.randn(shape, device=device).to(dtype)):
        x.requires_grad_()
        expected = F.interpolate(x, scale_factor=2)
        for backend in backends(device):
            output = tno.upsample_nearest2d(x, backend=backend)
            assert_same(output, expected)
            for grad in gradients_for(expected):
                assert_same(
                    torch.autograd.grad(output, x, grad, retain_graph=True),
                    torch.autograd.grad(expected, x, grad, retain_graph=True),
                )


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("shape", [(2, 4, 3, 3), (2, 1, 4, 4), (2, 4, 1, 1)], ids=str)
def test_keeps_the_memory_format_and_meta_agrees(device, shape, memory_format):
    def strides(device):
        x = torch.zeros(shape, device=device).clone(memory_format=memory_format).requires_grad_()
        output = tno.upsample_nearest2d(x)
        (dense,) = torch.autograd.grad(output, x, output, retain_graph=True)
        (broadcast,) = torch.autograd.grad(output.sum(), x)
        for result in (output, dense, broadcast):
            assert result.is_contiguous(memory_format=memory_format)
        return output.stride(), dense.stride(), broadcast.stride()

    assert strides(device) == strides("meta")


@pytest.mark.parametrize("factor", [1, 3, (1, 2), (4, 3)], ids=str)
@pytest.mark.parametrize("width", [4, 7])
def test_any_whole_factor_batched_or_not(device, factor, width):
    x = torch.randn(3, 5, width, device=device, requires_grad=True)
    expected = F.interpolate(x[None], scale_factor=factor)[0]
    grad = torch.randint_like(expected, -8, 9)
    expected_grad = torch.autograd.grad(expected, x, grad)
    for output in (tno.upsample_nearest2d(x, factor), tno.upsample_nearest2d(x[None], factor)[0]):
        assert_same(output, expected)
        assert_same(torch.autograd.grad(output, x, grad), expected_grad)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("factor", [2, 3, (1, 5), (1, 2), (3, 2)], ids=str)
@pytest.mark.parametrize("width", [1, 7, 14, 33])
def test_many_rows_that_are_no_whole_vectors(cuda, width, factor, dtype):
    x = torch.randn(7, 333, 31, width, device=cuda).to(dtype)
    assert_same(tno.upsample_nearest2d(x, factor), F.interpolate(x, scale_factor=factor))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("channels", [2, 4, 6, 12, 16])
def test_a_few_channels_move_together_in_every_layout(cuda, channels, dtype):
    for x in layouts(torch.randn(3, channels, 5, 6, device=cuda).to(dtype)):
        assert_same(tno.upsample_nearest2d(x, (2, 3)), F.interpolate(x, scale_factor=(2, 3)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_enough_windows_for_a_thread_to_sum_several_channels(cuda, dtype):
    x = torch.randn(8, 64, 23, 24, device=cuda).to(dtype)
    x = x.contiguous(memory_format=torch.channels_last).requires_grad_()
    output, expected = tno.upsample_nearest2d(x, (4, 3)), F.interpolate(x, scale_factor=(4, 3))
    assert_same(output, expected)
    grad = torch.randint_like(expected, -8, 9)
    assert_same(torch.autograd.grad(output, x, grad), torch.autograd.grad(expected, x, grad))


def test_gradient_is_summed_before_it_is_rounded(device):
    x = torch.zeros(1, 1, 1, 1, device=device, dtype=torch.float16, requires_grad=True)
    grad = torch.tensor([[[[60000, 60000], [-60000, -59968]]]], device=device).half()
    for backend in backends(device):
        output = tno.upsample_nearest2d(x, backend=backend)
        assert torch.autograd.grad(output, x, grad)[0].item() == 32


def test_autocast_gives_torchs_dtype(device):
    x = torch.randn(1, 4, 2, 2, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        assert_same(tno.upsample_nearest2d(x), F.interpolate(x, scale_factor=2))


def test_empty_batch(device):
    x = torch.zeros(0, 3, 2, 3, device=device, requires_grad=True)
    for backend in backends(device):
        output = tno.upsample_nearest2d(x, backend=backend)
        assert output.shape == (0, 3, 4, 6)
        assert torch.autograd.grad(output.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize(
    ("shape", "factor", "message"),
    [
        ((4, 4), 2, "input to have 4 dimensions"),
        ((1, 1, 0, 4), 2, "at least one channel, row and column"),
        ((1, 1, 4, 4), -1, "scale_factor to be one or two whole numbers"),
        ((1, 1, 4, 4), 2**62, "scale_factor to be one or two whole numbers"),
    ],
)
def test_bad_input(device, shape, factor, message):
    with pytest.raises(RuntimeError, match=f"upsample_nearest2d: expected .*{message}"):
        tno.upsample_nearest2d(torch.zeros(shape, device=device), factor)


def test_a_vast_factor_is_not_tuned(cuda):
    with pytest.raises(RuntimeError, match="only windows of up to 256 cells are tuned"):
        tno.upsample_nearest2d(torch.zeros(1, 1, 2, 2, device=cuda), 17, backend="tuned")


@pytest.mark.huge
@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((300, 300, 1, 1), torch.contiguous_format),  # More planes than a grid has rows.
        ((8, 256, 512, 512), torch.contiguous_format),  # The rest have 2^31 outputs or more.
        ((8, 256, 512, 512), torch.channels_last),
        ((1, 8, 8200, 8200), torch.channels_last),
        ((1, 1, 2**24 + 1, 2), torch.contiguous_format),
        ((1, 1, 2, 2**24 + 1), torch.contiguous_format),
    ],
    ids=str,
)
def test_huge_images(cuda, shape, memory_format):
    require_gpu_memory(12)
    x = torch.empty(shape, device=cuda, dtype=torch.float16, memory_format=memory_format)
    x.random_(-500, 500).requires_grad_()
    for backend in backends(cuda):
        output = tno.upsample_nearest2d(x, backend=backend)
        for row, column in [(0, 0), (0, 1), (1, 0), (1, 1)]:
            assert torch.equal(output[..., row::2, column::2], x)
        assert torch.equal(torch.autograd.grad(output, x, output)[0], 4 * x)
        del output
