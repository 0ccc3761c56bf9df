"""Calls an operator's graph builder on symbolic operands."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

from samebits.dialects.dialect import Dialect
from samebits.dialects.grid import AffineGrid, Broadcast, Extremes, Grid
from samebits.dialects.registry import find, having
from samebits.formats import Float, Format, Int
from samebits.formula import Value, cast, widen
from samebits.formula.graph import Graph
from samebits.formula.primitives import repeat
from samebits.formula.types import Type
from samebits.formula.value import Level
from samebits.operators import float_grids, parameters
from samebits.operators.request import Request


class Trace:
    """One request's symbolic parameters, and the checks that come up while it is traced."""

    def __init__(self, request: Request, operands: Sequence[Value], broadcast: Broadcast) -> None:
        self.request, self.attributes, self.broadcast = request, request.attributes, broadcast
        self.checks: parameters.Checks = {}
        rest = iter(operands)
        self.values = [[next(rest) for _ in form.kind.parameters] for form in request.forms]
        self.numbers = list(rest)

    @property
    def dialect(self) -> Dialect:
        forms = self.request.forms
        return find(self.request.dialect, forms[-1].codes if forms else None)

    def given(self, real: Type, index: int = 0, *, learns: bool = False) -> Grid:
        """A grid as the user gave it."""
        form, operator, dialect = self.request.forms[index], self.request.operator, self.dialect
        grid = parameters.blank(form, real).of_kind(form.kind, *self.values[index])
        if isinstance(grid, AffineGrid):
            grid = float_grids.with_own_scale(grid, self.checks)
            signed, divides = operator.call in dialect.signed_scales, index >= len(operator.coded)
            parameters.check_scale(
                form, grid.scale, dialect.name, self.checks, signed=signed, divides=divides
            )
        if not form.is_checked:
            parameters.check_held(grid, self.checks, learns=learns)
        return replace(grid, broadcast=self.broadcast)

    def grid(self, real: Type, index: int = 0, *, learns: bool = False) -> Grid:
        """A given grid in the dialect's own terms."""
        grid = self.given(real, index, learns=learns)
        if isinstance(grid.codes, Float):
            return float_grids.converted(self.dialect, grid)
        if learns and isinstance(grid, AffineGrid):
            grid = parameters.with_rounded_zero_point(grid)
        return parameters.converted(self.dialect, grid, self.checks)

    def grid_for(self, x: Value, *, learns: bool = False, refuse_infinite: bool = True) -> Grid:
        """The first grid, measured if it was not given."""
        form = self.request.forms[0]
        if not (blank := parameters.blank(form, x.type)).measured:
            return self.grid(x.type, learns=learns)
        if isinstance(blank.codes, Float):
            return float_grids.measured(self.dialect, x, blank.of_kind(form.kind, *self.values[0]))
        low, high = map(widen, self.values[0]) if form.kind is Extremes else parameters.extremes(x)
        checks = self.checks if refuse_infinite else {}
        return parameters.measured(self.dialect, low, high, blank, checks)

    def finished(self, outputs: Sequence[Value]) -> tuple[Graph, tuple[str, ...]]:
        """The graph, and what to tell the user when each of its checks fails."""
        checks = dict(zip(per_group(*self.checks), self.checks.values(), strict=True))
        return Graph(tuple(outputs), tuple(checks)), tuple(checks.values())


def check_offered(request: Request, codes: Format) -> None:
    operator = request.operator
    if not (formula := operator.formula):
        return
    if not find(request.dialect, codes).has(formula) and not operator.is_derivable:
        able = [name for name, dialect in having(codes).items() if dialect.has(formula)]
        what = operator.call if isinstance(codes, Int) else f"{operator.call} of {codes}"
        others = f"These do: {', '.join(able)}" if able else "No dialect does"
        raise ValueError(f"the dialect {request.dialect!r} has no {what}. {others}.")


def _trace(
    request: Request, arguments: tuple[Value, ...], broadcast: Broadcast, *facts: object
) -> tuple[Graph, tuple[str, ...]]:
    """`facts` are what a binder tells its graph builder of the shapes."""
    operator, count = request.operator, len(request.operator.tensors)
    for form in request.forms:
        check_offered(request, form.codes)
    trace = Trace(request, arguments[count:], broadcast)
    build = (request.blocks and operator.on_blocks) or operator.graph
    return trace.finished(build(trace, *arguments[:count], *facts))


_remembered = lru_cache(maxsize=4096)(_trace)
traced: Callable[..., tuple[Graph, tuple[str, ...]]] = _remembered
forget_traces = _remembered.cache_clear  # so that the next binding calls the formulas again


def per_element(value: Value, type: Type | None = None) -> Value:
    return repeat(value if type is None else cast(value, type), Level.ELEMENT)


def per_group(*values: Value) -> list[Value]:
    return [repeat(value, Level.GROUP) for value in values]
