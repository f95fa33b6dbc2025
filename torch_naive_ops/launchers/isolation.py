"""Runs launchers in a child process, on buffers between guard bands."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .compiling import Build, KernelsError
from .signatures import LAUNCHERS

GUARD_CELLS = 16_384  # On each side. A multiple of 64 keeps cudaMalloc's alignment.
# A NaN, so that reading it shows in the result. It signals, so that adding to it changes its bits.
_GUARD_BITS = 0x7FA5A500
_PRINTED_BYTES_SHOWN = 300


class CrashError(Exception):
    """A launcher raised a CUDA error, ended its process or ran out of time."""


@dataclass(frozen=True)
class Outcome:
    buffers: Mapping[str, Tensor]
    """All of them, as the launcher left them."""
    strays: Mapping[str, list[int]]
    """The offsets outside each buffer that it wrote to."""


def _guarded(values: Tensor, guard_bits: int) -> bytearray:
    contents = bytearray(4 * (values.numel() + 2 * GUARD_CELLS))
    cells = torch.frombuffer(contents, dtype=torch.int32).fill_(guard_bits)
    cells[GUARD_CELLS:-GUARD_CELLS] = values.flatten().view(torch.int32)
    return contents


class Runner:
    """A context manager. After a crash, the next run starts a new child."""

    def __init__(self, build: Build, seconds: float) -> None:
        self.build, self._seconds = build, seconds
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> "Runner":
        self._printed = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._printed.close()

    def _start(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        worker = [sys.executable, "-I", "-S", str(Path(__file__).with_name("worker.py"))]
        with theirs:
            process = subprocess.Popen(
                [*worker, str(theirs.fileno()), self.build.bridge, self.build.path],
                stdin=subprocess.DEVNULL,
                stdout=self._printed,
                stderr=self._printed,
                pass_fds=[theirs.fileno()],
            )
        self._child = process, ours
        try:
            self._ask(None)
        except CrashError as error:
            raise KernelsError(f"the launchers cannot be loaded: {error}") from None

    def _stop(self) -> None:
        if self._child:
            process, connection = self._child
            self._child = None
            process.kill()
            process.wait()
            connection.close()

    def _cause_of_death(self, status: int) -> str:
        if status == -signal.SIGALRM:
            return f"it did not finish in {self._seconds:g} s (--timeout allows more)"
        if status < 0:
            cause = f"it crashed on the host: {signal.strsignal(-status)}"
        else:
            cause = f"it ended the process, with status {status}"
        # Error-checking macros print their message and exit.
        printed = os.pread(
            self._printed.fileno(),
            _PRINTED_BYTES_SHOWN,
            max(self._printed.tell() - _PRINTED_BYTES_SHOWN, 0),
        )
        last_line = printed.decode(errors="replace").strip().rpartition("\n")[2]
        return f"{cause}, after printing {last_line!r}" if last_line else cause

    def _ask(self, request: object) -> Any:
        assert self._child
        process, connection = self._child
        try:
            if request:
                connection.send(request)
            reply = connection.recv()
        except (EOFError, ConnectionError):
            reply = self._cause_of_death(process.wait())
        else:
            reply = f"it raised an error: {reply}" if isinstance(reply, str) else reply
        if isinstance(reply, str):
            self._stop()
            raise CrashError(reply)
        return reply

    def run(
        self, name: str, tensors: Mapping[str, Tensor], numbers: Mapping[str, float]
    ) -> Outcome:
        """Calls a launcher on device copies of `tensors`, which are float32 or int32."""
        if not self._child:
            self._start()
        self._printed.seek(0)
        self._printed.truncate()
        parameters, definition = LAUNCHERS[name].parameters, self.build.definitions[name]
        # Each buffer's guard differs, so that a copy from one to another shows. An index that is
        # read from a guard is 0, and so leads to a wrong value and not to a crash.
        guards = {
            index: 0 if each == "indices" and LAUNCHERS[name].forward else _GUARD_BITS + index
            for index, each in enumerate(parameters)
            if each in tensors
        }
        sent = {index: _guarded(tensors[parameters[index]], bits) for index, bits in guards.items()}
        values = [4 * GUARD_CELLS if each in tensors else numbers[each] for each in parameters]
        reply = self._ask((definition.symbol, definition.arguments(values), sent, self._seconds))

        buffers, strays = {}, {}
        for index, contents in reply.items():
            parameter, cells = parameters[index], torch.frombuffer(contents, dtype=torch.int32)
            inside, before = slice(GUARD_CELLS, -GUARD_CELLS), tensors[parameter]
            buffers[parameter] = cells[inside].view(before.dtype).view(before.shape)
            changed = cells != guards[index]
            changed[inside] = False
            if changed.any():
                strays[parameter] = (changed.nonzero().flatten() - GUARD_CELLS).tolist()
        return Outcome(buffers, strays)
