"""`load`, and the three commands with `--kernels`, on the starter file."""

import json

import pytest
import torch
import torch.nn.functional as F
from launcher_support import STARTER, edited_starter, run_launchers_on, use_cache_in

import torch_naive_ops as tno
from torch_naive_ops import cli
from torch_naive_ops.checking.trial import evaluate
from torch_naive_ops.launchers.signatures import LAUNCHERS
from torch_naive_ops.table import OPS
from torch_naive_ops.training import data, loop

on_gpu_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])

CALLS = {
    "relu": ([(3, 5, 7, 9)], {}),
    "max_pool2d": ([(3, 5, 7, 9)], {}),
    "upsample_nearest2d": ([(3, 5, 7, 9)], {}),
    "mse_loss": ([(3, 5, 7, 9)] * 2, {}),
    "conv2d": ([(3, 5, 7, 9), (4, 5, 3, 3), (4,)], {"padding": 1}),
}
FORMS = {
    "nchw": lambda batch: batch,
    "channels_last": lambda batch: batch.contiguous(memory_format=torch.channels_last),
    "unbatched": lambda batch: batch[1],
    "cropped": lambda batch: batch[1:, :, 1:, :-2],
    "empty": lambda batch: batch[:0],
}


@pytest.fixture(autouse=True)
def _toolkit(device, monkeypatch, tmp_path_factory):
    use_cache_in(monkeypatch, tmp_path_factory.getbasetemp())
    run_launchers_on(monkeypatch, device)


def assert_like_torch(kernels, op, device, form=FORMS["nchw"], **more_options):
    shapes, options = CALLS[op]
    options = {**options, **more_options}
    tensors = {str(i): torch.randn(shape, device=device) for i, shape in enumerate(shapes)}
    tensors = {k: form(v) if v.shape == shapes[0] else v for k, v in tensors.items()}
    doubles = {name: each.double() for name, each in tensors.items()}
    like = OPS[op].reference(*tensors.values(), **options)
    grad_output = torch.randn_like(like)
    expected = evaluate(OPS[op].reference, doubles, options, grad_output.double())
    actual = evaluate(getattr(kernels, op), tensors, options, grad_output)
    torch.testing.assert_close(
        actual, expected, check_dtype=False, equal_nan=True, rtol=1e-4, atol=1e-4
    )
    assert not like.numel() or actual["output"].stride() == like.stride()


def test_loaded_ops_match_torch_in_every_form(device):
    kernels = tno.load(STARTER)
    assert kernels.missing == []
    for op in CALLS:
        for form in FORMS.values():
            assert_like_torch(kernels, op, device, form)
    assert_like_torch(kernels, "mse_loss", device, reduction="sum")
    images, weight = torch.randn(2, 3, 6, 5, device=device), torch.randn(2, 3, 5, 5, device=device)
    ours, torchs = (each.max_pool2d(images, 2, return_indices=True) for each in (kernels, F))
    torch.testing.assert_close(ours, torchs)
    expected = F.conv2d(images.double(), weight.double(), padding="same").float()
    torch.testing.assert_close(kernels.conv2d(images, weight, padding="same"), expected)


def test_other_conventions_give_the_same_results(device, tmp_path):
    edits = [
        ("mse_loss", "difference * difference", "difference * difference / size"),
        ("upsample_backward", "grad_input[i] = sum", "grad_input[i] += sum"),
        (
            "conv2d_backward",
            "atomicAdd(&grad_bias[out], gradient);",
            "if (i < C_out) { float sum = 0; for (int p = 0; p < H * W; ++p) "
            "sum += grad_output[p * C_out + i]; grad_bias[i] = sum; }",
        ),
    ]
    kernels = tno.load(edited_starter(tmp_path, edits))
    for op in ("mse_loss", "upsample_nearest2d", "conv2d"):
        assert_like_torch(kernels, op, device)


