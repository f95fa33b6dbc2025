"""Moves an existing model onto our ops, by either of two routes.

`modules` rewrites `torch.nn` layers, and `graphs` rewrites what torch.compile traces. Both describe
what they find as `layers`, and do what `planning` says.
"""

from .compiler import register_compiler
from .explanation import Explanation, explain
from .modules import convert

__all__ = ["Explanation", "convert", "explain"]

register_compiler()
