"""The NumPy interpreter. It defines what every step means; compiled code must equal it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import singledispatch
from math import prod
from typing import Any

import numpy as np

from samebits.compiler.map.tiling import LANES, SUM_LENGTH, tile
from samebits.compiler.problem import Layout, Problem, is_packed
from samebits.formats.floating import ELEMENTS, Float, Specials
from samebits.formula.graph import steps_to
from samebits.formula.op import REDUCTIONS, Op, of_nothing
from samebits.formula.types import PACKED_BITS, SMALL_FLOATS, Array
from samebits.formula.value import Level, Value


def _fma(a: Array, b: Array, c: Array) -> Array:
    # The product is exact in float64. An inexact sum is moved to its odd neighbour, which keeps
    # the final narrowing from rounding a second time.
    product, addend = a.astype(np.float64) * b, c.astype(np.float64)
    rough = np.asarray(product + addend)
    share = rough - product
    lost = (product - (rough - share)) + (addend - share)
    nudge = np.isfinite(rough) & (lost != 0) & (rough.view(np.int64) & 1 == 0)
    return np.where(nudge, np.nextafter(rough, np.copysign(np.inf, lost)), rough)


def _round_away(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _saturated(x: Array, codes: Float) -> Array:
    """ml_dtypes then does the rounding."""
    if codes.specials is Specials.NONE:
        x = np.where(np.isnan(x), 0, x)
    return np.clip(x, codes.min, codes.max)


_STEPS: dict[Op, Callable[..., Any]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FMA: _fma,
    Op.SQRT: np.sqrt,
    Op.TO_NEAREST: np.rint,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.COPYSIGN: np.copysign,
    Op.RINT: np.rint,
    Op.FLOOR: np.floor,
    Op.TRUNC: np.trunc,
    Op.ROUND_AWAY: _round_away,
    Op.FLUSH: lambda x: np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x),
    Op.MIN: lambda a, b: np.where(a < b, a, b),
    Op.MAX: lambda a, b: np.where(a > b, a, b),
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHL: lambda x, count: x << (count & (8 * x.itemsize - 1)),
    Op.SHR: lambda x, count: x >> (count & (8 * x.itemsize - 1)),
    Op.WHERE: np.where,
    Op.BRANCH: np.where,
    Op.SHORTCUT: lambda valid, cheap, exact: exact,
    # Every result is converted to its step's type, which is all that these do.
    Op.CAST: lambda x: x,
    Op.TO_INTEGER: lambda x: x,
    Op.REPEAT: lambda x: x,
}


def evaluate(
    results: Iterable[Value],
    inputs: Mapping[Value, Array],
    reduce: Callable[[Value, Array], Array] | None = None,
) -> dict[Value, Array]:
    """The value of every step behind `results`. The inputs must broadcast against each other."""
    known = dict(inputs)
    with np.errstate(all="ignore"):
        for value in steps_to(results, stop=inputs.__contains__):
            if value in inputs:
                continue
            args = [known[arg] for arg in value.args]
            if value.op is Op.CONSTANT:
                result = value.number
            elif value.op is Op.BITCAST:
                result = args[0].view(value.type)
            elif value.op is Op.LOOKUP:
                assert isinstance(value.label, bytes)
                result = np.frombuffer(value.label, value.type)[args[0]]
            elif value.op is Op.CAST and value.type in SMALL_FLOATS:
                result = _saturated(args[0], ELEMENTS[value.type.name])
            elif reduce and value.op in REDUCTIONS:
                result = reduce(value, args[0])
            else:
                result = _STEPS[value.op](*args)
            known[value] = np.asarray(result).astype(value.type, copy=False)
    return known


def inputs_of(problem: Problem, operands: Sequence[Array | float]) -> dict[Value, Array]:
    """An elementwise problem's operands, in shapes that broadcast."""
    frame, pairs = _Frame(problem), zip(problem.arguments, operands, strict=True)
    return {value: frame.expand(value, np.asarray(operand)) for value, operand in pairs}


@singledispatch
def run(problem: Problem, operands: Sequence[Array | float]) -> tuple[list[Array], list[bool]]:
    """The problem's results, and whether each of its checks held. Other nests register theirs."""
    frame, inputs = _Frame(problem), inputs_of(problem, operands)
    graph = problem.graph
    known = evaluate(graph.outputs + graph.checks, inputs, frame.reduce)
    held = [bool(known[check].all()) for check in graph.checks]
    return [frame.collect(value, known[value]) for value in graph.outputs], held


