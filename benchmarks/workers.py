"""One process for each row of a benchmark: they compile side by side, and use the GPU in turns.

A job is a generator function. It yields None once it is ready, and then its results, which it
works out while all other processes are idle. A job that crashes or hangs loses only its own row.
"""

import faulthandler
import fcntl
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

LONGEST_TURN_SECONDS = 90


class GpuTurn:
    """A lock that a process gives up when it dies, and it dies if it holds the lock too long."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDONLY)

    def take(self, *_: object) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)
        faulthandler.dump_traceback_later(LONGEST_TURN_SECONDS, exit=True)

    def give_up(self, *_: object) -> None:
        faulthandler.cancel_dump_traceback_later()
        fcntl.flock(self._file, fcntl.LOCK_UN)


Job = Callable[[Any, GpuTurn], Iterator[Any]]


def _serve(job: Job, argument: Any, lock_path: str, parent: Connection) -> None:
    turn = GpuTurn(lock_path)
    stages = job(argument, turn)
    next(stages)
    turn.give_up()
    parent.send("ready")
    parent.recv()
    turn.take()
    parent.send(next(stages))
    os._exit(0)  # Tearing down the interpreter would take CPU time from the next row's timing.


def _receive(child: Connection) -> Any:
    try:
        return child.recv()
    except (EOFError, ConnectionError):
        return None


def run_jobs(job: Job, arguments: Sequence[Any], at_once: int) -> Iterator[tuple[Any, Any]]:
    """Yields each argument with its job's results, or with None if its process died."""
    context = multiprocessing.get_context("spawn")
    with tempfile.NamedTemporaryFile() as lock:
        for first in range(0, len(arguments), at_once):
            children = []
            for argument in arguments[first : first + at_once]:
                ours, theirs = context.Pipe()
                details = (job, argument, lock.name, theirs)
                context.Process(target=_serve, args=details, daemon=True).start()
                theirs.close()
                children.append((argument, ours))
            ready = [_receive(child) for _, child in children]
            for (argument, child), is_ready in zip(children, ready, strict=True):
                if is_ready:
                    child.send("go")
                yield argument, _receive(child)
