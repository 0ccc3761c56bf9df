"""Draws where along the range the dialects disagree."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from samebits.analysis.compare import Comparison
from samebits.analysis.subject import operator_of
from samebits.files.atomic import replacing
from samebits.operators.operator import Gives

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")


def check_plot_path(path: Path, *, overwrite: bool) -> None:
    """So that no long comparison is made in vain."""
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists. Name another output, or replace it with --overwrite.")
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path}: a plot's name must end in one of {', '.join(FORMATS)}.")


@contextmanager
def drawing(path: Path, size: tuple[float, float], *, overwrite: bool) -> Iterator["Figure"]:
    """A figure, which is saved when the block ends."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError(
            "A plot needs matplotlib. Install samebits with its 'plot' extra."
        ) from None
    yield (figure := Figure(figsize=size, layout="constrained"))
    with replacing(path, overwrite=overwrite) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def plot(comparison: Comparison, path: Path, *, overwrite: bool = False) -> None:
    """A strip for each group of dialects that differs from the baseline."""
    groups = comparison.groups[1:] or comparison.groups
    with drawing(path, (9, 1.2 + 1.3 * len(groups)), overwrite=overwrite) as figure:
        _draw(figure, comparison, groups)


def _draw(figure: "Figure", comparison: Comparison, groups: list[list[str]]) -> None:
    gives = "code" if operator_of("compare", comparison.op).gives is Gives.CODES else "value"
    label, (span, *others) = f"{gives} in {comparison.baseline}", comparison.spans
    if others:
        label, span = f"{label}, from the lowest of its tensor's grid to the highest (%)", (0, 100)
    strips = figure.subplots(len(groups), squeeze=False)[:, 0]
    for strip, group in zip(strips, groups, strict=True):
        difference = comparison.differences[group[0]]
        counts = difference.along_range
        strip.stairs(counts, np.linspace(*span, len(counts) + 1), fill=True)
        names = ", ".join(name + " (moved grid)" * (name in comparison.moved) for name in group)
        strip.set_title(f"{names}: {difference.count:,}", loc="left", fontsize=9, wrap=True)
        strip.set(xlim=span, ylim=(0, max(counts.max(), 1) * 1.05), ylabel="elements")
        strip.spines[["top", "right"]].set_visible(False)
        strip.locator_params(axis="y", integer=True, nbins=3)
    strips[-1].set_xlabel(label)
    figure.suptitle(f"Elements that differ from {comparison.baseline}, of {comparison.size:,}")
