"""Fixtures for all tests. A test that needs a GPU takes `cuda`, or is marked `gpu`."""

import hashlib
from pathlib import Path

import pytest
import torch

from torch_naive_ops._extension import _C
from torch_naive_ops.checking.rows import poisoned_allocations


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA GPU; skipped without one")
    # torch.compile's cache on disk would replay what it traced through an earlier build.
    torch.compiler.config.cache_key_tag = hashlib.sha256(Path(_C.__file__).read_bytes()).hexdigest()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and this machine has none"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu)])
def cuda(request):
    return request.param


@pytest.fixture
def hopper(cuda):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the wide kernels need a Hopper GPU")
    return torch.device(cuda)


@pytest.fixture(autouse=True)
def _seeded_and_poisoned():
    """Our outputs and workspaces start as NaN, so a cell that no kernel writes cannot pass."""
    torch.manual_seed(0)
    with poisoned_allocations():
        yield