class _Frame:
    """Gives groups and elements shapes that NumPy can broadcast, whatever the layout."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.shape, self.order, self.blocks = problem.shape, problem.order, problem.grouping.blocks
        channels = (n if i in problem.grouping.axes else 1 for i, n in enumerate(self.shape))
        self.group_shape = problem.group_shape if self.blocks else tuple(channels)

    def expand(self, value: Value, array: Array) -> Array:
        if is_packed(value):
            bits = PACKED_BITS[value.type]
            items = (array[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
            flat = items.ravel()[: prod(self.shape)].astype(value.type)
            return self._from_memory_order(flat, self.shape)
        if value.level == Level.ELEMENT:
            return array
        return array.reshape(()) if value.level == Level.UNIFORM else self._per_element(array)

    def collect(self, value: Value, array: Array) -> Array:
        if value.level == Level.ELEMENT:
            array = np.broadcast_to(array, self.shape)
            if is_packed(value):
                items = array.transpose(self.order).astype(np.uint8).reshape(-1, 1)
                bits = np.unpackbits(items, 1, PACKED_BITS[value.type], bitorder="little")
                return np.packbits(bits, bitorder="little")
            return array.copy()
        if value.level == Level.UNIFORM:
            return array.copy()
        return self._per_group(array).reshape(self.problem.group_shape).copy()

    def reduce(self, reduction: Value, terms: Array) -> Array:
        of_groups = reduction.args[0].level < Level.ELEMENT and reduction.level == Level.UNIFORM
        terms = self._per_group(terms) if of_groups else np.broadcast_to(terms, self.shape)
        flat = terms.transpose(self.order).ravel()
        if reduction.level == Level.UNIFORM:
            return _reduced(reduction.op, flat, Layout(1, 1, flat.size)).reshape(())
        for layout in self.problem.layouts:
            flat = _reduced(reduction.op, flat, layout)
        return self._per_element(self._from_memory_order(flat, self.group_shape))

    def _per_element(self, groups: Array) -> Array:
        groups = groups.reshape(self.group_shape)
        for axis, size in self.blocks.items():
            groups = groups.take(np.arange(self.shape[axis]) // size, axis)
        return groups

    def _per_group(self, array: Array) -> Array:
        if not self.blocks:
            return np.broadcast_to(array, self.group_shape)
        firsts = (slice(None, None, self.blocks.get(axis)) for axis in range(len(self.shape)))
        return np.broadcast_to(array, self.shape)[tuple(firsts)]

    def _from_memory_order(self, flat: Array, shape: tuple[int, ...]) -> Array:
        ordered = flat.reshape([shape[axis] for axis in self.order])
        return ordered.transpose(np.argsort(self.order).tolist())


def _reduced(op: Op, flat: Array, layout: Layout) -> Array:
    if op is Op.TOTAL:
        return _total(flat, layout)
    extreme = np.fmin if op is Op.LOWEST else np.fmax
    nothing = of_nothing(op, flat.dtype)
    found: Array = extreme.reduce(_by_group(flat, layout, nothing), 1, initial=nothing)
    return found


def _split(array: Array, axis: int, length: int, filler: float = 0) -> Array:
    """`axis` cut into pieces of `length`, as two axes. The last piece is filled up."""
    pieces = max(-(-array.shape[axis] // length), 1)
    padding = [(0, pieces * length - n if i == axis else 0) for i, n in enumerate(array.shape)]
    padded = np.pad(array, padding, constant_values=filler)
    return padded.reshape(*array.shape[:axis], pieces, length, *array.shape[axis + 1 :])


def _by_group(flat: Array, layout: Layout, filler: float) -> Array:
    """A row of members for each group."""
    cube = flat.reshape(layout[:3])
    if layout.block_size is None:
        return cube.transpose(1, 0, 2).reshape(layout.groups, layout.outer * layout.inner)
    blocks = _split(cube, 1, min(layout.block_size, layout.channels), filler)
    return blocks.transpose(0, 1, 3, 2).reshape(layout.groups, -1)


def _in_turn(terms: Array, axis: int) -> Array:
    sums: Array = np.add.accumulate(terms, axis).take(-1, axis) + 0.0
    return sums


def _total(flat: Array, layout: Layout) -> Array:
    """Each group's sum, in the order that `tiling` sets for every target."""
    if not flat.size:
        return np.zeros(layout.groups)
    tiling = tile(layout, reduces=True, longest_run=SUM_LENGTH)
    rows = _split(flat.reshape(tiling.slabs, tiling.extent), 1, tiling.length)
    if tiling.by_column:
        sums = _in_turn(_split(rows, 1, tiling.tile_rows), 2)
    else:
        sums = _in_turn(_split(_split(rows, 2, tiling.tile_length), 3, LANES), 3)
        while sums.shape[-1] > 1:
            sums = np.add(*np.split(sums, 2, axis=-1))
    return sums.ravel() if tiling.holds_whole_groups else _total(sums.ravel(), tiling.partials)
