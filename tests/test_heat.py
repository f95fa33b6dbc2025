"""heat_steps: the known answer, the ring, the adjoint, and the same bits from every backend."""

import pytest
import torch
from layouts import DTYPES, assert_same, require_gpu_memory, shifted

import torch_naive_ops as tno
from torch_naive_ops.checking import kernel_log
from torch_naive_ops.table import OPS

reference = OPS["heat_steps"].reference


def backends(device):
    return ["naive", "halo", "tile", "tuned"] if device == "cuda" else ["naive", "auto"]


def both_sweeps(grid, steps, backend):
    """The result, and the gradient when `grid` also serves as the result's."""
    leaf = grid.detach().requires_grad_()
    result = tno.heat_steps(leaf, steps, backend=backend)
    return result.detach(), torch.autograd.grad(result, leaf, grid)[0]


def assert_backends_agree(grid, steps, expected=None):
    expected = expected or both_sweeps(grid, steps, "naive")
    for backend in backends(grid.device.type):
        for actual, wanted in zip(both_sweeps(grid, steps, backend), expected, strict=True):
            wanted = wanted.to(grid.device)
            same = (actual == wanted) & (actual.signbit() == wanted.signbit())
            same |= actual.isnan() & wanted.isnan()
            assert same.all(), f"{backend}, {grid.shape}, {steps} steps: {(~same).nonzero()[0]}"


def test_the_known_answer(device):
    grid = torch.zeros(1024, 1024, device=device)
    grid[0] = 100
    for backend in backends(device):
        result = tno.heat_steps(grid, 5, backend=backend)
        assert result.double().sum().item() == 189563.8671875
        assert result[1:6, 512].tolist() == [54.8828125, 22.65625, 6.54296875, 1.171875, 0.09765625]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("steps", [1, 2, 7, 43])
