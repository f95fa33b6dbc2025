"""The examples in the README and the manual run."""

import re
from pathlib import Path

import pytest


def test_the_examples_run_in_order():
    manual = (Path(__file__).parents[1] / "docs" / "ops.md").read_text(encoding="utf-8")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        exec(example, names)
    assert names["weight"].grad.any()
    assert names["optimizer"].state


@pytest.mark.parametrize("page", ["README.md", "docs/convert.md"])
def test_the_conversion_examples_run_and_print_what_is_shown(page, capsys):
    text = (Path(__file__).parents[1] / page).read_text(encoding="utf-8")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    printed = capsys.readouterr().out
    assert "conv_block" in printed
    assert all(shown in printed for shown in re.findall(r"```text\n(.*?)```", text, re.DOTALL))
