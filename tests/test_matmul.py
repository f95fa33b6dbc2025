"""What matmul must get right beyond the op table's samples."""

import itertools
import math

import pytest
import torch
from generic import each_backend
from layouts import require_gpu_memory

import torch_naive_ops as tno
from torch_naive_ops.checking import kernel_log
from torch_naive_ops.checking.trial import relative_error
from torch_naive_ops.table import PRECISIONS

each_precision = pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16", "float16"])
# float32 is split in one way for short sums, and in another for long ones.
each_split = pytest.mark.parametrize("depth", [96, 1056])


@pytest.fixture
def hopper(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the tensor-core kernels need a Hopper GPU")
    return cuda


def whole(*shape, device, dtype=torch.float32, largest=3):
    return torch.randint(-largest, largest + 1, shape, device=device).to(dtype)


def assert_exact(a, b, **options):
    expected = (a.double() @ b.double()).to(a.dtype)
    torch.testing.assert_close(tno.matmul(a, b, **options), expected, rtol=0, atol=0)


def layouts_of(matrix):
    """Row by row and column by column; each dense, and with aligned rows that end in NaN."""
    for flip in (lambda same: same, lambda other: other.mT):
        rows = flip(matrix).contiguous()
        padded = torch.nn.functional.pad(rows, (0, 8 - rows.size(-1) % 8), value=math.nan)
        yield from (flip(rows), flip(padded[..., : rows.size(-1)]))


@each_precision
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [
        (129, 65, 257),
        (2177, 193, 2311),
        (300, 1057, 136),
        (5, 4099, 1030),
        (1030, 4099, 5),
        (33, 70_001, 31),
        (1500, 2, 1500),
        (1, 1031, 2056),
        (2055, 1032, 1),
        (1, 1_000_003, 1),
    ],
)
def test_exact_on_whole_numbers_in_every_layout(hopper, precision, rows, depth, columns):
    like = {"device": hopper, "dtype": PRECISIONS[precision].dtype}
    a, b = whole(rows, depth, **like), whole(depth, columns, **like)
    with PRECISIONS[precision].active():
        for operands in itertools.product(layouts_of(a), layouts_of(b)):
            assert_exact(*operands, backend="tuned")


@each_split
@pytest.mark.parametrize(("rows", "columns"), [(136, 72), (72, 136)])
def test_float32_keeps_the_bits_that_tf32_drops(device, depth, rows, columns):
    for a_largest, b_largest in ((30_000, 2), (2, 30_000)):
        assert_exact(
            whole(rows, depth, device=device, largest=a_largest),
            whole(depth, columns, device=device, largest=b_largest),
        )


@each_backend
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((5,), (5, 4)),
        ((5,), (2, 3, 5, 4)),
        ((2, 3, 4, 5), (5,)),
        ((1, 4, 5), (5, 6)),
        ((4, 5), (3, 5, 6)),
        ((2, 1, 3, 1, 4, 5), (3, 1, 2, 5, 6)),
        ((3, 1, 1, 70), (1, 2, 70, 9)),
        ((0, 4, 5), (1, 5, 6)),
        ((4, 0), (0, 6)),
        ((0,), (0,)),
    ],
)
def test_shapes_and_gradients_are_torchs(device, backend, a_shape, b_shape, capfd):
    leaves = [whole(*shape, device=device).requires_grad_() for shape in (a_shape, b_shape)]
    ours, theirs = tno.matmul(*leaves, backend=backend), torch.matmul(*leaves)
    grad = whole(*theirs.shape, device=device)
    assert ours.is_contiguous()
    assert "resized" not in capfd.readouterr().err
    torch.testing.assert_close(
        (ours, *torch.autograd.grad(ours, leaves, grad)),
        (theirs, *torch.autograd.grad(theirs, leaves, grad)),
        rtol=0,
        atol=0,
    )


