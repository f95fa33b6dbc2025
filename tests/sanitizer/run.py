"""Runs every kernel under compute-sanitizer: memcheck, racecheck, initcheck and synccheck.

A survey under the profiler finds which kernels each call of `calls.py` launches. Each tool then
runs the smallest call for every kernel, and further ones until the time is up.

Exit status: 0 with no finding, 1 with one, and 2 if the calls that must run did not.
"""

import argparse
import itertools
import json
import math
import os
import random
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WORKER = [sys.executable, str(Path(__file__).with_name("worker.py"))]
MODES = {
    "default": {},
    "portable": {"TNO_PORTABLE": "1"},
    "small GPU": {"TNO_MULTIPROCESSORS": "3"},
}
ONLY_OURS = ["--kernel-name", "kernel_substring=3tno"]
TOOLS = {
    # Without padding, an overrun may land in the next allocation.
    "memcheck": [*ONLY_OURS, "--padding", "4096"],
    "racecheck": [*ONLY_OURS, "--racecheck-num-workers", "4"],
    "initcheck": [],  # It has to see what torch's kernels write.
    "synccheck": ONLY_OURS,
}
MOST_LINES_OF_A_REPORT = 30
MOST_OPTIONAL_COST = 200_000


def find_sanitizer():
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return shutil.which("compute-sanitizer") or shutil.which(f"{home}/bin/compute-sanitizer")


def sanitizer_command(tool):
    common = ["--error-exitcode", "1", "--show-backtrace", "no", "--require-cuda-init", "no"]
    return [find_sanitizer(), "--quiet", "--tool", tool, *common, *TOOLS[tool]]


def environment(mode, **more):
    switches = set().union(*MODES.values())
    inherited = {name: value for name, value in os.environ.items() if name not in switches}
    return {**inherited, **MODES[mode], "OMP_NUM_THREADS": "1", **more}


def survey(mode):
    done = subprocess.run([*WORKER, "survey"], env=environment(mode), stdout=subprocess.PIPE)
    if done.returncode:
        return {"refusal": f"the survey ended with status {done.returncode}"}
    return json.loads(done.stdout.splitlines()[-1])


def plan(launches, costs, always=()):
    """For each mode, the calls that must run and those that may. `launches` is by mode and call."""
    by_size = sorted(range(len(costs)), key=costs.__getitem__)
    required = {mode: [] for mode in launches} | {"default": list(always)}
    reached = set().union(*(launches["default"][call] for call in always))
    for call in by_size:
        for mode in sorted(launches, key=lambda mode: len(required[mode])):
            if not reached.issuperset(launches[mode][call]):
                reached.update(launches[mode][call])
                required[mode].append(call)

    plans = {}
    for mode, kernels_of in launches.items():
        # The kernels take turns, so that the rare ones get as many calls as the common ones.
        queues = {}
        for call in random.Random(mode).sample(by_size, len(by_size)):
            is_new = mode != "portable" or kernels_of[call] != launches["default"][call]
            if is_new and costs[call] <= MOST_OPTIONAL_COST:
                for kernel in kernels_of[call]:
                    queues.setdefault(kernel, []).append(call)
        turns = dict.fromkeys(itertools.chain(*itertools.zip_longest(*queues.values())))
        taken = {None, *required[mode]}
        plans[mode] = required[mode], [call for call in turns if call not in taken]
    return plans


def until(deadline, calls):
    return itertools.takewhile(lambda _: time.monotonic() < deadline, calls)


