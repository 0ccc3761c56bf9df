"""Why two dialects give different results for one value.

A route has four parts: the steps before its rounding, the place of zero on the line that it
rounds on, the rule that it rounds by, and the steps after. The causes are the fewest parts that,
once the two dialects exchange them, make each give the other's result.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np

from samebits.analysis.contrast import Pair, contrast
from samebits.analysis.focus import focus
from samebits.analysis.grids import group_at
from samebits.analysis.report import number
from samebits.analysis.roundings import RULES, Rounding
from samebits.analysis.steps import Route, does, same_number
from samebits.analysis.subject import Subject, zero_code
from samebits.compiler.reference import evaluate
from samebits.formats import Float
from samebits.formula import F32, F64, FLOATS, Value
from samebits.formula.types import U8, Array, Shape
from samebits.formula.value import Level, argument

_PARTS = ("zero", "before", "rule", "after")


class Cause(NamedTuple):
    steps: Pair[Value]  # where it shows in each route
    sentence: str
    tie: float | None = None  # the tie that it turns on, if the sentence leaves that unclear


@dataclass(frozen=True)
class Side:
    route: Route
    rounding: Rounding
    zero_code: int
    zero: int  # what is added before the rounding: the zero point, or else 0

    @staticmethod
    def of(subject: Subject, route: Route, rounding: Rounding, at: Shape = (0,)) -> "Side":
        grid, dialect = group_at(subject.grid, at), route.dialect
        code, zeros = zero_code(grid, dialect), subject.zeros(dialect)
        own = focus(zeros.problem(dialect), zeros.operands, [at])
        known = evaluate([rounding.position, route.result], own.inputs)
        at_zero = known[rounding.position].astype(float).item()
        if route.result.type not in FLOATS:
            at_zero -= known[route.result].item() - code  # zero may not give zero
        # Some runtimes count from the lowest code.
        zero = min((0, code, code - int(grid.dtype.min)), key=lambda place: abs(place - at_zero))
        # A mean may carry the input's zero point along.
        if subject.op.binder and abs(zero - at_zero) >= 1:
            zero = round(at_zero)
        return Side(route, rounding, code, zero)

    @property
    def position(self) -> Array:
        return self.route.value_of(self.rounding.position)

    def rounds(self, position: Array) -> Array:
        narrow = position.dtype == self.rounding.position.type == F32
        value = argument("position", F32 if narrow else F64, Level.ELEMENT)
        rounded = RULES[self.rounding.rule](value)
        return evaluate([rounded], {value: position.astype(value.type)})[rounded]

    def after(self, rounded: Array, zero: int) -> Route:
        """The route that follows from another side's rounded value."""
        step = self.rounding.step
        return self.route.given(step, _moved(rounded, self.zero - zero).astype(step.type))


def _moved(position: Array, by: int) -> Array:
    return np.asarray(position.astype(float) + by) if by else position


def _mixed(own: Side, other: Side, parts: Collection[str]) -> Route:
    """The route of `own` with some parts of `other`. The steps before bring their zero along."""
    before, rule, after = (other if part in parts else own for part in ("before", "rule", "after"))
    zero = other.zero if "zero" in parts else before.zero
    return after.after(rule.rounds(_moved(before.position, zero - before.zero)), zero)


@np.errstate(all="ignore")
def causes(subject: Subject, first: Route, other: Route, at: Shape = (0,)) -> dict[str, Cause]:
    """By part. A route that does not round is one part, the "whole"."""

    def are_exchanged(one: Route, two: Route) -> bool:
        return same_number(one.outcome, other.outcome) and same_number(two.outcome, first.outcome)

    if isinstance(codes := subject.grid.dtype, Float):
        if rule := _float_rule((first, other), codes):
            return {"rule": rule}
    elif first.rounding and other.rounding:
        a = Side.of(subject, first, first.rounding, at)
        b = Side.of(subject, other, other.rounding, at)

        def suffice(parts: Collection[str], one: Route, two: Route) -> bool:
            c, d = replace(a, route=one), replace(b, route=two)
            return are_exchanged(_mixed(c, d, parts), _mixed(d, c, parts))

        for parts in (some for count in (1, 2, 3) for some in combinations(_PARTS, count)):
            if suffice(parts, first, other):
                with_the_rest = partial(suffice, set(parts) - {"before"})
                tell: dict[str, Callable[[Side, Side], Cause | None]] = {
                    "zero": _zero,
                    "before": partial(_before, suffices=with_the_rest),
                    "rule": _rule,
                    "after": _after,
                }
                found = {part: cause for part in parts if (cause := tell[part](a, b))}
                if len(found) == len(parts):
                    return found
    ends = _narrowed(first, other, (first.end, other.end), are_exchanged)
    return {"whole": Cause(ends, contrast((first, other), ends)[0])}


