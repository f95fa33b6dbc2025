"""Importing under another torch than the build's."""

import subprocess
import sys

import torch


def test_another_torch_gets_the_command_that_rebuilds():
    script = "import torch; torch.__version__ = '2.99.0'; import torch_naive_ops"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    message = run.stderr.splitlines()[-1]
    assert message.startswith("ImportError")
    assert f"built for torch {torch.__version__}, but torch 2.99.0 is installed" in message
    assert "pip install --no-build-isolation" in message
