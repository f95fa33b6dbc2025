"""`make sanitize`: its plan, its reports, and that the tools can see our kernels."""

import os
import subprocess
import sys

import pytest
from sanitizer import run

SURVEYED = {"default": [[0], [0, 1], [1], []], "portable": [[0], [0, 2], [1], []]}


def test_the_smallest_call_of_each_kernel_must_run_and_the_others_may():
    plans = run.plan(SURVEYED, costs=[30, 20, 10, 1])
    assert plans["portable"] == ([1], [])
    assert (plans["default"][0], sorted(plans["default"][1])) == ([2], [0, 1])


def test_a_call_for_a_branch_must_run_though_a_smaller_one_has_its_kernels():
    plans = run.plan(SURVEYED, costs=[30, 20, 10, 1], always=[0])
    assert 0 in plans["default"][0]
    assert 0 not in plans["default"][1]


@pytest.mark.parametrize(
    ("worker", "finished", "failed"),
    [
        ("print('done')", [0, 1], False),
        ("print('========= Invalid __global__ read\\ndone')", [0, 1], True),
        ("sys.exit(0)", [], True),
    ],
    ids=["clean", "finding", "early end"],
)
def test_a_finding_or_an_early_end_fails(monkeypatch, worker, finished, failed):
    script = f"import sys\nfor line in sys.stdin: {worker}"
    monkeypatch.setattr(run, "sanitizer_command", lambda _: [sys.executable, "-uc", script])
    session = run.Session("memcheck", "default")
    session.run([0, 1], "ab", verbose=False)
    assert (session.finished, session.failed) == (finished, failed)


@pytest.mark.parametrize(
    ("option", "summary", "missed"),
    [
        ("--seconds", "2 calls, 3 of 4", ["d()"]),
        ("--limit", "0 calls, 0 of 4", ["a()", "b()", "c()", "d()"]),
    ],
)
def test_the_summary_names_the_kernels_that_did_not_run(
    monkeypatch, capsys, option, summary, missed
):
    found = {
        "kernels": [f"void tno::{name}()" for name in "abcd"],
        "calls": [["call", 1, False]] * 2,
    }
    worker = [sys.executable, "-uc", "import sys\nfor line in sys.stdin: print('done')"]
    monkeypatch.setattr(run, "survey", lambda _: found | {"launches": [[0, 1], [2]]})
    monkeypatch.setattr(run, "find_sanitizer", lambda: "found")
    monkeypatch.setattr(run, "sanitizer_command", lambda _: worker)
    monkeypatch.setattr(sys, "argv", ["run.py", option, "0"])
    assert run.main() == (2 if option == "--limit" else 0)
    printed = capsys.readouterr().out
    assert all(f"{tool}: {summary} kernels, no finding" in printed for tool in run.TOOLS)
    assert printed.split("every tool:")[1].split() == missed


def test_without_a_gpu_it_says_so_and_fails():
    command = [sys.executable, run.__file__, "memcheck"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 2
    assert "Nothing was checked: no GPU was found" in done.stderr


@pytest.mark.parametrize(
    ("tool", "fault", "report"),
    [
        ("memcheck", "x.untyped_storage().resize_(4 * 1000)", "Invalid __global__ read"),
        ("initcheck", "pass", "Uninitialized __global__ memory read"),
    ],
)
def test_a_planted_fault_is_found(cuda, tool, fault, report):
    if not run.find_sanitizer():
        pytest.skip("needs compute-sanitizer")
    script = f"""
import torch, torch_naive_ops as tno
x = torch.empty(1001, device="cuda")
{fault}
tno.relu(x)
torch.cuda.synchronize()
"""
    done = subprocess.run(
        [*run.sanitizer_command(tool), sys.executable, "-c", script],
        env=run.environment("default", PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert report in done.stdout
