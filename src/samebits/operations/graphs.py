"""Each operation's graph, put together from a dialect's formulas."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from samebits.dialects import derived
from samebits.dialects.dialect import Dialect, Gradient
from samebits.dialects.registry import REGISTRY, find
from samebits.formula import F32, AffineGrid, Grid, Int, Value, cast, clamp, saturate, widen
from samebits.formula.graph import Graph
from samebits.formula.primitives import repeat, total
from samebits.formula.types import Type, float_type
from samebits.formula.value import Level
from samebits.operations import grids
from samebits.operations.operation import PARAMETER_NAMES, Operation

LEARNABLE = "learnable"


class Trace:
    """One operation's symbolic operands, and the checks that come up while it is traced."""

    def __init__(self, operation: Operation, parameters: Sequence[Value]) -> None:
        self.operation = operation
        self.checks: grids.Checks = {}
        rest = iter(parameters)
        self.pairs = [[next(rest) for _ in PARAMETER_NAMES[form.kind]] for form in operation.forms]
        self.numbers = list(rest)

    @property
    def dialect(self) -> Dialect[Any]:
        return find(self.operation.dialect)

    def given(self, real: Type, index: int = 0) -> Any:
        first, second = self.pairs[index]
        return grids.given(self.operation.forms[index], real, first, second, self.checks)

    def grid(self, real: Type, index: int = 0) -> Any:
        grid = self.given(real, index)
        if self.operation.option == LEARNABLE and isinstance(grid, AffineGrid):
            grid = grids.with_rounded_zero_point(grid)
        return grids.converted(self.dialect, grid, self.checks)

    def grid_for(self, x: Value, *, refuse_infinite: bool = True) -> Any:
        (form,) = self.operation.forms
        if form.kind != "dynamic":
            return self.grid(x.type)
        checks = self.checks if refuse_infinite else {}
        return grids.measured(self.dialect, *grids.extremes(x), grids.blank(form, x.type), checks)


def _per_element(value: Value, type: Type | None = None) -> Value:
    return repeat(value if type is None else cast(value, type), Level.ELEMENT)


def _per_group(*values: Value) -> list[Value]:
    return [repeat(value, Level.GROUP) for value in values]


def _calibrate(trace: Trace, x: Value) -> list[Value]:
    return _per_group(*grids.parameters(trace.grid_for(x)))


def _quantize(trace: Trace, x: Value) -> list[Value]:
    grid = trace.grid_for(x)
    codes = _per_element(derived.quantize(trace.dialect, x, grid))
    return [codes, *(_calibrate(trace, x) if grid.measured else ())]


def _dequantize(trace: Trace, q: Value) -> list[Value]:
    real = float_type(trace.operation.option)
    return [_per_element(trace.dialect.dequantize(q, trace.grid(real)), real)]


def _fake_quantize(trace: Trace, x: Value) -> list[Value]:
    # In training an overflow must come through as NaN, for the loss scaler to see.
    grid = trace.grid_for(x, refuse_infinite=False)
    return [_per_element(derived.fake_quantize(trace.dialect, x, grid), x.type)]


def _fake_quantize_with_mask(trace: Trace, x: Value) -> list[Value]:
    mask = derived.inside(trace.dialect, x, trace.grid_for(x, refuse_infinite=False))
    return [*_fake_quantize(trace, x), _per_element(mask)]


def _pass_back(trace: Trace, dy: Value, mask: Value) -> list[Value]:
    """Has no form, as the mask stands for the grid. The option is the kind that the grid had."""
    grid = Grid(codes=Int(0, 1), real=dy.type, measured=trace.operation.option == "dynamic")
    return [_per_element(derived.pass_back(trace.dialect, dy, mask, grid), dy.type)]


def _fake_quantize_grad(trace: Trace, dy: Value, x: Value) -> list[Value]:
    dx, first, second = _gradient(trace, dy if dy.type == x.type else cast(dy, widen(x).type), x)
    sums = (total(t) if t.level == Level.ELEMENT else t for t in (first, second) if t is not None)
    return [_per_element(dx, x.type), *_per_group(*(cast(s, widen(x).type) for s in sums))]


def _gradient(trace: Trace, dy: Value, x: Value) -> Gradient:
    dialect, grid = trace.dialect, trace.grid_for(x, refuse_infinite=False)
    given = None if grid.measured else trace.given(x.type)
    own_kind = isinstance(given, dialect.grid)
    if trace.operation.option != LEARNABLE:
        gradient = derived.straight_through(dialect, dy, x, grid)
        return gradient if own_kind else Gradient(gradient.dx)
    (factor,) = trace.numbers
    if own_kind and dialect.learnable_gradient:
        return dialect.learnable_gradient(dy, x, given, factor)
    if isinstance(given, AffineGrid):
        learned = grids.with_rounded_zero_point(given)
        return derived.learned_step(dialect, dy, x, grid, learned, factor)
    return derived.learned_range(dialect, dy, x, grid, factor)


def _between_grids(trace: Trace, *tensors: Value) -> list[Value]:
    """add and requantize, which are never derived."""
    name = trace.operation.name
    formula = getattr(trace.dialect, name)
    if formula is None:
        others = ", ".join(key for key, dialect in REGISTRY.items() if getattr(dialect, name))
        raise ValueError(f"the dialect {trace.dialect.name!r} has no {name}. These do: {others}.")
    *sources, grid = (trace.grid(F32, index) for index in range(len(tensors) + 1))
    code = formula(*(item for pair in zip(tensors, sources, strict=True) for item in pair), grid)
    codes = saturate(derived.without_nan(code, grid), grid.codes)
    if trace.numbers:
        low, high = (cast(end, codes.type) for end in trace.numbers)
        codes = clamp(codes, low, high)
    return [_per_element(codes)]


class Signature(NamedTuple):
    call: str  # the function that errors name
    tensors: dict[str, str]  # each one's name, and whether it holds "floats", "codes" or "bits"
    outputs: Callable[..., list[Value]]


SIGNATURES = {
    "calibrate": Signature("calibrate", {"x": "floats"}, _calibrate),
    "quantize": Signature("quantize", {"x": "floats"}, _quantize),
    "dequantize": Signature("dequantize", {"codes": "codes"}, _dequantize),
    "fake_quantize": Signature("fake_quantize", {"x": "floats"}, _fake_quantize),
    "fake_quantize_with_mask": Signature(
        "fake_quantize", {"x": "floats"}, _fake_quantize_with_mask
    ),
    "pass_back": Signature("fake_quantize", {"dy": "floats", "mask": "bits"}, _pass_back),
    "fake_quantize_grad": Signature(
        "fake_quantize_grad", {"dy": "floats", "x": "floats"}, _fake_quantize_grad
    ),
    "add": Signature("add", {"a": "codes", "b": "codes"}, _between_grids),
    "requantize": Signature("requantize", {"codes": "codes"}, _between_grids),
}


@lru_cache(maxsize=4096)
def trace(operation: Operation, arguments: tuple[Value, ...]) -> tuple[Graph, tuple[str, ...]]:
    """The graph, and what to tell the user when each of its checks fails."""
    signature = SIGNATURES[operation.name]
    count = len(signature.tensors)
    state = Trace(operation, arguments[count:])
    outputs = signature.outputs(state, *arguments[:count])
    checks = dict(zip(_per_group(*state.checks), state.checks.values(), strict=True))
    return Graph(tuple(outputs), tuple(checks)), tuple(checks.values())
