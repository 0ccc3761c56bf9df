"""The NumPy interpreter. It defines what every step means; compiled code must equal it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from samebits.formula.graph import steps_to
from samebits.formula.primitives import REDUCTIONS
from samebits.formula.types import PACKED_BITS
from samebits.formula.value import Level, Value
from samebits.targets.problem import Layout, Problem, is_packed
from samebits.targets.tiling import LANES, SUM_LENGTH, tile

Array: TypeAlias = NDArray[Any]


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


_STEPS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "fma": _fma,
    "neg": np.negative,
    "abs": np.abs,
    "copysign": np.copysign,
    "rint": np.rint,
    "floor": np.floor,
    "trunc": np.trunc,
    "round_away": _round_away,
    "flush": lambda x: np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x),
    "min": lambda a, b: np.where(a < b, a, b),
    "max": lambda a, b: np.where(a > b, a, b),
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": lambda x, count: x << (count & (8 * x.itemsize - 1)),
    "shr": lambda x, count: x >> (count & (8 * x.itemsize - 1)),
    "where": np.where,
    "branch": np.where,
    "shortcut": lambda valid, cheap, exact: exact,
    # Every result is converted to its step's type, which is all that these do.
    "cast": lambda x: x,
    "to_integer": lambda x: x,
    "repeat": lambda x: x,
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
            if value.op == "constant":
                result = value.number
            elif value.op == "bitcast":
                result = args[0].view(value.type)
            elif reduce and value.op in REDUCTIONS:
                result = reduce(value, args[0])
            else:
                result = _STEPS[value.op](*args)
            known[value] = np.asarray(result).astype(value.type, copy=False)
    return known


def run(problem: Problem, operands: Sequence[Any]) -> tuple[list[Array], list[bool]]:
    """The problem's results, and whether each of its checks held."""
    frame = _Frame(problem)
    inputs = {
        value: frame.expand(value, np.asarray(operand))
        for value, operand in zip(problem.arguments, operands, strict=True)
    }
    graph = problem.graph
    known = evaluate(graph.outputs + graph.checks, inputs, frame.reduce)
    held = [bool(known[check].all()) for check in graph.checks]
    return [frame.collect(value, known[value]) for value in graph.outputs], held


class _Frame:
    """Gives groups and elements shapes that NumPy can broadcast, whatever the layout."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.shape, self.order, self.axis = problem.shape, problem.order, problem.axis
        self.block_size = problem.block_size
        self.group_shape = problem.group_shape
        if not self.block_size:
            self.group_shape = tuple(n if i == self.axis else 1 for i, n in enumerate(self.shape))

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
        if self.block_size and self.axis is not None:
            firsts = np.arange(0, self.shape[self.axis], self.block_size)
            array = np.broadcast_to(array, self.shape).take(firsts, self.axis)
        return np.broadcast_to(array, self.group_shape).reshape(self.problem.group_shape).copy()

    def reduce(self, reduction: Value, terms: Array) -> Array:
        flat = np.broadcast_to(terms, self.shape).transpose(self.order).ravel()
        layout = self.problem.layout
        if reduction.op == "total":
            groups = _total(flat, layout)
        else:
            extreme = np.fmin if reduction.op == "lowest" else np.fmax
            grouped = _by_group(flat, layout, REDUCTIONS[reduction.op])
            groups = extreme.reduce(grouped, axis=1, initial=REDUCTIONS[reduction.op])
        return self._per_element(self._from_memory_order(groups, self.group_shape))

    def _per_element(self, groups: Array) -> Array:
        groups = groups.reshape(self.group_shape)
        if self.block_size and self.axis is not None:
            return groups.take(np.arange(self.shape[self.axis]) // self.block_size, self.axis)
        return groups

    def _from_memory_order(self, flat: Array, shape: tuple[int, ...]) -> Array:
        ordered = flat.reshape([shape[axis] for axis in self.order])
        return ordered.transpose(np.argsort(self.order).tolist())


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
