"""Puts into one sentence how two routes differ on the way to a step of each."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import TypeAlias, TypeVar

from samebits.analysis.report import listed, number
from samebits.analysis.steps import CONVERSIONS, Route, same_number
from samebits.formula import FLOATS, Value
from samebits.formula.op import Op
from samebits.formula.types import Array
from samebits.formula.value import Level

T = TypeVar("T")
Pair: TypeAlias = tuple[T, T]

_LONGEST_CHAIN = 4  # steps that are told one by one
_LONGEST_EXPRESSION = 120


def contrast(
    routes: Pair[Route],
    ends: Pair[Value],
    starts: Collection[Value] = (),
    notes: Pair[str] = ("", ""),
    outcomes: Sequence[Array] = (),
) -> tuple[str, int]:
    """What each does after the last numbers that they have in common, and in how many steps."""
    chains = _unshared(routes, ends, starts)
    details: list[dict[Value, str]] = [{}, {}]
    told = (
        [v for v in _changing(*side) if v.op not in CONVERSIONS]
        for side in zip(routes, chains, strict=True)
    )
    # The last steps that differ may do so only in their types, or in their parameters' values.
    for a, b in zip(*map(reversed, told), strict=False):
        if a.type != b.type and (a.type in FLOATS or b.type in FLOATS):
            details = [{a: f" in {a.type}"}, {b: f" in {b.type}"}]
        elif a.op == b.op != Op.SHR and routes[0].by(a) != routes[1].by(b):
            details = [{a: f" ({routes[0].by(a)})"}, {b: f" ({routes[1].by(b)})"}]
        if any(details) or a.op != b.op:
            break
    numbers = outcomes or [route.known[end] for route, end in zip(routes, ends, strict=True)]
    order = slice(None, None, 1 if chains[0] else -1)  # "does not" comes last
    clauses = list(map(_doing, routes, chains, details, notes))[order]
    return f"{', where '.join(clauses)}: {_against(*numbers[order])}.", max(map(len, chains))


def _against(a: Array, b: Array) -> str:
    """A float32 and a float64 that differ may have the same shortest decimal."""
    if number(a) == number(b):
        a, b = a.astype(float), b.astype(float)
    return f"{number(a)} against {number(b)}"


def _unshared(
    routes: Pair[Route], ends: Pair[Value], starts: Collection[Value]
) -> list[list[Value]]:
    """Each route's steps to its end, from as late as both can start with the same numbers."""
    numbers = [
        {v: repr(float(route.known[v])) for v in route.same if v.level == Level.ELEMENT}
        for route in routes
    ]
    shared = set(numbers[0].values()) & set(numbers[1].values())
    shared -= {numbers[0].get(ends[0])} & {numbers[1].get(ends[1])}
    while True:
        chains, sources = [], []
        for route, end, own in zip(routes, ends, numbers, strict=True):
            stops = {v for v in route.same if v not in own or not v.args or own[v] in shared}
            chains.append(chain := route.behind(end, {*stops, *starts}))
            read = {end, *(operand for step in chain for operand in route.operands(step))}
            sources.append({own[v] for v in read if v in own and v not in chain})
        if not (lone := (sources[0] ^ sources[1]) & shared):
            return chains
        shared -= lone


def _changing(route: Route, chain: list[Value]) -> list[Value]:
    known = route.known
    return [v for v in chain if not same_number(known[v], known[route.operands(v)[0]])] or chain


def _doing(route: Route, chain: list[Value], details: dict[Value, str], note: str) -> str:
    if not chain:
        return f"{route.dialect} does not"
    told, detail = _changing(route, chain), "".join(details.values())
    if len(told) <= _LONGEST_CHAIN and all(route.operands(b)[0] is a for a, b in pairwise(chain)):
        text = listed([route.action(step) + details.get(step, "") for step in told])
    elif len(expression := route.expression(chain)) <= _LONGEST_EXPRESSION:
        text = f"computes {expression}{detail}"
    else:
        names = (route.steps[step].name for step in (chain[0], chain[-1]))
        text = f"computes its steps {' to '.join(names)}{detail}"
    return f"{route.dialect} {text}{note}"
