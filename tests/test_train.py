"""The `train` command, and the command line around it."""

import errno
import io
import subprocess
import sys

import pytest
import torch
from PIL import Image

from torch_naive_ops import cli
from torch_naive_ops._errors import UsageError
from torch_naive_ops._extension import _C
from torch_naive_ops.training import data, loop, outputs
from torch_naive_ops.training.autoencoder import BATCH_SIZE, autoencoder

QUICK = ["--steps", "3", "--batch-size", "2"]


@pytest.fixture(scope="module")
def photographs():
    return data.bundled_photographs().images


def test_the_autoencoder_has_its_size():
    assert sum(parameter.numel() for parameter in autoencoder().parameters()) == 751_875


def test_train_writes_its_files_and_reports_both_runs(tmp_path, capsys):
    folder = tmp_path / "[bold] results"
    assert cli.main(["train", *QUICK, "--out", str(folder)]) == 0
    printed = capsys.readouterr().out
    for expected in ("our loss", "torch's loss", "Wall time per step", str(folder)):
        assert expected in printed
    assert ("on the CPU" in printed) != torch.cuda.is_available()
    assert {file.name for file in folder.iterdir()} == {
        "autoencoder.pt",
        "loss.png",
        "reconstructions.png",
    }
    trained = torch.load(folder / "autoencoder.pt", weights_only=True)
    autoencoder().load_state_dict(trained)
    start = loop.torch_trainer(0, torch.device("cpu")).model.state_dict()
    assert not any(torch.equal(trained[name], start[name]) for name in start)


def test_the_picture_has_originals_above_reconstructions(tmp_path):
    outputs.write_picture(torch.ones(3, 3, 32, 32), -torch.ones(3, 3, 32, 32), tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as picture:
        assert picture.size == (3 * 128, 2 * 128)
        assert (picture.getpixel((0, 127)), picture.getpixel((0, 128))) == ((255,) * 3, (0,) * 3)


def test_the_loss_follows_torchs(device, photographs):
    # TF32 rounding alone parts two runs by about 0.5% in 12 steps, and by more after that.
    steps, batch_size, tolerance = (4, 2, 1e-3) if device == "cpu" else (12, BATCH_SIZE, 2e-2)
    trainers = [make(0, torch.device(device)) for make in (loop.our_trainer, loop.torch_trainer)]
    for batches in loop.random_batches(photographs.to(device), steps, batch_size, 0, at_once=3):
        for trainer in trainers:
            trainer.train(batches)
    ours, theirs = (trainer.losses for trainer in trainers)
    assert len(ours) == steps
    assert ours[:2] == pytest.approx(theirs[:2], rel=1e-3)
    assert ours == pytest.approx(theirs, rel=tolerance)


def test_a_step_runs_only_our_tuned_kernels(hopper):
    trainer = loop.our_trainer(0, hopper)
    batch = torch.rand(BATCH_SIZE, 3, 32, 32, device=hopper)
    _C.poison_allocations(False)  # Poisoning launches kernels of torch's.
    trainer.step(batch)
    _C.start_kernel_log()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trainer.step(batch)
        torch.cuda.synchronize()
    assert set(_C.stop_kernel_log()) == {"thin_input", "wide", "thin_output", "tuned"}
    kernels = [
        event.name
        for event in profile.events()
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    ]
    assert len(kernels) >= 12
    # Autograd itself fills in the 1 that the backward pass starts from.
    foreign = [name for name in kernels if "tno::" not in name and not name.startswith("Memset")]
    assert ["FillFunctor" in name for name in foreign] == [True], foreign


def test_a_captured_step_equals_the_plain_loop(cuda):
    plain, replayed = (loop.our_trainer(0, torch.device(cuda)) for _ in range(2))
    batch = torch.rand(8, 3, 32, 32, device=cuda)
    expected = [plain.step(batch).item() for _ in range(4)]
    losses = [replayed.step(batch).item()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = replayed.step(batch)
    for _ in range(3):
        graph.replay()
        losses.append(loss.item())
    assert losses == expected


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), UsageError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_save_keeps_the_good_checkpoint(tmp_path, monkeypatch, failure, raised):
    def save_half(_, file):
        file.write(b"half")
        raise failure

    checkpoint = tmp_path / "autoencoder.pt"
    checkpoint.write_bytes(b"good")
    monkeypatch.setattr(torch, "save", save_half)
    with pytest.raises(raised):
        outputs.write_checkpoint(autoencoder(), checkpoint)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"good"]


def test_a_diverged_run_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "to_unit_range", lambda images: images * torch.nan)
    assert cli.main(["train", *QUICK, "--out", str(tmp_path)]) == 1
    assert not list(tmp_path.iterdir())


def test_a_folder_in_the_checkpoints_place_is_refused_before_training(tmp_path, capsys):
    (tmp_path / outputs.CHECKPOINT).mkdir()
    assert cli.main(["train", *QUICK, "--out", str(tmp_path)]) == 2
    printed = capsys.readouterr()
    assert "it is a folder" in printed.err
    assert "Training" not in printed.out


def test_a_path_that_the_terminal_cannot_show_is_escaped(tmp_path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    assert cli.main(["train", *QUICK, "--out", str(tmp_path / "caf\xe9")]) == 0
    assert rb"caf\xe9" in terminal.buffer.getvalue()


def test_an_unwritable_folder_is_refused_before_training(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["train", "--out", str(tmp_path / "file" / "out")]) == 2
    printed = capsys.readouterr()
    assert "cannot write to the folder" in printed.err
    assert "Training" not in printed.out


@pytest.mark.parametrize("arguments", [[], ["fly"], ["train", "--steps", "0"]])
def test_bad_usage_exits_with_2(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert "usage: torch-naive-ops" in capsys.readouterr().err


def test_bad_input_is_one_line_with_no_traceback(tmp_path):
    command = [sys.executable, "-m", "torch_naive_ops", "train", str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("torch-naive-ops: error: found no images")
    assert "Traceback" not in result.stderr


def test_a_missing_extra_says_what_to_install(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "skimage.data", None)
    assert cli.main(["train"]) == 2
    assert "torch-naive-ops[all]" in capsys.readouterr().err