@each_split
@pytest.mark.parametrize("side", ["a", "b"])
@pytest.mark.parametrize("lines", [72, 200], ids=["fewer", "more"])
def test_float32_keeps_its_range_and_special_values(device, depth, side, lines):
    largest = torch.finfo(torch.float32).max
    values = torch.tensor([1e-10, math.inf, -math.inf, math.nan, largest, -largest, 1.2345678e-35])
    special = torch.zeros(lines, depth, device=device)
    special[:, 0] = 1e20
    special[: len(values), 1] = values
    # Factors with no low part, and with one of each sign.
    factors = torch.zeros(depth, 136, device=device)
    factors[1, :6] = torch.tensor([1, -1, 0, 1 - 2**-14, 0.5 + 2**-14, math.inf])
    a, b = (special, factors) if side == "a" else (factors.mT, special.mT)
    expected = (a.double() @ b.double()).float()
    torch.testing.assert_close(tno.matmul(a, b), expected, rtol=2**-18, atol=0, equal_nan=True)


@pytest.mark.parametrize("depth", [512, 16_384])
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_float32_sums_of_one_sign_do_not_drift(hopper, depth, scale):
    """The tensor cores truncate, and such errors add up where rounding errors would cancel."""
    a = torch.rand(1536, depth, device=hopper) * scale
    b = torch.rand(depth, 1408, device=hopper) / scale
    assert relative_error(tno.matmul(a, b), a.double() @ b.double()) < PRECISIONS["float32"].floor


@pytest.mark.parametrize(
    ("switch", "on", "off"), [("allow_tf32", True, False), ("fp32_precision", "tf32", "ieee")]
)
def test_obeys_torchs_tf32_switches_as_they_were_in_the_forward_pass(hopper, switch, on, off):
    a = torch.full((128, 128), 1 + 2**-13, device=hopper)
    identity = torch.eye(128, device=hopper, requires_grad=True)
    try:
        for setting, later, expected in ((on, off, a.round()), (off, on, a)):
            setattr(torch.backends.cuda.matmul, switch, setting)
            output = tno.matmul(a, identity)
            setattr(torch.backends.cuda.matmul, switch, later)
            (gradient,) = torch.autograd.grad(output, identity, identity.detach())
            assert torch.equal(output, expected)
            assert torch.equal(gradient, expected)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_a_transposed_weight_gets_a_gradient_in_its_own_layout(device):
    x, weight = whole(3, 4, 5, device=device), whole(6, 5, device=device).requires_grad_()
    (ours,) = torch.autograd.grad(tno.matmul(x, weight.mT).sum(), weight)
    assert ours.is_contiguous()
    assert torch.equal(ours, x.sum((0, 1)).expand(6, 5))


def test_the_input_of_a_frozen_weight_is_not_kept(device):
    leaf, weight = whole(4, 5, device=device).requires_grad_(), whole(5, 6, device=device)
    x = leaf.clone()
    output = tno.matmul(x, weight)
    x.zero_()
    output.sum().backward()
    assert torch.equal(leaf.grad, weight.sum(1).expand(4, 5))


def test_operands_of_two_dtypes_are_refused(device):
    a = torch.ones(2, 2, device=device)
    with pytest.raises(RuntimeError, match=r"matmul: expected b .* dtype .* got torch.float16"):
        tno.matmul(a, a.half())


def test_float64_is_naive_only(cuda):
    a = whole(70, 70, device=cuda, dtype=torch.float64)
    with kernel_log() as kernels:
        assert_exact(a, a)
    assert kernels == {"naive"}
    with pytest.raises(RuntimeError, match="float64"):
        tno.matmul(a, a, backend="tuned")


@pytest.mark.parametrize("shape", [(3, 3, 3), (17, 72, 16), (9, 72, 1)])
def test_a_batch_of_more_than_65535(cuda, shape):
    rows, depth, columns = shape
    assert_exact(
        whole(70_000, rows, depth, device=cuda), whole(70_000, depth, columns, device=cuda)
    )


@pytest.mark.huge
@pytest.mark.parametrize(("depth", "columns"), [(1024, 8), (1024, 1), (8, 1024)])
def test_more_than_2_to_the_31_elements(hopper, depth, columns):
    rows = 2**21 + 70
    require_gpu_memory(6)
    like = {"device": hopper, "dtype": torch.bfloat16}
    a, b = torch.zeros(rows, depth, **like), whole(depth, columns, **like)
    a[-100:] = whole(100, depth, **like)
    assert torch.equal(tno.matmul(a, b)[-200:], (a[-200:].double() @ b.double()).bfloat16())
