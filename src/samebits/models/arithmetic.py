"""Lowerings of elementwise nodes."""

import math
from math import prod
from typing import TypeAlias, cast

import numpy as np

from samebits.compiler import reference
from samebits.dialects.grid import Broadcast
from samebits.dialects.registry import TAILS
from samebits.formula import F32, FLOATS
from samebits.formula.graph import Graph
from samebits.formula.types import Array, Type, float_type
from samebits.models import plain
from samebits.models.grids import Bound
from samebits.models.plan import Planner, spec_of
from samebits.models.views import Operand, View, cut, number
from samebits.operators.binding import bind
from samebits.operators.operator import Operator
from samebits.operators.quantizing import QUANTIZE, Floats
from samebits.operators.request import Request
from samebits.params import Dynamic

Limits: TypeAlias = tuple[float, float]  # of a fused activation, as real numbers
NO_LIMITS = (-math.inf, math.inf)
_ON_CONSTANTS = {plain.SUM: np.add, plain.DIFFERENCE: np.subtract, plain.PRODUCT: np.multiply}


def clamp(at: Planner, limits: Limits) -> tuple[int, ...]:
    """The two codes, or none if the codes' own range implies them."""
    if limits == NO_LIMITS:
        return ()
    grid, codes = at.grids[-1], at.grids[-1].form.codes
    operands = (np.array(limits, F32), *grid.constants)
    binding = bind(Request(plain.LIMIT, at.dialect, (grid.form,)), [*map(spec_of, operands)])
    ends = tuple(map(int, reference.run(binding.problem, operands)[0][0]))
    if ends[0] > ends[1]:
        raise ValueError(f"the limits {limits} leave no code.")
    return () if ends == (codes.min, codes.max) else ends


def elementwise(
    at: Planner, *xs: Operand, attributes: tuple[object, ...] = (), limits: Limits = NO_LIMITS
) -> Operand:
    """The node's operator. If the runtime's loop leaves a scalar tail, a second step redoes it."""
    operator, numbers = cast(Operator, at.node.operator), clamp(at, limits)
    if len(xs) != len(operator.tensors) or any(x is None for x in xs):
        raise ValueError(f"it has the wrong number of inputs for {operator.call}.")
    tail = TAILS.get(at.dialect)
    is_per_tensor = not any(grid.form.grouping.axes for grid in at.grids)
    if not (tail and operator.name in tail.lanes and is_per_tensor):
        return at.apply(operator, *xs, attributes=attributes, numbers=numbers)
    shape = np.broadcast_shapes(*(x.shape for x in xs))
    shapes = [(1,) * (len(shape) - x.ndim) + x.shape for x in xs]
    outer = _before_the_run(shapes)
    run = prod(shape[outer:])
    lanes = tail.lanes[operator.name]([x.dtype for x in xs], Broadcast.of(shapes[0], shapes[-1]))
    if not run % lanes:
        return at.apply(operator, *xs, attributes=attributes, numbers=numbers)

    xs = tuple(map(at.dense, xs))
    y = at.dense(at.apply(operator, *xs, attributes=attributes, numbers=numbers))
    forms = tuple(grid.form for grid in at.grids)
    specs = [*map(spec_of, (*xs, *(v for grid in at.grids for v in grid.values), *numbers))]

    def formula(dialect: str) -> Graph:
        return bind(Request(operator, dialect, forms, attributes), specs).problem.graph

    def last(x: Operand, own: tuple[int, ...]) -> Operand:
        rows = at.reshape(x, (*own[:outer], prod(own[outer:])))
        return cut(rows, {outer: slice(-(run % lanes), None)})

    if formula(tail.dialect.name) != formula(at.dialect):
        options = {"attributes": attributes, "numbers": numbers, "dialect": tail.dialect.name}
        at.apply(operator, *map(last, xs, shapes), **options, out=last(y, shape))
    return y


def _before_the_run(shapes: list[tuple[int, ...]]) -> int:
    """How many axes lie outside the innermost run along which the same operands are repeated."""
    repeated = [tuple(length == 1 for length in axis) for axis in zip(*shapes, strict=True)]
    long = [(axis, own) for axis, own in enumerate(repeated) if not all(own)]
    return max((axis + 1 for axis, own in long if own != long[-1][1]), default=0)


def quantize(at: Planner, x: Operand, *, precision: str = "") -> Operand:
    """With `precision`, the division is in that type, whichever the scale has."""
    if precision:
        scale, zero_point = at.grids[0].values
        real = float_type(precision)
        x, scale = convert(at, x, to=real), convert(at, cast(Operand, scale), to=real)
        at.grids[0] = at.grids[0]._replace(values=(scale, zero_point))
    return elementwise(at, x)


def dequantize(at: Planner, codes: Operand, *, dtype: str = "") -> Operand:
    """To the scale's type, unless another is given."""
    real = dtype or spec_of(at.grids[0].values[0]).type.name
    return elementwise(at, codes, attributes=Floats(real))


def measure_and_quantize(at: Planner, x: Operand) -> list[Operand]:
    """The codes, the scale and the zero point."""
    codes, scale, zero = at.apply_all(QUANTIZE, x, grids=[Bound(Dynamic("uint8")._form, ())])
    as_byte = at.apply(plain.CONVERT, zero, attributes=plain.Conversion("uint8"), grids=())
    return [codes, convert(at, scale, to=F32), as_byte]


def convert(at: Planner, x: Operand, *, to: Type) -> Operand:
    """Of variables, only where every runtime agrees: to floats, or to integers that hold all."""
    if x.dtype == to:
        return x
    if isinstance(x, np.ndarray):
        return at.copy(x, at.empty(x.shape, x, dtype=to))
    if to not in FLOATS and not np.can_cast(x.dtype, to):
        raise TypeError(f"runtimes differ in how they convert {x.dtype} to {to}.")
    return at.apply(plain.CONVERT, x, attributes=plain.Conversion(to.name), grids=())


def combine(at: Planner, a: Operand, b: Operand, *, limits: Limits = NO_LIMITS) -> Operand:
    """Of floats or plain integers, where there is one correct result."""
    operator = cast(Operator, at.node.operator)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.dtype.kind == "i":
        out = cast(Array, at.empty(np.broadcast_shapes(a.shape, b.shape), a))
        y: Operand = at.copy(_ON_CONSTANTS.get(operator, _divide)(a, b), out)
    else:
        y = at.apply(operator, a, b, grids=())
    return y if limits == NO_LIMITS else clip(at, y, *limits)


def _divide(a: Array, b: Array) -> Array:
    if not b.all():
        raise ValueError("it divides an integer by zero.")
    return np.asarray(abs(a) // abs(b) * np.sign(a) * np.sign(b))


def clip(
    at: Planner, x: Operand, min: Operand | float | None = None, max: Operand | float | None = None
) -> Operand:
    if isinstance(x, View) and x.dtype not in FLOATS and x.dtype.itemsize > 4:
        raise TypeError(f"it clips {x.dtype}.")
    ends = NO_LIMITS if x.dtype in FLOATS else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    pairs = zip((min, max), ends, strict=True)
    limits = [float(end if given is None else number(given)) for given, end in pairs]
    return at.apply(plain.CLIP, x, numbers=limits, grids=())