def _float_rule(routes: Pair[Route], codes: Float) -> Cause | None:
    """If they take zeros of other signs, or reach one tie and then take either neighbour."""
    casts = [[v for v in r.same if v.type == codes.storage and v.level] for r in routes]
    if not all(casts):
        return None
    (first, other), a, b = routes, casts[0][-1], casts[1][-1]
    mine, theirs, steps = first.known[a], other.known[b], (first.same[a], other.same[b])
    tie, bits = (float(mine) + float(theirs)) / 2, [int(own.view(U8)) for own in (mine, theirs)]
    if mine == theirs and bits[0] != bits[1]:
        signs = (
            f"{first.dialect} codes it as {number(mine)}, and {other.dialect} as {number(theirs)}"
        )
        return Cause(steps, f"{signs}: only the sign of the zero differs.")
    reached = (any(same_number(own, tie) for own in route.known.values()) for route in routes)
    if abs(bits[0] - bits[1]) != 1 or not all(reached):
        return None
    odd = "toward zero" if min(bits) % 2 else "away from zero"
    rules = [odd if own % 2 else "to even" for own in bits]
    return Cause(
        steps,
        f"{first.dialect} rounds the tie at {tie} {rules[0]}, where {other.dialect} rounds it "
        f"{rules[1]}: {number(mine)} against {number(theirs)}.",
    )


def _narrowed(
    first: Route, other: Route, ends: Pair[Value], suffices: Callable[[Route, Route], bool]
) -> Pair[Value]:
    """Back through steps that the two share, for as long as one operand explains it all."""
    while ends[0].op == ends[1].op:
        for a, b in zip(first.operands(ends[0]), other.operands(ends[1]), strict=True):
            mine, theirs = first.known[a], other.known[b]
            if (
                a.level == b.level == Level.ELEMENT
                and a.type == b.type
                and np.isclose(float(mine), float(theirs), rtol=0.01, atol=1)
                and suffices(first.given(a, theirs), other.given(b, mine))
            ):
                ends = a, b
                break
        else:
            break
    return ends


def _before(a: Side, b: Side, suffices: Callable[[Route, Route], bool]) -> Cause:
    whole = a.route.same[a.rounding.operand], b.route.same[b.rounding.operand]
    ends = _narrowed(a.route, b.route, whole, suffices) if a.zero == b.zero else whole
    zero = max(a.zero, b.zero, key=abs)
    positions = [_moved(side.position, zero - side.zero) for side in (a, b)]
    shown = [a.position, b.position] if same_number(*positions) else positions
    inside = " before it rounds" * (a.zero != b.zero)
    notes = inside * (a.zero == zero), inside * (b.zero == zero)
    sentence, length = contrast(
        (a.route, b.route), ends, notes=notes, outcomes=shown if ends == whole else ()
    )
    is_plain = ends == whole and length == 1
    return Cause(ends, sentence, None if is_plain else _tie_near(*positions))


def _tie_near(*positions: Array) -> float | None:
    tie = float(np.floor(positions[0].astype(float))) + 0.5
    return tie if all(abs(position - tie) < 0.25 for position in positions) else None


def _zero(a: Side, b: Side) -> Cause:
    order = ("before", "after") if abs(a.zero) < abs(b.zero) else ("after", "before")
    outer, inner = sorted((a, b), key=lambda side: abs(side.zero))
    offset = inner.zero - outer.zero
    added = "zero_point" if offset == inner.zero_code else offset
    return Cause(
        (a.rounding.step, b.rounding.step),
        f"{a.route.dialect} {does(a.rounding.rule)} {order[0]} it adds "
        f"{added}, where {b.route.dialect} rounds {order[1]}: "
        f"they round {number(a.position)} and {number(b.position)}.",
        _tie_near(inner.position),
    )


def _rule(a: Side, b: Side) -> Cause:
    outcomes = [
        (a.rounds(position), b.rounds(position))
        for zero in sorted((a.zero, b.zero), key=abs, reverse=True)
        for position in (_moved(side.position, zero - side.zero) for side in (a, b))
    ]
    mine, theirs = next(pair for pair in outcomes if not same_number(*pair))
    return Cause(
        (a.rounding.step, b.rounding.step),
        f"{a.route.dialect} {does(a.rounding.rule)}, where {b.route.dialect} "
        f"{does(b.rounding.rule)}: {number(mine)} against {number(theirs)}.",
    )


def _after(a: Side, b: Side) -> Cause | None:
    """None if one route's types cannot even hold what the other has rounded to."""
    starts, ends = (a.rounding.step, b.rounding.step), (a.route.end, b.route.end)
    for source, start in zip((a, b), starts, strict=True):
        first, other = (side.after(source.route.known[start], source.zero) for side in (a, b))
        if same_number(first.outcome, other.outcome):
            continue
        if first.result.type not in FLOATS and a.zero_code != b.zero_code:
            return Cause(
                ends,
                f"{first.dialect} has zero on the code {a.zero_code}, where {other.dialect} has "
                f"it on {b.zero_code}: {first.outcome} against {other.outcome}.",
            )
        sentence, length = contrast((first, other), (first.end, other.end), starts)
        if length:
            return Cause(ends, sentence)
    return None
