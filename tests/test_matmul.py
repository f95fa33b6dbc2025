"""What matmul must get right beyond the op table's samples."""

import itertools
import math
import os
import subprocess
import sys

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
def ampere(cuda):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the tensor-core kernels need an Ampere or later GPU")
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
        (4500, 1032, 2312),
        (300, 1057, 136),
        (40, 136, 72),
        (38, 22, 7002),
        (5, 4099, 1030),
        (1030, 4099, 5),
        (33, 70_001, 31),
        (1500, 2, 1500),
        (6001, 40, 3001),
        (90_001, 16, 105),
        (100, 3002, 5286),
        (256, 2048, 2048),
        (4097, 1023, 2049),
        (128, 1024, 1024),
        (1501, 1, 1003),
        (7, 2849, 1),
        (1, 1031, 2056),
        (2055, 1032, 1),
        (1, 1_000_003, 1),
    ],
)
def test_exact_on_whole_numbers_in_every_layout(ampere, precision, rows, depth, columns):
    like = {"device": ampere, "dtype": PRECISIONS[precision].dtype}
    a, b = whole(rows, depth, **like), whole(depth, columns, **like)
    with PRECISIONS[precision].active():
        for operands in itertools.product(layouts_of(a), layouts_of(b)):
            assert_exact(*operands, backend="tuned")


def test_the_portable_kernel_passes_these_tests_on_hopper_too(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only a Hopper GPU has other kernels for large products")
    chosen = "cuda and (whole_numbers or float32_ or switch_) and not hopper"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    subprocess.run(command, env=os.environ | {"TNO_PORTABLE": "1"}, check=True)


def test_the_switch_decides_who_takes_a_large_product(ampere):
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    is_forced = os.environ.get("TNO_PORTABLE") == "1"
    a = whole(2048, 2048, device=ampere, dtype=torch.bfloat16)
    with kernel_log() as kernels:
        assert_exact(a, a)
    assert kernels == {"tiles" if is_hopper and not is_forced else "portable"}


@each_precision
@pytest.mark.parametrize("size", [(40, 72, 24), (1100, 520, 1200)], ids=str)
def test_exact_on_whole_numbers_with_gaps_and_repeats(ampere, precision, size):
    rows, depth, columns = size
    like = {"device": ampere, "dtype": PRECISIONS[precision].dtype}
    a, b = whole(rows, 3 * depth, **like)[:, 1::3], whole(depth, columns, **like)
    with PRECISIONS[precision].active():
        for repeated in (b, b[:1], b[:, :1], b[:1, :1]):
            assert_exact(a, repeated.expand_as(b), backend="tuned")


@each_split
@pytest.mark.parametrize(("rows", "columns"), [(136, 72), (72, 136), (1400, 1500)])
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
@pytest.mark.parametrize(("lines", "others"), [(72, 136), (1500, 1400), (1400, 1500)])
def test_float32_keeps_its_range_and_special_values(device, depth, side, lines, others):
    largest = torch.finfo(torch.float32).max
    values = torch.tensor([1e-10, math.inf, -math.inf, math.nan, largest, -largest, 1.2345678e-33])
    special = torch.zeros(lines, depth, device=device)
    special[:, 0] = 1e20
    special[: len(values), 1] = values
    # Factors with no low part, and with one of each sign.
    factors = torch.zeros(depth, others, device=device)
    factors[1, :6] = torch.tensor([1, -1, 0, 1 - 2**-14, 0.5 + 2**-14, math.inf])
    a, b = (special, factors) if side == "a" else (factors.mT, special.mT)
    expected = (a.double() @ b.double()).float()
    torch.testing.assert_close(tno.matmul(a, b), expected, rtol=2**-18, atol=0, equal_nan=True)


@each_split
@pytest.mark.parametrize(("rows", "columns"), [(72, 40), (1400, 1500)])
@pytest.mark.parametrize("faint", [1e-33, 1e-35, 1e-37, 1e-41])
@pytest.mark.parametrize("where", ["a", "b", "one column of a", "one row of b"])
def test_float32_keeps_the_bits_of_faint_values(ampere, depth, rows, columns, faint, where):
    a, b = torch.randn(rows, depth, device=ampere), torch.randn(depth, columns, device=ampere)
    places = slice(-1, None) if where.startswith("one") else slice(None)
    small, large = (a.mT, b) if where.endswith("a") else (b, a.mT)
    small[places] *= faint
    large[places] *= 1e30
    large[: places.start or 0] = 0
    assert relative_error(tno.matmul(a, b), a.double() @ b.double()) < PRECISIONS["float32"].floor


@pytest.mark.parametrize("size", [72, 1400])
def test_float32_infinity_times_a_subnormal_number_is_infinite(device, size):
    a, b = torch.ones(size, 96, device=device), torch.ones(96, size, device=device)
    a[-1, -1], b[-1, -1] = math.inf, 1e-44
    assert tno.matmul(a, b)[-1, -1] == math.inf


@pytest.mark.parametrize("depth", [512, 16_384])
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
def test_float32_sums_of_one_sign_do_not_drift(ampere, depth, scale):
    """The tensor cores truncate, and such errors add up where rounding errors would cancel."""
    a = torch.rand(1536, depth, device=ampere) * scale
    b = torch.rand(depth, 1408, device=ampere) / scale
    assert relative_error(tno.matmul(a, b), a.double() @ b.double()) < PRECISIONS["float32"].floor


@pytest.mark.parametrize(
    ("switch", "on", "off"), [("allow_tf32", True, False), ("fp32_precision", "tf32", "ieee")]
)
def test_obeys_torchs_tf32_switches_as_they_were_in_the_forward_pass(ampere, switch, on, off):
    a = torch.full((128, 128), 1 + 2**-13, device=ampere)
    identity = torch.eye(128, device=ampere, requires_grad=True)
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
def test_more_than_2_to_the_31_elements(ampere, depth, columns):
    rows = 2**21 + 70
    require_gpu_memory(6)
    like = {"device": ampere, "dtype": torch.bfloat16}
    a, b = torch.zeros(rows, depth, **like), whole(depth, columns, **like)
    a[-100:] = whole(100, depth, **like)
    assert torch.equal(tno.matmul(a, b)[-200:], (a[-200:].double() @ b.double()).bfloat16())


@pytest.mark.huge
@pytest.mark.parametrize("columns", [2**26, 2**29])
def test_one_value_times_a_very_long_row(cuda, columns):
    require_gpu_memory(4)
    like = {"device": cuda, "dtype": torch.bfloat16}
    a, b = torch.full((1, 1), 2, **like), torch.full((1, columns), 3, **like)
    assert tno.matmul(a, b, backend="tuned").eq(6).all()
