"""One value through several dialects, step by step, and why their results differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress, zip_longest
from typing import Any, NamedTuple, cast

import numpy as np

from samebits.analysis.arrays import differs, place_of
from samebits.analysis.causes import Cause, causes
from samebits.analysis.contrast import Pair
from samebits.analysis.grids import Grid, one_group
from samebits.analysis.moving import moves
from samebits.analysis.report import Report, Table, listed, number, plain, skips
from samebits.analysis.saturation import loss
from samebits.analysis.scales import Peaks, choice, scale_steps
from samebits.analysis.steps import Route, Step
from samebits.analysis.subject import Subject, dialect_names
from samebits.arguments import index_argument
from samebits.formula.types import Array, Shape
from samebits.formula.value import Level
from samebits.params import Dynamic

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
    at: Shape | None = None  # where the input was more than one value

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
        place = "" if self.at is None else f", at {list(self.at)} of the result"
        parts: list[str | Table] = [self.op + f" of {inputs}" * bool(inputs) + place]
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
    value: Any,
    params: Any,
    dialects: Sequence[str] | None = None,
    op: str = "quantize",
    *,
    at: Sequence[int] | None = None,
    **options: Any,
) -> Explanation:
    """Each dialect is set against the first. The default is all that can run.

    For a layer, `at` is the element of its result: by default, the first at which they differ.
    So it is for a block or a tensor with a `Dynamic`, for which each chooses its own scales.
    """
    subject = Subject.of("explain", value, params, op, **options)
    if isinstance(params, Dynamic) and subject.tensors[0].size > 1:
        subject = replace(subject, grids=(cast(Grid, params),))
    is_whole = subject.op.binder is not None or at is not None or subject.measures
    subject = subject if is_whole else _one_value(subject)
    names, skipped = dialect_names("explain", dialects), dict[str, str]()
    if dialects is None:
        list(subject.outcomes(names, skipped))
    wholes = {name: subject.run(name) for name in names if name not in skipped}
    place = _place(at, list(wholes.values()))
    results = {name: np.asarray(whole[place]) for name, whole in wholes.items()}
    if subject.measures:
        return _with_scales(subject, place, results, skipped)
    routes = {name: Route.of(subject, name, place) for name in results}
    first, *others = results
    partings = [
        _parting(subject, place, routes[first], routes[name])
        for name in others
        if differs(results[first], results[name])
    ]
    steps = {name: list(route.steps.values()) for name, route in routes.items()}
    route = routes[first]
    used = (own for own in subject.problem(first).arguments if own.level == Level.ELEMENT)
    inputs = tuple(route.known[own][()] for own in used if own in route.same)
    return Explanation(
        subject.op.name, inputs, steps, results, partings, skipped, place if is_whole else None
    )


def _with_scales(
    subject: Subject, at: Shape, results: dict[str, Array], skipped: dict[str, str]
) -> Explanation:
    """Each dialect's steps start from the peaks, and go on from the scale that it chose."""
    peaks, (first, *others) = Peaks.of(subject, at), results
    own = {name: subject.measured(name).element(at) for name in results}
    routes = {name: Route.of(own[name], name) for name in results}
    chosen = {name: scale_steps(peaks, own[name].grid) for name in results}
    partings = []
    for name in others:
        start = len(chosen[name])
        if sentence := choice((first, name), (own[first].grid, own[name].grid), peaks):
            partings.append(Parting(name, start - 1, start - 1, sentence))
        elif differs(results[first], results[name]):
            _, *places, sentence = _parting(own[first], (0,), routes[first], routes[name])
            mine, theirs = (None if place is None else start + place for place in places)
            partings.append(Parting(name, mine, theirs, sentence))
    steps = {name: [*chosen[name], *routes[name].steps.values()] for name in results}
    inputs = (subject.tensors[0][at],)
    return Explanation(subject.op.name, inputs, steps, results, partings, skipped, at)


def reason(subject: Subject, at: Shape, first: str, other: str) -> str:
    """Why two dialects differ at one element of the result. Empty if they do not."""
    one, two = (Route.of(subject, dialect, at) for dialect in (first, other))
    return _parting(subject, at, one, two).reason if differs(one.outcome, two.outcome) else ""


def _one_value(subject: Subject) -> Subject:
    if any(tensor.size != 1 for tensor in subject.tensors):
        raise ValueError("explain: value must be one number. For a whole tensor, use compare.")
    if any(np.size(operand) != 1 for grid in subject.grids for operand in grid._values):
        raise ValueError(
            "explain: params must hold one channel's values, those that go with the value."
        )
    tensors = tuple(tensor.reshape(1).repeat(2) for tensor in subject.tensors)
    return replace(subject, tensors=tensors, grids=tuple(map(one_group, subject.grids)))


def _place(given: Sequence[int] | None, results: list[Array]) -> Shape:
    first, shape = results[0], results[0].shape
    if not first.size:
        raise ValueError(f"explain: the result has shape {shape}, so there is nothing to explain.")
    if given is None:
        differing = np.any([differs(first, result) for result in results], axis=0)
        return place_of(differing.argmax(), shape)
    items = given if isinstance(given, tuple | list) else (given,)
    at = [index_argument(item, "explain: at") for item in items]
    if len(at) != len(shape) or not all(-n <= i < n for i, n in zip(at, shape, strict=True)):
        raise ValueError(f"explain: at is {given}, but the result has shape {shape}.")
    return tuple(i % n for i, n in zip(at, shape, strict=True))


def _cell(step: Step, marked: bool) -> list[str]:
    return [
        f"{'>' if marked else ' '} {step.name} = {step.expression}",
        f"    {number(step.value)}  {step.hex}",
    ]


def _parting(subject: Subject, at: Shape, first: Route, other: Route) -> Parting:
    routes = first, other
    found, (one, two) = _saturations(subject, at, routes)
    if differs(one.outcome, two.outcome):
        found += causes(subject, one, two, at).values()
    sentences = [cause.sentence for cause in found[:1]]
    sentences += [f"Also, {cause.sentence}" for cause in found[1:]]
    sentences += [f"That decides the tie at {c.tie}." for c in found if c.tie is not None]
    movers = [route.dialect for route in routes if moves(subject.grid, route.dialect)]
    if len(movers) == 1:
        sentences.append(f"{movers[0]} works on a moved grid.")
    mine, theirs = (
        list(route.steps).index(step) if step in route.steps else None
        for route, step in zip(routes, found[0].steps, strict=True)
    )
    return Parting(other.dialect, mine, theirs, " ".join(sentences))


def _saturations(
    subject: Subject, at: Shape, routes: Pair[Route]
) -> tuple[list[Cause], list[Route]]:
    """Those that change a result, and the routes as they would be with exact sums."""
    losses = [loss(subject, route.dialect, at) for route in routes]
    if losses[0].amount == losses[1].amount:
        return [], list(routes)
    (mine,), (theirs,) = sums = [route.focus.meanings for route in routes]
    exact = [
        route.given(step, route.known[step] + np.array(own.amount).astype(step.type))
        for route, (step,), own in zip(routes, sums, losses, strict=True)
    ]
    changed = (differs(a.outcome, b.outcome) for a, b in zip(routes, exact, strict=True))
    return [Cause((mine, theirs), own.sentence) for own in compress(losses, changed)], exact
