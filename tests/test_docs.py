"""The examples in the manual of the ops run."""

import re
from pathlib import Path


def test_the_examples_run_in_order():
    manual = (Path(__file__).parents[1] / "docs" / "ops.md").read_text(encoding="utf-8")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names)
    assert names["weight"].grad.any()
    assert names["optimizer"].state
