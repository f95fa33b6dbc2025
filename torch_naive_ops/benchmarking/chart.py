"""A chart of each case's speed-up over its best peer."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from ..commands._files import replacing
from .measure import Result

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes())


def draw(results: Sequence[Result], caption: str, path: Path) -> None:
    """One line for each shape and pass, with a bar for each of its precisions."""
    lines: dict[str, dict[str, float]] = {}
    for result in results:
        if result.speedup:
            precision = result.case.precision.name
            label = result.case.name.replace(f" {precision}", "", 1)
            lines.setdefault(label, {})[precision] = result.speedup

    figure = Figure(figsize=(10, 1.8 + 0.36 * len(lines)), layout="constrained")
    axes = figure.subplots()
    colours: dict[str, str] = {}
    for line, speedups in enumerate(lines.values()):
        height = 0.8 / len(speedups)
        for place, (precision, speedup) in enumerate(speedups.items()):
            legend_entry = None if precision in colours else precision
            colour = colours.setdefault(precision, f"C{len(colours)}")
            middle = line - 0.4 + (place + 0.5) * height
            bar = axes.barh(middle, speedup, height, color=colour, label=legend_entry)
            axes.bar_label(bar, fmt="%.2fx", fontsize=7, padding=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(lines)), list(lines), fontsize=8)
    axes.set_ylim(max(len(lines), 1) - 0.5, -0.5)
    axes.set_xlabel("speed-up over the fastest peer (1 is a tie)")
    axes.spines[["top", "right"]].set_visible(False)
    if colours:
        axes.legend(loc="lower right")
    figure.suptitle(textwrap.fill(caption, 120), fontsize=9, parse_math=False)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=130)
