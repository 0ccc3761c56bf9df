"""The single change that would make a dialect give some observed outputs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from samebits.analysis.arrays import differs
from samebits.analysis.changes import Change, single_changes
from samebits.analysis.focus import Focus, focus
from samebits.analysis.probes import spread
from samebits.analysis.scales import Scales, rule_of
from samebits.analysis.subject import Subject
from samebits.formats import Int
from samebits.formula.graph import Graph
from samebits.formula.types import F32, Array
from samebits.operators.operator import Gives
from samebits.operators.quantizing import QUANTIZE
from samebits.params import grid_of

_TRIED_FIRST = 16
_FACTORS = (0.5, 2, 0.25, 4)


class Fix(NamedTuple):
    dialect: str
    kind: str
    description: str


def fix(subject: Subject, dialects: list[str], expected: Array) -> Fix | None:
    """Any few outputs fit their own range, so that change comes last."""
    for changes in (_other_steps, _other_codes):
        for dialect in dialects:
            # Nearly every change fails on a few of the outputs that are wrong, which is quick.
            wrong = spread(differs(subject.interpret(dialect), expected), _TRIED_FIRST)
            places = [np.unravel_index(index, expected.shape) for index in wrong]
            few = focus(subject.problem(dialect), subject.operands, places)
            for kind, description, graph in changes(subject, dialect, few, expected):
                if not (
                    differs(few.results(graph.outputs), expected.flat[wrong]).any()
                    or differs(
                        subject.interpret(dialect, few.restored(graph.outputs)), expected
                    ).any()
                ):
                    return Fix(dialect, kind, description)
    return None


def _other_steps(subject: Subject, dialect: str, few: Focus, expected: Array) -> Iterator[Change]:
    return single_changes(Graph(few.plain(subject.problem(dialect).graph.outputs)))


def _other_codes(subject: Subject, dialect: str, few: Focus, expected: Array) -> Iterator[Change]:
    """A narrow range, the whole type's, or what a fused activation leaves."""
    *sources, grid = subject.grids
    if grid is not subject.grid or not isinstance(grid.dtype, Int):
        return
    (first, second), given, whole = grid._values, Int.of(grid.dtype), Int.of(grid.dtype.storage)
    if subject.op.gives is Gives.FLOATS:
        expected = Subject(QUANTIZE, (expected,), (grid,)).interpret(dialect)
    lows = (given.min, given.min + 1, int(expected.min()), given.min - 1, whole.min)
    for low, high in dict.fromkeys(product(lows, (given.max, int(expected.max()), whole.max))):
        if whole.min <= low < high:
            with suppress(ValueError):  # The zero point is not among them.
                codes = Int(low, high, given.storage)
                other = type(grid)(first, second, codes, grid.axis, grid.block_size)
                graph = replace(subject, grids=(*sources, other)).problem(dialect).graph
                graph = Graph(few.plain(graph.outputs))
                yield Change("range of codes", f"use the codes {low}..{high}", graph)


def fix_with_scales(
    subject: Subject, dialects: list[str], expected: Array, observed: Scales | None
) -> Fix | None:
    """Other scales with a dialect's own rounding, or else its own scales with another rounding."""
    measured = {name: subject.measured(name) for name in dialects}
    chosen = {name: Scales.of(own.grid) for name, own in measured.items()}
    if observed:  # No change here touches a tensor's scale.
        dialects = [name for name in dialects if not observed.tensor_differs(chosen[name])]
    tried = [(n, *own) for n in dialects for own in _other_scales(subject, n, chosen, observed)]
    if observed:  # which explains least, and so comes last
        tried += ((name, "take the observed scales", observed.groups) for name in dialects)
    for name, description, scales in tried:
        if not differs(_with_scales(measured[name], scales).interpret(name), expected).any():
            return Fix(name, "choice of scale", description)
    fitting = (name for name in dialects if not (observed and observed.distance(chosen[name])))
    return next(filter(None, (fix(measured[name], [name], expected) for name in fitting)), None)


def _other_scales(
    subject: Subject, dialect: str, chosen: dict[str, Scales], observed: Scales | None
) -> Iterator[tuple[str, Array]]:
    """Each change that fits any scales that were observed, with those that it quantizes by."""
    own = chosen[dialect].groups
    kept_and_used = {
        f"choose the scales as {name} does, which {rule_of(name, subject.grid)}": [other.groups] * 2
        for name, other in chosen.items()
    }
    for factor in _FACTORS:
        kept_and_used[f"multiply each scale by {factor}"] = [own * factor] * 2
        kept_and_used[f"store each scale times {factor}"] = [own * factor, own]
    for description, (kept, used) in kept_and_used.items():
        if differs(kept, own).any() and not (observed and differs(kept, observed.groups).any()):
            yield description, used


def _with_scales(subject: Subject, scales: Array) -> Subject:
    grid = subject.grid
    like, *rest = grid._values
    type = like.dtype if grid.dtype.block_size else F32
    values = (scales.reshape(like.shape).astype(type), *rest)
    return replace(subject, grids=(grid_of(grid._form, values),))
