"""Draws how the differences between dialects grow through a model's layers."""

from pathlib import Path

from samebits.analysis.models.compare import ModelComparison
from samebits.analysis.plot import drawing

_NAMED = 70  # nodes whose kinds fit under the axis
_MARKERS = "os^Dv"


def plot_model(comparison: ModelComparison, path: Path, *, overwrite: bool = False) -> None:
    graph, groups = comparison.model.graph, comparison.groups[1:] or comparison.groups
    names = graph.computed
    # The difference between floats is in other units, so it has no place beside that of codes.
    coded = {port.name for node in graph.nodes for port in node.outputs if port.coding}
    with drawing(path, (min(max(len(names) / 6, 8), 13), 6.5), overwrite=overwrite) as figure:
        shares, sizes = figure.subplots(2, sharex=True)
        for index, group in enumerate(groups):
            tensors = comparison.differences[group[0]].tensors
            style = {
                "marker": _MARKERS[index % len(_MARKERS)],
                "markersize": 5,
                "fillstyle": "none",
            }
            style |= {"linewidth": 1.2, "linestyle": ("-", "--", "-.", ":")[index % 4]}
            percents = [100 * tensors[n].differing / max(tensors[n].elements, 1) for n in names]
            largest = [tensors[name].largest if name in coded else float("nan") for name in names]
            shares.plot(percents, label=", ".join(group), clip_on=False, **style)
            sizes.plot(largest, clip_on=False, **style)
        for axes, label in (
            (shares, "elements that differ (%)"),
            (sizes, "largest difference (codes)"),
        ):
            axes.set(ylabel=label, ylim=(0, max(axes.get_ylim()[1], 1)))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.3)
        sizes.locator_params(integer=True)
        sizes.set_xlabel("tensors, in the model's order")
        if len(names) <= _NAMED:
            places = (graph.makers[name] for name in names)
            kinds = [f"{graph.nodes[at].short_kind} {at}" for at in places]
            sizes.set_xticks(range(len(names)), kinds, rotation=90, fontsize=7)
            sizes.set_xlabel("node")
        figure.legend(loc="outside lower left", frameon=False, fontsize=9)
        title = f"{comparison.model.path.name}: differences from {comparison.baseline}"
        figure.suptitle(title, parse_math=False)
