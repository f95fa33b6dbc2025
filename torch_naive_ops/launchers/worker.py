"""The process that runs users' launchers for `check`: worker.py SOCKET BRIDGE LIBRARY.

It imports neither torch nor this package, so that starting another after a crash is quick. An alarm
ends it if a launcher hangs, which works even when its parent is gone.
"""

import ctypes
import signal
import sys
from multiprocessing.connection import Connection
from typing import Any

_START_SECONDS = 120


class _CudaError(Exception):
    pass


def _cuda(function: Any, *arguments: object) -> None:
    function.restype = ctypes.c_char_p
    if message := function(*arguments):
        raise _CudaError(message.decode())


def _run(
    bridge: ctypes.CDLL,
    launcher: Any,
    arguments: list[tuple[str, float]],
    buffers: dict[int, bytearray],
    seconds: float,
) -> None:
    """Where `buffers` has its index, an argument is an offset into that buffer's device copy."""
    copies = []
    for index, contents in buffers.items():
        host = (ctypes.c_char * len(contents)).from_buffer(contents)
        device, size = ctypes.c_void_p(), ctypes.c_size_t(len(contents))
        _cuda(bridge.tno_allocate, ctypes.byref(device), size)
        _cuda(bridge.tno_copy, device, host, size)
        copies.append((host, device, size))
        kind, offset = arguments[index]
        arguments[index] = (kind, (device.value or 0) + offset)
    _cuda(bridge.tno_synchronize)

    signal.setitimer(signal.ITIMER_REAL, seconds)
    launcher(*(getattr(ctypes, kind)(value) for kind, value in arguments))
    _cuda(bridge.tno_synchronize)
    _cuda(bridge.tno_take_error)
    signal.setitimer(signal.ITIMER_REAL, 0)

    for host, device, size in copies:
        _cuda(bridge.tno_copy, host, device, size)
        _cuda(bridge.tno_free, device)


def _serve(connection: Connection, bridge_path: str, library_path: str) -> None:
    signal.alarm(_START_SECONDS)
    bridge, library = ctypes.CDLL(bridge_path), ctypes.CDLL(library_path)
    _cuda(bridge.tno_free, None)  # Starts CUDA, on time that is not the first launcher's.
    signal.alarm(0)
    connection.send(None)
    while True:
        symbol, arguments, buffers, seconds = connection.recv()
        _run(bridge, library[symbol], arguments, buffers, seconds)
        connection.send(buffers)


def main(socket: str, bridge_path: str, library_path: str) -> None:
    with Connection(int(socket)) as connection:
        try:
            _serve(connection, bridge_path, library_path)
        except EOFError:
            pass
        except (_CudaError, OSError) as error:  # Most of CUDA's errors last as long as the process.
            connection.send(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
