"""Timing for benchmarks: GPU time from CUDA graph replays, wall time from a plain loop.

    timers = {"ours": GraphTimer(our_steps), "torch": GraphTimer(torch_steps)}
    microseconds = alternate(timers)

All times are microseconds per step.
"""

import contextlib
import functools
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Protocol

import torch

Step = Callable[[], object]

# Far more than the cache holds, and long enough that the gap between two replays is under 2%.
_CACHES_PER_REPLAY = 8
_MOST_COPIES = 256
_MOST_REPLAYS = 50
_HEAD_START_CYCLES_PER_STEP = 500_000


class Timer(Protocol):
    def sample(self, seconds: float) -> list[float]:
        """Runs for about `seconds` and returns one or more timings."""


def copies_to_outrun_cache(bytes_per_step: int) -> int:
    """How many sets of data a graph must rotate through for none to stay in the L2 cache."""
    cache_bytes: int = torch.cuda.get_device_properties().L2_cache_size
    copies = math.ceil(_CACHES_PER_REPLAY * cache_bytes / max(bytes_per_step, 1))
    return min(max(copies, 2), _MOST_COPIES)


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting an old CUDA graph in the middle of a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class GraphTimer:
    """GPU time: `steps`, each on data of its own, captured one after another in a CUDA graph.

    Each step first runs `warmups` times, which is when it compiles, searches for algorithms and
    creates its state. A backward pass runs on the stream of its forward pass, so a step must hold
    both, and no autograd graph made on another stream may still refer to its parameters.

    What the steps return is kept in `results`, filled by one replay. Otherwise the allocator would
    give every step the same output, and its writes would never leave the cache.
    """

    def __init__(self, steps: Sequence[Step], warmups: int = 1) -> None:
        self._steps = list(steps)  # The graph holds addresses; these hold the tensors.
        stream = _capture_stream(torch.cuda.current_device())
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for step in self._steps * warmups:
                step()
        self._graph = torch.cuda.CUDAGraph()
        with _no_garbage_collection(), torch.cuda.graph(self._graph, stream=stream):
            self.results = [step() for step in self._steps]
        self._replay_seconds = time_once(self._graph.replay)[0] * 1e-6

    def sample(self, seconds: float) -> list[float]:
        replays = min(max(round(seconds / self._replay_seconds), 1), _MOST_REPLAYS)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        # The first replay is not timed: it lets the host get ahead of the GPU.
        for event in events:
            self._graph.replay()
            event.record()
        torch.cuda.synchronize()
        milliseconds = [start.elapsed_time(end) for start, end in itertools.pairwise(events)]
        self._replay_seconds = milliseconds[-1] * 1e-3
        return [elapsed * 1e3 / len(self._steps) for elapsed in milliseconds]


class QueueTimer:
    """GPU time of `steps` that no graph can capture, such as launches on the default stream.

    They queue up behind a kernel that only spins, so the GPU does not wait for the host unless a
    step itself waits for the GPU. Each launch costs about a microsecond more than in a graph.
    """

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = list(steps)
        self._steps[0]()

    def sample(self, seconds: float) -> list[float]:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START_CYCLES_PER_STEP * len(self._steps))
        start.record()
        for step in self._steps:
            step()
        end.record()
        end.synchronize()
        return [start.elapsed_time(end) * 1e3 / len(self._steps)]


class WallTimer:
    """Wall time: a plain Python loop over `step`, until the GPU too has finished."""

    def __init__(self, step: Step, warmups: int = 3) -> None:
        self._step = step
        for _ in range(warmups):
            step()
        self._step_seconds = self._loop(1) * 1e-6

    def _loop(self, calls: int) -> float:
        step = self._step

        def loop() -> None:
            for _ in range(calls):
                step()

        return time_once(loop)[0] / calls

    def sample(self, seconds: float) -> list[float]:
        microseconds = self._loop(math.ceil(seconds / self._step_seconds))
        self._step_seconds = microseconds * 1e-6
        return [microseconds]


def _finish_gpu_work() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_once(step: Step) -> tuple[float, object]:
    """The wall time and result of one call; good for work that takes a millisecond or more."""
    _finish_gpu_work()
    start = time.perf_counter()
    result = step()
    _finish_gpu_work()
    return (time.perf_counter() - start) * 1e6, result


def alternate(
    timers: Mapping[str, Timer], seconds: float = 0.03, rounds: int = 5
) -> dict[str, float]:
    """Each timer's median over about `seconds`. They take turns, so clock drift hits all alike."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            samples[name] += timer.sample(seconds / rounds)
    return {name: statistics.median(times) for name, times in samples.items()}
