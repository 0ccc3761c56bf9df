"""Draws where along the range the dialects disagree."""

from pathlib import Path

import numpy as np

from samebits.analysis.compare import BINS, Comparison
from samebits.files.atomic import replacing

FORMATS = (".png", ".svg", ".pdf")


def check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"{path}: a plot's name must end in one of {', '.join(FORMATS)}.")


def plot(comparison: Comparison, path: Path) -> None:
    """A strip for each group of dialects that differs from the baseline."""
    check_plot_path(path)
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError(
            "A plot needs matplotlib. Install samebits with its 'plot' extra."
        ) from None
    groups = comparison.groups[1:] or comparison.groups
    figure = Figure(figsize=(9, 1.2 + 1.15 * len(groups)), layout="constrained")
    strips = figure.subplots(len(groups), sharex=True, squeeze=False)[:, 0]
    for strip, group in zip(strips, groups, strict=True):
        difference = comparison.differences[group[0]]
        strip.stairs(difference.along_range, np.linspace(0, 100, BINS + 1), fill=True)
        names = ", ".join(name + " (moved grid)" * (name in comparison.moved) for name in group)
        strip.set_title(f"{names}: {difference.count:,}", loc="left", fontsize=9, wrap=True)
        strip.spines[["top", "right"]].set_visible(False)
        strip.locator_params(axis="y", integer=True, nbins=3)
    strips[-1].set(
        xlabel="position in the range, from the lowest code to the highest (%)", xlim=(0, 100)
    )
    figure.suptitle(f"Elements that differ from {comparison.baseline}, of {comparison.size:,}")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
