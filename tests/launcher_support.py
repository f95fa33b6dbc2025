"""The starter file with edits, and a way to run it with or without a GPU."""

import contextlib
from pathlib import Path

import pytest
import torch

from torch_naive_ops.launchers import compiling, library, ops
from torch_naive_ops.launchers.isolation import Runner
from torch_naive_ops.launchers.verdicts import check_op

EXAMPLES = Path(__file__).parents[1] / "examples"
STARTER = EXAMPLES / "kernels.cu"

needs_cuda_build = pytest.mark.skipif(
    not compiling.OUR_LIBRARY.exists(), reason="needs nvcc, and this build had none"
)


def use_cache_in(monkeypatch, folder):
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))


def run_launchers_on(monkeypatch, device):
    """On the CPU, tests/host_cuda is the toolkit and host memory is the GPU's."""
    if device == "cpu":
        monkeypatch.setenv("CUDA_HOME", str(Path(__file__).parent / "host_cuda"))
        monkeypatch.setattr(compiling, "gpu_architecture", lambda: "host")
        monkeypatch.setattr(library, "on_default_stream", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(ops, "DEVICE_TYPE", "cpu")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def edited_starter(folder, edits):
    """Each edit is (kernel or launcher, old, new), and applies within that function."""
    source = STARTER.read_text(encoding="utf-8")
    for function, old, new in edits:
        start = source.index(f"void {function}(")
        place = source.index(old, start, source.index("\n}\n", start))
        source = source[:place] + new + source[place + len(old) :]
    (folder / "mine.cu").write_text(source, encoding="utf-8")
    return folder / "mine.cu"


def verdicts_of(file, op_names, seconds=5, **options):
    with Runner(compiling.build([file]), seconds) as runner:
        found = [verdict for op in op_names for verdict in check_op(runner, op, **options)]
    return {verdict.launcher: verdict for verdict in found}
