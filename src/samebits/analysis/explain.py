"""One value through several dialects, step by step, and why their results differ."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from samebits.analysis.causes import causes
from samebits.analysis.moving import moves
from samebits.analysis.report import Report, Table, listed, number, plain, skips
from samebits.analysis.steps import Route, Step
from samebits.analysis.subject import Subject, dialect_names, differs, one_group

_COLUMNS = 3


class Parting(NamedTuple):
    """Why a dialect's result is not the first one's, and the steps at which that shows."""

    dialect: str
    first_step: int | None
    own_step: int | None
    reason: str


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    op: str
    inputs: tuple[Any, ...]
    steps: dict[str, list[Step]]
    results: dict[str, Any]
    partings: list[Parting]
    skipped: dict[str, str]

    def parts(self) -> list[str | Table]:
        first = next(iter(self.steps))
        marked = {(first, p.first_step) for p in self.partings} | {
            (p.dialect, p.own_step) for p in self.partings
        }
        columns: dict[str, list[str]] = {}
        for name, steps in self.steps.items():
            columns.setdefault(repr((steps, self.results[name])), []).append(name)
        groups = list(columns.values())
        inputs = " and ".join(f"{number(value)} ({value.dtype})" for value in self.inputs)
        parts: list[str | Table] = [f"{self.op} of {inputs}"]
        parts += (
            self._table(groups[i : i + _COLUMNS], marked) for i in range(0, len(groups), _COLUMNS)
        )
        leaders = {names[0] for names in groups}
        parts += (f"> {parting.reason}" for parting in self.partings if parting.dialect in leaders)
        if len(self.steps) > 1 and not self.partings:
            parts.append(
                f"{listed(list(self.steps))} give the same result, {number(self.results[first])}."
            )
        return [*parts, *skips(self.skipped)]

    def _table(self, groups: list[list[str]], marked: set[tuple[str, int | None]]) -> Table:
        rows: list[Sequence[object]] = []
        for on_value in (False, True):
            cells = (
                [
                    _cell(step, (names[0], index) in marked)
                    for index, step in enumerate(self.steps[names[0]])
                    if step.on_value == on_value
                ]
                for names in groups
            )
            rows += zip_longest(*cells, fillvalue="")
        rows.append([f"  result = {number(self.results[names[0]])}" for names in groups])
        return Table([", ".join(names) for names in groups], rows)

    def to_dict(self) -> dict[str, Any]:
        return dict(plain(vars(self)))


def explain(
    value: Any, params: Any, dialects: Sequence[str] | None = None, op: str = "quantize"
) -> Explanation:
    """Each dialect is set against the first. The default is all that can run."""
    subject = Subject.of("explain", value, params, op)
    if any(tensor.size != 1 for tensor in subject.tensors):
        raise ValueError("explain: value must be one number. For a whole tensor, use compare.")
    if any(np.size(operand) != 1 for grid in subject.grids for operand in grid._values):
        raise ValueError(
            "explain: params must hold one channel's values, those that go with the value."
        )
    tensors = tuple(tensor.reshape(1).repeat(2) for tensor in subject.tensors)
    subject = Subject(subject.op, tensors, tuple(map(one_group, subject.grids)))
    names, skipped = dialect_names("explain", dialects), dict[str, str]()
    if dialects is None:
        list(subject.outcomes(names, skipped))
    results = {name: subject.run(name)[0, ...] for name in names if name not in skipped}
    routes = {name: Route.of(subject, name) for name in results}
    first, *others = results
    partings = [
        _parting(subject, routes[first], routes[name])
        for name in others
        if differs(results[first], results[name])
    ]
    steps = {name: list(route.steps.values()) for name, route in routes.items()}
    inputs = tuple(tensor[0] for tensor in tensors)
    return Explanation(subject.op.name, inputs, steps, results, partings, skipped)


def _cell(step: Step, marked: bool) -> list[str]:
    return [
        f"{'>' if marked else ' '} {step.name} = {step.expression}",
        f"    {number(step.value)}  {step.hex}",
    ]


def _parting(subject: Subject, first: Route, other: Route) -> Parting:
    routes = first, other
    found = list(causes(subject, *routes).values())
    sentences = [cause.sentence for cause in found[:1]]
    sentences += [f"Also, {cause.sentence}" for cause in found[1:]]
    sentences += [f"That decides the tie at {c.tie}." for c in found if c.tie is not None]
    movers = [route.dialect for route in routes if moves(subject.grids[-1], route.dialect)]
    if len(movers) == 1:
        sentences.append(f"{movers[0]} works on a moved grid.")
    mine, theirs = (
        list(route.steps).index(step) if step in route.steps else None
        for route, step in zip(routes, found[0].steps, strict=True)
    )
    return Parting(other.dialect, mine, theirs, " ".join(sentences))
