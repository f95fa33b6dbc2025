"""The tuned kernels, compiled for the CPU against tests/emulator."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from drawn_cases import draw_convolution, draw_matmul, drawn
from torch.utils.cpp_extension import CUDA_HOME

EMULATOR = Path(__file__).parent / "emulator"
BUILD = Path(__file__).parents[1] / "build" / "emulator"

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the emulator needs Linux"),
    pytest.mark.skipif(
        CUDA_HOME is None or not Path(CUDA_HOME, "include", "cuda_fp16.h").exists(),
        reason="the emulator needs the CUDA Toolkit's headers",
    ),
]


def each_case_in(name):
    lines = (EMULATOR / name).read_text().splitlines()
    return pytest.mark.parametrize("case", [line for line in lines if line and line[0] != "#"])


def run(*command, timeout=300):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=timeout
    )


def run_drawn(program, cases, folder):
    """Returns the families of kernels that ran."""
    (folder / "cases.txt").write_text("\n".join(cases))
    result = run(program, folder / "cases.txt")
    failures = [line for line in result.stdout.splitlines() if not line.startswith("ok")]
    assert result.returncode == 0, "\n".join(failures)
    return set(re.findall(r"\[(\w+)\]$", result.stdout, re.MULTILINE))


def build(program):
    jobs = os.environ.get("MAX_JOBS", os.cpu_count())
    made = run("make", "-sC", EMULATOR, f"-j{jobs}", f"CUDA_HOME={CUDA_HOME}", program, timeout=900)
    assert made.returncode == 0, made.stdout
    return BUILD / program


@pytest.fixture(scope="module")
def conv_cases():
    return build("conv_cases")


@pytest.fixture(scope="module")
def matmul_cases():
    return build("matmul_cases")


@pytest.fixture(scope="module")
def self_test():
    return build("self_test")


@each_case_in("cases.txt")
def test_convolution_equals_the_reference(conv_cases, case):
    result = run(conv_cases, case)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    "case", ["in=648 out=64 size=8 sms=8 gradients=none", "in=16 out=704 size=7 sms=6 gradients=i"]
)
def test_blocks_share_the_deep_sums_of_a_few_wide_tiles(conv_cases, monkeypatch, case):
    monkeypatch.setenv("LIST_LAUNCHES", "1")
    result = run(conv_cases, f"family=wide {case}")
    assert result.returncode == 0, result.stdout
    parts = re.findall(r"^\d+x(\d+)x1 blocks of .*convolve_tiles", result.stdout, re.MULTILINE)
    assert int(parts[-1]) > 1


def test_drawn_convolutions_equal_the_reference_on_any_gpu(conv_cases, tmp_path):
    families = run_drawn(conv_cases, drawn(draw_convolution, 200), tmp_path)
    assert families == {
        "depthwise",
        "narrow",
        "pointwise",
        "portable",
        "thin_input",
        "thin_output",
        "wide",
    }


def test_drawn_products_equal_the_reference_on_any_gpu(matmul_cases, tmp_path):
    families = run_drawn(matmul_cases, drawn(draw_matmul, 200), tmp_path)
    assert families == {"outer", "portable", "small", "tiles", "vector"}


@pytest.mark.parametrize(
    ("op", "everywhere", "from_ampere", "on_hopper"),
    [
        ("conv", "depthwise", "narrow pointwise portable thin_input thin_output", "wide"),
        ("matmul", "outer small vector", "portable", "tiles"),
        ("softmax", "tuned", "", ""),
        ("heat", "resident tuned", "", ""),
    ],
)
def test_launches_fit_the_limits_of_each_gpu(op, everywhere, from_ampere, on_hopper):
    result = run(build("fit_cases"), op)
    assert result.returncode == 0, result.stdout
    chosen = dict(line.split(": ") for line in result.stdout.splitlines())
    assert len(chosen) == 8
    for card, families in chosen.items():
        expected = [everywhere, from_ampere * (card != "T4"), on_hopper * ("H" in card)]
        assert families.split() == sorted(" ".join(expected).split()), card


def test_heat_kernels_give_the_formulas_bits():
    result = run(build("heat_cases"))
    assert (result.returncode, result.stdout) == (0, "")


def test_streaming_kernels_give_the_bytes_of_plain_loops():
    result = run(build("streaming_cases"))
    assert (result.returncode, result.stdout) == (0, "")


def test_softmax_kernels_equal_the_formula():
    result = run(build("softmax_cases"))
    assert (result.returncode, result.stdout) == (0, "")


@each_case_in("matmul_cases.txt")
def test_matmul_equals_the_reference(matmul_cases, case):
    result = run(matmul_cases, case)
    assert result.returncode == 0, result.stdout


def test_emulator_runs_a_right_kernel(self_test):
    result = run(self_test)
    assert (result.returncode, result.stdout) == (0, "right\n")


@pytest.mark.parametrize(
    ("mistake", "symptom"),
    [
        ("no_await", "before await_previous_kernel()"),
        ("too_much_shared", "cannot launch"),
        ("shared_overrun", "illegal access"),
        ("misaligned_box", "multiple of 16 bytes"),
        ("wrong_byte_count", "threads 0 to 127 wait on the mbarrier"),
        ("wrong_parity", "loads in flight"),
        ("wrong_swizzle", "wrong product"),
        ("operand_overwritten", "wrong product"),
        ("no_wgmma_wait", "without waiting for a wgmma"),
        ("no_proxy_fence", "wrong product"),
        ("no_named_barrier", "wrong product"),
        ("no_store_wait", "stores to read shared memory"),
        ("no_copy_wait", "wrong product"),
        ("no_syncthreads", "wrong product"),
    ],
)
def test_emulator_catches_a_mistake(self_test, mistake, symptom):
    result = run(self_test, mistake)
    assert result.returncode == 1
    assert symptom in result.stdout
