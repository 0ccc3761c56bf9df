"""Why two dialects give different results for one node of a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from samebits.analysis.models.gaps import Gap
from samebits.analysis.report import number
from samebits.analysis.subject import differs
from samebits.formula.types import Array
from samebits.models.graph import Graph


class Parting(NamedTuple):
    """The first node at which a dialect's results are not the baseline's, in one run."""

    number: int
    node: str
    kind: str
    elements: int
    differing: int
    at: tuple[int, ...]  # the first of them
    results: dict[str, Any]  # there
    reason: str

    def __str__(self) -> str:
        values = " and ".join(f"{number(own)} in {name}" for name, own in self.results.items())
        return (
            f"the first node that parts is node {self.number}, {self.kind} {self.node!r}, in "
            f"{self.differing:,} of {self.elements:,} elements. "
            f"At {list(self.at)} it gives {values}. {self.reason}"
        )


def parting(
    graph: Graph, index: int, mine: Mapping[str, Array], theirs: Mapping[str, Array], *dialects: str
) -> Parting:
    """`mine` has the model's inputs too."""
    node = graph.nodes[index]
    name = next(
        own for own in node.writes if own in theirs and Gap.of(mine[own], theirs[own]).differing
    )
    wrong = differs(mine[name], theirs[name])
    at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
    results = dict(zip(dialects, (mine[name][at], theirs[name][at]), strict=True))
    return Parting(index, node.name, node.kind, wrong.size, int(wrong.sum()), at, results, "")