def test_what_a_launcher_cannot_take_is_refused(device):
    kernels = tno.load(STARTER)
    images, weight = torch.ones(1, 2, 4, 4, device=device), torch.ones(3, 2, 3, 3, device=device)
    for cause, call in {
        "float32": lambda: kernels.relu(images.half()),
        "kernel_size": lambda: kernels.max_pool2d(images, 4),
        "sides of at least 2": lambda: kernels.max_pool2d(images[..., :1]),
        "scale_factor": lambda: kernels.upsample_nearest2d(images, 3),
        "target": lambda: kernels.mse_loss(images, images[0]),
        "reduction": lambda: kernels.mse_loss(images, images, "none"),
        "padding": lambda: kernels.conv2d(images, weight),
        "stride": lambda: kernels.conv2d(images, weight, stride=2, padding=1),
        "weight": lambda: kernels.conv2d(images, weight[:, :1], padding=1),
        "bias": lambda: kernels.conv2d(images, weight, weight[0, 0, 0, :2], padding=1),
        "2\\^31": lambda: kernels.relu(images[0, 0, 0, :1].expand(2**31)),
        "weight_decay": lambda: kernels.Adam([weight], weight_decay=0.1),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_the_loaded_adam_is_torchs(device):
    start = torch.randn(4, 3, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    pairs = [[start.clone(), start.flatten().clone()] for _ in range(2)]
    ours, theirs = tno.load(STARTER).Adam(pairs[0], 0.1), torch.optim.Adam(pairs[1], 0.1)
    for _ in range(3):
        for mine, torchs in zip(*pairs, strict=True):
            mine.grad = torchs.grad = torch.randn(mine.shape, device=device)
        ours.step()
        theirs.step()
    states = [each.state_dict()["state"] for each in (ours, theirs)]
    torch.testing.assert_close((pairs[0], states[0]), (pairs[1], states[1]), rtol=1e-4, atol=1e-4)


@on_gpu_only
def test_launchers_take_their_turn_on_a_side_stream(device):
    kernels, values = tno.load(STARTER), torch.zeros(1 << 20, device=device)
    kernels.relu(values)
    with torch.cuda.stream(torch.cuda.Stream()):
        for busy, value in ((torch.cuda.current_stream(), 1), (torch.cuda.default_stream(), 2)):
            torch.cuda.synchronize()
            with torch.cuda.stream(busy):
                torch.cuda._sleep(50_000_000)
            assert kernels.relu(values.fill_(value)).eq(value).all()


@on_gpu_only
def test_each_missing_half_is_taken_from_our_library(device, tmp_path):
    for dropped in ([each.name for each in LAUNCHERS.values() if bool(each.forward) == backward]
                    for backward in (False, True)):  # fmt: skip
        edits = [(name, "void launch_", "void unused_") for name in dropped]
        kernels = tno.load(edited_starter(tmp_path, edits))
        assert kernels.missing == dropped
        for op in CALLS:
            assert_like_torch(kernels, op, device)


def test_the_starter_passes_check(device, tmp_path, capsys):
    assert cli.main(["check", "--kernels", str(STARTER), "--json", str(tmp_path / "a.json")]) == 0
    assert "11 of 11 launchers passed" in capsys.readouterr().out
    rows = {row["launcher"]: row for row in json.loads((tmp_path / "a.json").read_text())["rows"]}
    assert [row["differences"] for row in rows.values()] == [None, True] * 5 + [None]
    assert rows["launch_mse_loss"]["reduction"] == "sum"
    assert rows["launch_conv2d_backward"]["repeatable"] == (device == "cpu")


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_crash_and_a_misfit_fail_their_rows_and_the_rest_run(command, tmp_path, capsys):
    edits = [
        ("relu_forward", "output[i]", "output[i + (1LL << 44)]"),
        ("launch_mse_loss", "int size)", "int size, bool)"),
    ]
    options = ["--out", str(tmp_path)] * (command == "train")
    assert cli.main([command, "--kernels", str(edited_starter(tmp_path, edits)), *options]) == 1
    printed = capsys.readouterr().out
    assert "9 of 11 launchers passed" in printed
    assert "got launch_mse_loss(float*, float*, float*, int, bool)" in printed


def test_train_names_what_it_takes_from_us(tmp_path, capsys):
    kept = ("launch_relu_forward", "launch_relu_backward")
    edits = [(name, "void launch_", "void unused_") for name in LAUNCHERS if name not in kept]
    options = ["--steps", "2", "--batch-size", "2", "--out", str(tmp_path)]
    assert cli.main(["train", "--kernels", str(edited_starter(tmp_path, edits)), *options]) == 0
    taken = ", ".join(name for name in LAUNCHERS if name not in kept)
    assert f"Taken from torch_naive_ops: {taken}." in capsys.readouterr().out
    loop.autoencoder().load_state_dict(torch.load(tmp_path / "autoencoder.pt"))


def test_the_autoencoder_trains_on_the_starter_as_on_torch(device):
    steps, batch_size = (60, 4) if device == "cuda" else (3, 1)
    images = data.bundled_photographs().images.to(device)
    ours = loop.our_trainer(0, torch.device(device), tno.load(STARTER))
    theirs = loop.torch_trainer(0, torch.device(device))
    for batches in loop.random_batches(images, steps, batch_size, 0, steps):
        ours.train(batches)
        theirs.train(batches)
    assert ours.losses[:3] == pytest.approx(theirs.losses[:3], rel=0.01)
    assert sum(ours.losses[-20:]) == pytest.approx(sum(theirs.losses[-20:]), rel=0.1)


@on_gpu_only
def test_bench_times_what_is_right_and_fails_what_is_wrong(tmp_path):
    file = edited_starter(tmp_path, [("conv2d_backward", "[out], gradient", "[out], -gradient")])
    options = ["--conv", "1,8,8,16,16", "--budget", "2", "--json", str(tmp_path / "a.json")]
    assert cli.main(["bench", "--kernels", str(file), *options]) == 1
    forward, with_gradients = json.loads((tmp_path / "a.json").read_text())["rows"]
    assert {"yours", "naive", "eager"} <= set(forward["microseconds"])
    assert "yours" not in with_gradients["microseconds"]
    assert "constant factor of -1" in with_gradients["problems"][0]