def test_equals_the_formula_rounded_once(device, dtype, steps):
    grid = torch.randn(2, 21, 40, dtype=dtype)
    wide = grid.to(torch.promote_types(dtype, torch.float32))
    gradient = both_sweeps(wide, steps, "naive")[1]
    expected = reference(wide, steps).to(dtype), gradient.to(dtype)
    assert_backends_agree(grid.to(device), steps, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("steps", [1, 2, 9])
def test_denormals_overflow_and_nan_give_the_same_bits(device, dtype, steps):
    limits = torch.finfo(dtype)
    grid = torch.rand(4, 40, 48, dtype=dtype) * 2 - 1
    grid[0] *= limits.tiny
    grid[1] *= limits.max * 0.4
    grid[2, 20, 20], grid[2, 0, 5], grid[2, -1, -1] = torch.nan, torch.inf, torch.nan
    grid[3] = -0.0
    expected = reference(grid, steps), both_sweeps(grid, steps, "naive")[1]
    assert expected[0][0, 1:-1, 1:-1].any()
    assert not expected[0][1].isfinite().all()
    assert_backends_agree(grid.to(device), steps, expected)


@pytest.mark.parametrize("steps", [2, 5])
@pytest.mark.parametrize("shape", [(256, 1_398), (3_456, 150), (7, 99, 801)], ids=str)
def test_few_steps_of_grids_that_take_two_small_tiles_each(cuda, shape, steps):
    grid = torch.randn(shape, device=cuda)
    assert_backends_agree(grid, steps, both_sweeps(grid, steps, "naive"))


def test_the_ring_survives_every_step(device):
    grid = torch.randn(3, 35, 50, device=device)
    ring = torch.ones_like(grid, dtype=torch.bool)
    ring[:, 1:-1, 1:-1] = False
    for backend in backends(device):
        for steps in (1, 2, 3, 30):
            result = tno.heat_steps(grid, steps, backend=backend)
            assert_same(result[ring], grid[ring])
            assert (result[~ring] != grid[~ring]).all()


def test_an_infinite_gradient_on_the_ring_stays_there(device):
    gradient = torch.full((9, 12), torch.inf, device=device)
    gradient[1:-1, 1:-1] = 1
    for backend in backends(device):
        for steps in (1, 4):
            assert_same(both_sweeps(gradient, steps, backend)[1].isinf(), gradient.isinf())


@pytest.mark.parametrize(
    ("shape", "steps"), [((5, 6), 0), ((1, 1), 3), ((2, 9), 3), ((9, 2), 2**62), ((0, 4), 3)]
)
def test_nothing_to_do_gives_a_copy(device, shape, steps):
    grid = torch.randn(shape, device=device)
    assert_backends_agree(grid, steps, (grid, grid))
    assert not tno.heat_steps(grid, steps).is_set_to(grid)


def test_batch_dimensions_may_have_any_strides(device):
    grid = torch.randn(7, 2, 8, 3, 2, device=device).permute(3, 1, 4, 0, 2)
    assert_backends_agree(grid, 3, both_sweeps(grid.contiguous(), 3, "naive"))


def test_backward_saves_no_tensor(device):
    saved = []
    grid = torch.randn(8, 8, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        tno.heat_steps(grid, 50).sum().backward()
    assert not saved
    assert grid.grad.sum().item() == pytest.approx(64)  # Heat is only ever shared out.


def test_a_compiled_function_takes_new_step_counts_without_recompiling(device):
    torch.compiler.reset()
    function = torch.compile(tno.heat_steps, fullgraph=True, dynamic=True, backend="aot_eager")
    grid = torch.randn(6, 7, device=device)
    function(grid, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(function(grid, 9), reference(grid, 9))


@pytest.mark.parametrize("backend", ["halo", "tile"])
def test_shared_memory_backends_need_a_gpu(backend):
    with pytest.raises(RuntimeError, match=f"heat_steps.*CUDA.*{backend}.*CPU"):
        tno.heat_steps(torch.zeros(4, 4), 1, backend=backend)


def test_an_unknown_backend_is_told_all_five():
    with pytest.raises(RuntimeError, match="'auto', 'naive', 'halo', 'tile' or 'tuned'"):
        tno.heat_steps(torch.zeros(4, 4), 1, backend="tiled")


def test_steps_must_be_whole():
    with pytest.raises(RuntimeError, match=r"heat_steps.*steps.*float"):
        tno.heat_steps(torch.zeros(4, 4), 1.5)


@pytest.mark.parametrize("backend", ["naive", "halo", "tile", "tuned"])
def test_backward_runs_the_forwards_backend(cuda, backend):
    with kernel_log() as kernels:
        both_sweeps(torch.randn(20, 20, device=cuda), 3, backend)
    assert kernels == {backend}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (3, 3),
        (300, 3),
        (3, 700),
        (130, 128),
        (97, 129),
        (200, 252),
        (5, 61, 260),
        (1024, 1024),
        (70000, 4, 5),
        (1_100_000, 4),
        (1501, 1499),
        (2, 1500, 2052),
        (3001, 2999),
        (9, 301, 301),
        (9, 301, 302),
        (500, 500),
        (300, 90, 100),
        (100, 45, 200),
        (7, 150, 333),
        (20_000, 50),
        (60000, 100),
        (40, 150_000),
    ],
    ids=str,
)
def test_backends_agree_across_tiles_strips_and_passes(cuda, dtype, shape):
    grid = torch.randn(shape, device=cuda, dtype=dtype)
    for steps in (1, 2, 13, 41):
        assert_backends_agree(grid, steps)
    for steps in (1, 5, 41):
        assert_backends_agree(shifted(grid, 1), steps)
    assert_backends_agree(grid * torch.finfo(dtype).tiny, 5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_no_value_is_taken_for_a_halo_that_has_yet_to_come(cuda, dtype):
    grid = torch.randn(600, 600, device=cuda, dtype=dtype)
    words = grid.view(torch.int32)
    words[0] = words[:, -2:] = -1  # The NaN that marks an empty mailbox.
    assert_backends_agree(grid, 50)


def test_tiles_that_wait_for_one_another_share_the_gpu_and_replay(cuda):
    grids = torch.randn(2, 1000, 1000, device=cuda)
    graphs, results = [torch.cuda.CUDAGraph() for _ in grids], []
    for graph, grid in zip(graphs, grids, strict=True):
        with torch.cuda.graph(graph):
            results.append(tno.heat_steps(grid, 200))
    grids.normal_()
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(10):
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    assert_same(torch.stack(results), tno.heat_steps(grids, 200, backend="naive"))


def test_more_steps_than_one_launch_takes(cuda):
    grid = torch.randn(600, 600, device=cuda, dtype=torch.float16)
    halves = tno.heat_steps(tno.heat_steps(grid.float(), 2**16), 2**16)
    expected = tno.heat_steps(halves, 3, backend="naive").half()
    assert_same(tno.heat_steps(grid, 2**17 + 3), expected)


def test_memory_does_not_grow_with_the_steps(cuda):
    grid = torch.randn(512, 512, device=cuda)

    def peak(steps):
        torch.cuda.reset_peak_memory_stats()
        both_sweeps(grid, steps, "auto")
        return torch.cuda.max_memory_allocated()

    assert peak(5000) <= peak(100)


@pytest.mark.huge
@pytest.mark.parametrize("backend", ["naive", "halo", "tile", "tuned"])
def test_more_than_2_to_the_31_cells(cuda, backend):
    require_gpu_memory(30)
    grids = torch.zeros(33, 8192, 8192, device=cuda)
    grids[-1].normal_()
    for steps in (1, 2):
        last = tno.heat_steps(grids, steps, backend=backend)[-1].clone()
        assert torch.equal(last, reference(grids[-1], steps))
