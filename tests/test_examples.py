"""The scripts in examples/ run, and reach what they set out to."""

import runpy
import sys
from pathlib import Path

from PIL import Image

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_the_plate_is_recovered_and_drawn(monkeypatch, tmp_path):
    picture = tmp_path / "plate.png"
    names = run_example(monkeypatch, "recover_plate.py", str(picture))
    assert names["after"] < names["before"] / 2
    with Image.open(picture) as image:
        assert image.width > 2 * image.height


def test_the_classifier_learns_the_spirals(monkeypatch):
    assert run_example(monkeypatch, "classify_spirals.py")["accuracy"] > 0.95
