"""Each operation's graph, put together from a dialect's formulas."""

from collections.abc import Callable
from functools import lru_cache

from samebits.dialects import derived, mxnet
from samebits.dialects.dialect import Gradient
from samebits.formula import (
    F32,
    FLOATS,
    AffineGrid,
    Grid,
    Int,
    Value,
    cast,
    widen,
)
from samebits.formula.graph import Graph
from samebits.formula.primitives import total
from samebits.formula.types import float_type
from samebits.formula.value import Level
from samebits.operations import errors, grids, integer_graphs, observing
from samebits.operations.operation import LEARNABLE, Operation
from samebits.operations.trace import Trace, per_element, per_group


def _calibrate(trace: Trace, x: Value) -> list[Value]:
    return per_group(*grids.parameters(trace.grid_for(x)))


def _quantize(trace: Trace, x: Value) -> list[Value]:
    grid = trace.grid_for(x)
    codes = per_element(derived.quantize(trace.dialect, x, grid))
    return [codes, *(_calibrate(trace, x) if grid.measured else ())]


def _quantize_asym(trace: Trace, data: Value) -> list[Value]:
    if data.type not in FLOATS and data.type.itemsize > 1:
        raise TypeError(f"data must hold floats, int8 or uint8, not {data.type}.")
    x = data if data.type in FLOATS else cast(data, F32)
    grid = trace.grid_for(x)
    ends = grids.as_range(grid) if isinstance(grid, AffineGrid) else grid
    return [derived.quantize(trace.dialect, x, grid), *per_group(*mxnet.scale_and_shift(ends))]


def _dequantize(trace: Trace, q: Value) -> list[Value]:
    real = float_type(trace.operation.option)
    return [per_element(trace.dialect.dequantize(q, trace.grid(real)), real)]


def _fake_quantize(trace: Trace, x: Value) -> list[Value]:
    # In training an overflow must come through as NaN, for the loss scaler to see.
    grid = trace.grid_for(x, refuse_infinite=False)
    observing.let_nan_through(trace)
    return [trace.if_on(per_element(derived.fake_quantize(trace.dialect, x, grid), x.type), x)]


def _fake_quantize_with_mask(trace: Trace, x: Value) -> list[Value]:
    bounded = len(trace.operation.forms) > 1
    grid = trace.grid(x.type, 1) if bounded else trace.grid_for(x, refuse_infinite=False)
    mask = trace.if_on(derived.inside(trace.dialect, x, grid), True)
    return [*_fake_quantize(trace, x), per_element(mask)]


def _pass_back(trace: Trace, dy: Value, mask: Value) -> list[Value]:
    """Has no form, as the mask stands for the grid. The option is the kind that the grid had."""
    grid = Grid(codes=Int(0, 1), real=dy.type, measured=trace.operation.option == "dynamic")
    return [per_element(derived.pass_back(trace.dialect, dy, mask, grid), dy.type)]


def _fake_quantize_grad(trace: Trace, dy: Value, x: Value) -> list[Value]:
    dx, first, second = _gradient(trace, dy if dy.type == x.type else cast(dy, widen(x).type), x)
    observing.let_nan_through(trace)
    sums = (total(t) if t.level == Level.ELEMENT else t for t in (first, second) if t is not None)
    return [
        trace.if_on(per_element(dx, x.type), cast(dy, x.type)),
        *per_group(*(trace.if_on(cast(s, widen(x).type), 0) for s in sums)),
    ]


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


def _extremes(trace: Trace, x: Value) -> list[Value]:
    return list(grids.extremes(x))


def _observe(trace: Trace, x: Value) -> list[Value]:
    grid = grids.blank(trace.operation.forms[0], F32)
    kind, state = trace.operation.option, [*trace.pairs[0], *trace.pairs[1]]
    return per_group(*observing.observe(trace.dialect, grid, kind, x, state, trace.numbers))


_OUTPUTS: dict[str, Callable[..., list[Value]]] = {
    "add": integer_graphs.between_grids,
    "calibrate": _calibrate,
    "dequantize": _dequantize,
    "extremes": _extremes,
    "fake_quantize": _fake_quantize,
    "fake_quantize_grad": _fake_quantize_grad,
    "fake_quantize_with_mask": _fake_quantize_with_mask,
    "observe": _observe,
    "pack": integer_graphs.pack,
    "pass_back": _pass_back,
    "quantize": _quantize,
    "quantize_asym": _quantize_asym,
    "requantize": integer_graphs.between_grids,
    "rescale": integer_graphs.rescale,
    "squared_error": errors.squared_error,
    "unpack": integer_graphs.unpack,
}


@lru_cache(maxsize=4096)
def trace(
    operation: Operation, arguments: tuple[Value, ...], broadcast: str
) -> tuple[Graph, tuple[str, ...]]:
    """The graph, and what to tell the user when each of its checks fails."""
    count = len(operation.tensors)
    state = Trace(operation, arguments[count:], broadcast)
    outputs = _OUTPUTS[operation.name](state, *arguments[:count])
    checks = dict(zip(per_group(*state.checks), state.checks.values(), strict=True))
    return Graph(tuple(outputs), tuple(checks)), tuple(checks.values())
