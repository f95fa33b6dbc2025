"""The commands of `torch-naive-ops`.

Each module offers `add_arguments(parser)` and `run(args)`, which returns the exit status.
"""


class UsageError(Exception):
    """Bad usage or input: the message is printed with no traceback, and the exit status is 2."""
