"""Each operation's graph, put together from a dialect's formulas."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import numpy as np

from samebits.dialects import derived, mxnet
from samebits.dialects.common import exact_float, within_codes
from samebits.dialects.dialect import Dialect, Gradient
from samebits.dialects.fixed_point import ROUNDINGS, FixedPoint
from samebits.dialects.registry import REGISTRY, find
from samebits.formula import (
    F32,
    FLOATS,
    AffineGrid,
    Grid,
    Int,
    Value,
    cast,
    clamp,
    saturate,
    where,
    widen,
)
from samebits.formula.graph import Graph
from samebits.formula.primitives import highest, i32, lowest, repeat, total
from samebits.formula.types import BOOL, INTEGERS, U2, U4, U8, Type, float_type
from samebits.formula.value import Level
from samebits.operations import grids, observing
from samebits.operations.operation import PARAMETER_NAMES, Operation

LEARNABLE = "learnable"


class Trace:
    """One operation's symbolic operands, and the checks that come up while it is traced."""

    def __init__(self, operation: Operation, parameters: Sequence[Value], broadcast: str) -> None:
        self.operation, self.broadcast = operation, broadcast
        self.checks: grids.Checks = {}
        rest = iter(parameters)
        self.pairs = [[next(rest) for _ in PARAMETER_NAMES[form.kind]] for form in operation.forms]
        self.numbers = list(rest)
        self.switch = cast(self.numbers.pop(), BOOL) if operation.switched else None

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
        form = self.operation.forms[0]
        if form.kind not in ("dynamic", "observed"):
            return self.grid(x.type)
        low, high = map(widen, self.pairs[0]) if self.pairs[0] else grids.extremes(x)
        checks = self.checks if refuse_infinite else {}
        return grids.measured(self.dialect, low, high, grids.blank(form, x.type), checks)

    def if_on(self, value: Value, otherwise: Value | float) -> Value:
        return value if self.switch is None else where(self.switch, value, otherwise)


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


def _quantize_asym(trace: Trace, data: Value) -> list[Value]:
    if data.type not in FLOATS and data.type.itemsize > 1:
        raise TypeError(f"data must hold floats, int8 or uint8, not {data.type}.")
    x = data if data.type in FLOATS else cast(data, F32)
    grid = trace.grid_for(x)
    ends = grids.as_range(grid) if isinstance(grid, AffineGrid) else grid
    return [derived.quantize(trace.dialect, x, grid), *_per_group(*mxnet.scale_and_shift(ends))]


def _dequantize(trace: Trace, q: Value) -> list[Value]:
    real = float_type(trace.operation.option)
    return [_per_element(trace.dialect.dequantize(q, trace.grid(real)), real)]


def _fake_quantize(trace: Trace, x: Value) -> list[Value]:
    # In training an overflow must come through as NaN, for the loss scaler to see.
    grid = trace.grid_for(x, refuse_infinite=False)
    return [trace.if_on(_per_element(derived.fake_quantize(trace.dialect, x, grid), x.type), x)]


def _fake_quantize_with_mask(trace: Trace, x: Value) -> list[Value]:
    bounded = len(trace.operation.forms) > 1
    grid = trace.grid(x.type, 1) if bounded else trace.grid_for(x, refuse_infinite=False)
    mask = trace.if_on(derived.inside(trace.dialect, x, grid), True)
    return [*_fake_quantize(trace, x), _per_element(mask)]


def _pass_back(trace: Trace, dy: Value, mask: Value) -> list[Value]:
    """Has no form, as the mask stands for the grid. The option is the kind that the grid had."""
    grid = Grid(codes=Int(0, 1), real=dy.type, measured=trace.operation.option == "dynamic")
    return [_per_element(derived.pass_back(trace.dialect, dy, mask, grid), dy.type)]


