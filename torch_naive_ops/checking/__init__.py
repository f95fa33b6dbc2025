"""Holds the ops to torch in float64: the accuracy rule, and the rows of `check`."""

from .rows import Row, check_op
from .trial import Deviation, Trial, kernel_log, make_tensors

__all__ = ["Deviation", "Row", "Trial", "check_op", "kernel_log", "make_tensors"]
