"""Users' own files of the launchers in `kernels.h`: compiling, checking, timing and training."""

from .compiling import KernelsError
from .ops import Kernels, load

__all__ = ["Kernels", "KernelsError", "load"]
