"""Calls launchers in this process, on torch's tensors and in order with its current stream."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from .compiling import OUR_LIBRARY, Build, KernelsError, inspect


@contextlib.contextmanager
def on_default_stream(device: torch.device) -> Iterator[None]:
    """Makes the default stream, where launchers work, take its turn in the current one."""
    with torch.cuda.device(device):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "launchers use the default stream, which a CUDA graph cannot capture"
            )
        current, default = torch.cuda.current_stream(), torch.cuda.default_stream()
        if current == default:
            yield
            return
        default.wait_stream(current)
        try:
            yield
        finally:
            current.wait_stream(default)


class Library:
    def __init__(self, build: Build) -> None:
        self._definitions = build.definitions
        try:
            library, bridge = ctypes.CDLL(str(build.path)), ctypes.CDLL(str(build.bridge))
        except OSError as error:
            raise KernelsError(f"the launchers cannot be loaded: {error}") from error
        self._functions = {name: library[each.symbol] for name, each in build.definitions.items()}
        self._take_error = bridge.tno_take_error
        self._take_error.restype = ctypes.c_char_p

    def launch(self, name: str, *arguments: Tensor | float) -> None:
        """Takes a launcher that the file lacks from our own library."""
        if name not in self._functions:
            return _our_library().launch(name, *arguments)
        first = arguments[0]
        assert isinstance(first, Tensor)
        values = [each.data_ptr() if isinstance(each, Tensor) else each for each in arguments]
        typed = self._definitions[name].arguments(values)
        with on_default_stream(first.device):
            self._functions[name](*(getattr(ctypes, kind)(value) for kind, value in typed))
            message = self._take_error()
        if message:
            raise RuntimeError(f"{name}: {message.decode()}")


@functools.cache
def _our_library() -> Library:
    if not OUR_LIBRARY.exists():
        raise KernelsError("a launcher is missing, and torch_naive_ops was built without CUDA")
    return Library(inspect(OUR_LIBRARY, OUR_LIBRARY))
