"""How far apart two results of a model are."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from samebits.analysis.arrays import differs
from samebits.formula.types import Array
from samebits.models.graph import Graph


class Gap(NamedTuple):
    elements: int = 0
    differing: int = 0
    largest: float = 0  # in codes, or in the units of floats
    samples: int = 0  # the rows of scores, if the tensor could be a classifier's
    top_changes: int = 0

    @staticmethod
    def of(a: Array, b: Array) -> "Gap":
        if a.shape != b.shape or a.dtype != b.dtype:
            return Gap(a.size, a.size, np.inf)
        wrong = differs(a, b)
        with np.errstate(invalid="ignore"):
            distances = np.nan_to_num(
                abs(a[wrong].astype(float) - b[wrong].astype(float)), nan=np.inf, posinf=np.inf
            )
        gap = Gap(a.size, len(distances), float(distances.max(initial=0)))
        classes = [length for length in a.shape[1:] or a.shape if length != 1]
        if len(classes) != 1 or not a.size:
            return gap
        mine, theirs = (own.reshape(-1, *classes).argmax(axis=1) for own in (a, b))
        return gap._replace(samples=len(mine), top_changes=int((mine != theirs).sum()))

    def joined(self, other: "Gap") -> "Gap":
        sums = Gap(*map(sum, zip(self, other, strict=True)))  # type: ignore[arg-type]
        return sums._replace(largest=max(self.largest, other.largest))


class Gaps(dict[str, Gap]):
    """By tensor, over all the runs so far."""

    def include(self, mine: Mapping[str, Array], theirs: Mapping[str, Array]) -> None:
        for name in filter(theirs.__contains__, mine):
            self[name] = self.get(name, Gap()).joined(Gap.of(mine[name], theirs[name]))

    @property
    def differing(self) -> int:
        return sum(gap.differing for gap in self.values())

    @property
    def elements(self) -> int:
        return sum(gap.elements for gap in self.values())

    def only(self, names: Mapping[str, object]) -> "Gaps":
        return Gaps({name: self[name] for name in names if name in self})

    def in_words(self) -> str:
        """Of a model's outputs."""
        if not self.differing:
            return f"none of the {self.elements:,} outputs differ"
        return "; ".join(
            f"in {name!r}, " * (len(self) > 1) + _in_words(gap) for name, gap in self.items()
        )


def _in_words(gap: Gap) -> str:
    text = f"{gap.differing:,} of {gap.elements:,} outputs differ"
    if gap.differing:
        text += f", by up to {gap.largest:.6g}"
    if gap.differing and gap.samples:
        text += (
            f", and the top class changes in {gap.top_changes:,} of {gap.samples:,} sample"
            + "s" * (gap.samples > 1)
        )
    return text


def first_difference(
    graph: Graph, mine: Mapping[str, Array], theirs: Mapping[str, Array]
) -> int | None:
    """The index of the first node whose results are not the same."""
    both = (name for name in graph.makers if name in mine and name in theirs)
    return next((graph.makers[n] for n in both if Gap.of(mine[n], theirs[n]).differing), None)
