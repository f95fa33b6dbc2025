"""What the scripts here record beside their figures."""

import shlex
import sys
from typing import Any

from torch_naive_ops.commands._shared import describe_run


def provenance(device: str) -> dict[str, Any]:
    """The GPU, the versions and the command."""
    return {**describe_run("", device == "cuda"), "command": shlex.join(["python", *sys.argv])}