class Session:
    """One tool in one mode: a worker under the sanitizer, which is handed one call at a time."""

    def __init__(self, tool, mode):
        self.tool, self.mode, self.finished, self.failed = tool, mode, [], False
        self.process = subprocess.Popen(
            [*sanitizer_command(tool), *WORKER, tool],
            # With the cache on, an overrun would land in memory that torch holds.
            env=environment(mode, PYTORCH_NO_CUDA_MEMORY_CACHING="1"),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def _relay_until_done(self, heading):
        """Prints what the worker says until its call is done. False if it ended instead."""
        lines, done = [], False
        while not done and (line := self.process.stdout.readline()):
            done = line.endswith("done\n")
            lines.append(line.removesuffix("done\n"))
        if report := "".join(lines[:MOST_LINES_OF_A_REPORT]).strip():
            self.failed |= "=========" in report
            print(f"{self.tool}, {self.mode}, {heading}:\n{report}", flush=True)
        return done

    def _run_call(self, call, label):
        try:
            os.write(self.process.stdin.fileno(), b"%d\n" % call)
        except BrokenPipeError:
            return False
        return self._relay_until_done(f"in or before {label}")

    def run(self, calls, labels, verbose):
        for call in calls:
            start = time.monotonic()
            if not self._run_call(call, labels[call]):
                self.failed = True
                break
            self.finished.append(call)
            if verbose:
                seconds = time.monotonic() - start
                print(f"{seconds:.3f} s {self.tool}, {self.mode}: {labels[call]}", flush=True)
        self.close()

    def close(self):
        self.process.stdin.close()
        self._relay_until_done("at the end")
        self.process.stdout.close()
        self.failed |= self.process.wait() != 0


def summarise(sessions, kernels, launches):
    missed = set()
    for tool, group in itertools.groupby(sessions, lambda session: session.tool):
        group = list(group)
        ran = [launches[each.mode][call] for each in group for call in each.finished]
        reached = set().union(*ran)
        missed |= set(range(len(kernels))) - reached
        verdict = "FAILED" if any(each.failed for each in group) else "no finding"
        print(f"{tool}: {len(ran)} calls, {len(reached)} of {len(kernels)} kernels, {verdict}")
    if missed:
        print("These kernels did not run under every tool:")
    for kernel in sorted(missed):
        print(" ", re.sub(r"^void |tno::|\(anonymous namespace\)::", "", kernels[kernel]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tools", nargs="*", help=f"any of {', '.join(TOOLS)}; all by default")
    parser.add_argument("--seconds", type=float, default=60, help="when further calls stop")
    parser.add_argument("--limit", type=float, default=math.inf, help="when all calls stop")
    parser.add_argument("--verbose", action="store_true", help="print each call with its time")
    options = parser.parse_args()
    if unknown := set(options.tools) - set(TOOLS):
        parser.error(f"expected tools among {', '.join(TOOLS)}, got {', '.join(unknown)}")
    start = time.monotonic()

    tools = (options.tools or TOOLS) if find_sanitizer() else []
    sessions = [Session(tool, mode) for tool in tools for mode in MODES]
    with ThreadPoolExecutor(len(TOOLS) * len(MODES)) as pool:
        surveys = dict(zip(MODES, pool.map(survey, MODES), strict=True))
        refusals = [each["refusal"] for each in surveys.values() if "refusal" in each]
        if not sessions:
            refusals.append("compute-sanitizer was not found (put it on PATH, or set CUDA_HOME)")
        if refusals:
            list(pool.map(Session.close, sessions))
            print(f"Nothing was checked: {refusals[0]}.", file=sys.stderr)
            return 2

        launches = {mode: each["launches"] for mode, each in surveys.items()}
        labels, costs, always_runs = zip(*surveys["default"]["calls"], strict=True)
        kernels = surveys["default"]["kernels"]
        plans = plan(launches, costs, [call for call, runs in enumerate(always_runs) if runs])
        needed = sum(len(required) for required, _ in plans.values())
        print(
            f"Each tool runs {needed} of {len(labels)} calls, and more if time is left.", flush=True
        )

        def run(session):
            required, optional = plans[session.mode]
            calls = itertools.chain(required, until(start + options.seconds, optional))
            session.run(until(start + options.limit, calls), labels, options.verbose)

        list(pool.map(run, sessions))
    summarise(sessions, kernels, launches)
    if any(session.failed for session in sessions):
        return 1
    return 0 if all(set(plans[each.mode][0]) <= set(each.finished) for each in sessions) else 2


if __name__ == "__main__":
    sys.exit(main())