def _fake_quantize_grad(trace: Trace, dy: Value, x: Value) -> list[Value]:
    dx, first, second = _gradient(trace, dy if dy.type == x.type else cast(dy, widen(x).type), x)
    sums = (total(t) if t.level == Level.ELEMENT else t for t in (first, second) if t is not None)
    return [
        trace.if_on(_per_element(dx, x.type), cast(dy, x.type)),
        *_per_group(*(trace.if_on(cast(s, widen(x).type), 0) for s in sums)),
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


def _between_grids(trace: Trace, *tensors: Value) -> list[Value]:
    """add and requantize, which are never derived."""
    name = trace.operation.name
    formula = getattr(trace.dialect, name)
    if formula is None:
        others = ", ".join(key for key, dialect in REGISTRY.items() if getattr(dialect, name))
        raise ValueError(f"the dialect {trace.dialect.name!r} has no {name}. These do: {others}.")
    *sources, grid = (trace.grid(F32, index) for index in range(len(tensors) + 1))
    grid = replace(grid, broadcast=trace.broadcast)
    code = formula(*(item for pair in zip(tensors, sources, strict=True) for item in pair), grid)
    codes = saturate(derived.without_nan(code, grid), grid.codes)
    if trace.numbers:
        low, high = (cast(end, codes.type) for end in trace.numbers)
        codes = clamp(codes, low, high)
    # The option names a type to wrap the codes into, as ExecuTorch's kernel does last.
    return [_per_element(codes, np.dtype(trace.operation.option or codes.type))]


def _rescale(trace: Trace, acc: Value) -> list[Value]:
    (form,), ((multiplier, shift),) = trace.operation.forms, trace.pairs
    if not {multiplier.type, shift.type} <= set(INTEGERS):
        raise TypeError("multiplier and shift must be integers. Use quantize_multiplier.")
    trace.checks[within_codes(multiplier, form.codes)] = "multiplier must fit in int32"
    trace.checks[within_codes(shift, Int(-31, 31))] = "shift must be from -31 to 31"
    if not Int.of(acc.type).bits + (acc.type.kind == "u") <= 32:
        trace.checks[_all_within(acc, form.codes)] = "acc must fit in int32"
    result = ROUNDINGS[trace.operation.option](i32(acc), FixedPoint(i32(multiplier), i32(shift)))
    return [saturate(result, form.codes)]


def _all_within(q: Value, codes: Int) -> Value:
    wide = cast(q, exact_float(codes))
    return (lowest(wide) >= codes.min) & (highest(wide) <= codes.max)


def _pack(trace: Trace, q: Value) -> list[Value]:
    unsigned, signed = Int.of(trace.operation.option), Int.of(trace.operation.option[1:])
    # Eight-bit arrays say which kind they hold. Wider ones, such as lists, may hold either.
    kinds = [signed if q.type.kind == "i" else unsigned] + [unsigned] * (q.type.itemsize > 1)
    fits = reduce(operator.or_, (_all_within(q, kind) for kind in kinds))
    trace.checks[fits] = f"codes must all be {' or all be '.join(map(str, dict.fromkeys(kinds)))}"
    return [cast(cast(q, U8) & unsigned.max, U4 if unsigned.bits == 4 else U2)]


def _unpack(trace: Trace, data: Value) -> list[Value]:
    codes = Int.of(trace.operation.option)
    return [(cast(cast(data, U8), codes.storage) ^ -codes.min) + codes.min]


def _extremes(trace: Trace, x: Value) -> list[Value]:
    return list(grids.extremes(x))


def _observe(trace: Trace, x: Value) -> list[Value]:
    grid = grids.blank(trace.operation.forms[0], F32)
    averages, state = (
        trace.operation.option == observing.AVERAGE,
        [*trace.pairs[0], *trace.pairs[1]],
    )
    return _per_group(*observing.observe(trace.dialect, grid, averages, x, state, trace.numbers))


_OUTPUTS: dict[str, Callable[..., list[Value]]] = {
    "add": _between_grids,
    "calibrate": _calibrate,
    "dequantize": _dequantize,
    "extremes": _extremes,
    "fake_quantize": _fake_quantize,
    "fake_quantize_grad": _fake_quantize_grad,
    "fake_quantize_with_mask": _fake_quantize_with_mask,
    "observe": _observe,
    "pack": _pack,
    "pass_back": _pass_back,
    "quantize": _quantize,
    "quantize_asym": _quantize_asym,
    "requantize": _between_grids,
    "rescale": _rescale,
    "unpack": _unpack,
}


@lru_cache(maxsize=4096)
def trace(
    operation: Operation, arguments: tuple[Value, ...], broadcast: str
) -> tuple[Graph, tuple[str, ...]]:
    """The graph, and what to tell the user when each of its checks fails."""
    count = len(operation.tensors)
    state = Trace(operation, arguments[count:], broadcast)
    outputs = _OUTPUTS[operation.name](state, *arguments[:count])
    checks = dict(zip(_per_group(*state.checks), state.checks.values(), strict=True))
    return Graph(tuple(outputs), tuple(checks)), tuple(checks.values())
