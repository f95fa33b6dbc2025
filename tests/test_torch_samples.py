"""PyTorch's own samples and error inputs. `pytest -rP` shows the counts and the exclusions."""

import importlib.util
import subprocess
import sys

import pytest
import torch_samples

from torch_naive_ops.table import OPS


def test_torchs_samples_and_error_inputs(device):
    if importlib.util.find_spec("expecttest") is None:
        pytest.skip("torch's op_db needs expecttest, which is not installed")
    subprocess.run([sys.executable, torch_samples.__file__, device], check=True, timeout=600)


def test_every_op_that_torch_has_is_sampled():
    sampled = {name for name, _ in torch_samples.OURS.values()} | {"adam"}
    assert set(OPS) - sampled == {"activation", "conv_block", "heat_steps", "insert"}
