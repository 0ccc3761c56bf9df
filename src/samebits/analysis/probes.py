"""Inputs on which implementations of an operator are likely to differ."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from samebits.analysis.arrays import differs
from samebits.analysis.steps import Route
from samebits.analysis.subject import Subject, takes_floats
from samebits.formats import Format, Int
from samebits.formula import FLOATS, f64
from samebits.formula.graph import Graph
from samebits.formula.types import F64, Array
from samebits.operators.operator import Gives
from samebits.operators.quantizing import DEQUANTIZE

_MOST_CODES = 256
_SEEDS = 512  # along an operand: twice as many as a result of 8 bits has codes
_ROWS = 32  # values of the other operands, at each of which one operand is searched
_NEAR_TIE = 2.0**-6  # of a step
_CLOSEST = 256  # of all that are as near as that

Inputs = tuple[Array, ...]


def probes(blank: Subject, dialect: str, rivals: Sequence[str]) -> tuple[Subject, Array]:
    """Distinct inputs of the types that `blank` has, and their kinds. Each grid has one scale.

    Those of the kind "rival" are where another dialect's result changes.
    """
    blank = replace(blank, tensors=tuple(np.zeros(2, tensor.dtype) for tensor in blank.tensors))
    blank.run(dialect)  # so that an error is this dialect's
    with np.errstate(all="ignore"):
        marks = [
            {"codes": some_codes(grid.dtype)} if grid else _some_floats(blank, tensor, dialect)
            for tensor, grid in zip(blank.tensors, blank.coded_on, strict=True)
        ]
    axes = [own.pop("codes") for own in marks]
    found = [
        (kind, _mesh([*axes[:index], floats, *axes[index + 1 :]]))
        for index, own in enumerate(marks)
        for kind, floats in own.items()
    ]
    found += [*_searched(blank, axes, dialect), ("codes", _mesh(axes))]
    for names, _ in blank.outcomes(rivals, {}):
        if dialect not in names:
            found += (("rival", inputs) for _, inputs in _searched(blank, axes, names[0], reach=0))

    tensors = [np.concatenate(column) for column in zip(*(own for _, own in found), strict=True)]
    kinds = np.repeat([kind for kind, _ in found], [len(own[0]) for _, own in found]).astype("U10")
    bits = np.rec.fromarrays([tensor.view(f"u{tensor.itemsize}") for tensor in tensors])
    firsts = np.sort(np.unique(bits.view(f"V{bits.itemsize}"), return_index=True)[1])
    # What a runtime makes of NaN or a huge value is often an accident, so those come last.
    firsts = firsts[np.argsort(np.isin(kinds[firsts], ("saturation", "special")), kind="stable")]
    subject = replace(blank, tensors=tuple(tensor[firsts] for tensor in tensors))
    return subject, _sorted_by_result(subject, dialect, kinds[firsts])


def separating(subject: Subject, dialects: Sequence[str]) -> dict[int, dict[str, Array]]:
    """A few elements that tell apart all that can be, with each dialect's result."""
    results = {name: result for names, result in subject.outcomes(dialects, {}) for name in names}
    chosen: dict[int, dict[str, Array]] = {}
    names = list(results)
    for position, one in enumerate(names):
        for other in names[:position]:
            where = differs(results[one], results[other])
            if where.any() and not where.flat[list(chosen)].any():
                index = int(where.argmax())
                chosen[index] = {name: result.flat[index] for name, result in results.items()}
    return chosen


def spread(where: Array, most: int) -> Array:
    """Evenly spaced indices of those that hold, with the first and the last."""
    indices = np.flatnonzero(where)
    return indices[np.linspace(0, len(indices) - 1, min(most, len(indices)), dtype=int)]


def _mesh(axes: Sequence[Array]) -> Inputs:
    return tuple(array.ravel() for array in np.meshgrid(*axes, indexing="ij"))


def some_codes(codes: Format) -> Array:
    """All, or else the ends, the middle, those on a float32 tie, and a draw of all magnitudes."""
    if not isinstance(codes, Int):
        every = np.arange(1 << codes.bits, dtype=np.uint8).view(codes.storage)
        every = every[np.isfinite(every)]
        return every[np.argsort(every.astype(float), kind="stable")]
    if codes.steps < _MOST_CODES:
        return np.array(range(codes.min, codes.max + 1), codes.storage)
    marks = (codes.min, (codes.min + codes.max) // 2 - 3, codes.max - 7)
    chosen = {mark + offset for mark in marks for offset in range(8)}
    chosen |= {sign * (2**24 + odd) << up for sign in (1, -1) for odd in (1, 3) for up in (0, 6)}
    rng, count = np.random.default_rng(0), _MOST_CODES - len(chosen)
    drawn = rng.integers(codes.min, codes.max, count, codes.storage)
    drawn[::2] >>= rng.integers(0, codes.bits, len(drawn[::2]), codes.storage)
    chosen |= set(drawn.tolist())
    return np.array(sorted(q for q in chosen if codes.min <= q <= codes.max), codes.storage)


def _some_floats(blank: Subject, like: Array, dialect: str) -> dict[str, Array]:
    grid = blank.grids[-1]
    codes = some_codes(grid.dtype)
    nexts = codes[:-1] + 1 if isinstance(grid.dtype, Int) else codes[1:]
    values, above = (Subject(DEQUANTIZE, (q,), (grid,)).run(dialect, F64) for q in (codes, nexts))
    beyond = (values[-1] - values[0]) / max(grid.dtype.steps, 1) * np.r_[0:2:0.5, 1e3, 1e10]
    infinity = int(np.array(np.inf).astype(like.dtype).view(f"u{like.itemsize}"))
    least_normal = infinity & -infinity
    bits = [0, 1, least_normal // 2, least_normal, infinity - 1, infinity]
    special = np.array(bits, f"u{like.itemsize}").view(like.dtype).astype(float)
    floats = {
        "tie": (values[:-1] + above) / 2,
        "saturation": np.r_[values[0] - beyond, values[-1] + beyond],
        "special": np.r_[special, -special, np.nan],
        "codes": values,
    }
    return {kind: own.astype(like.dtype) for kind, own in floats.items()}


def ordinals(array: Array, like: Array) -> Array:
    """Floats as integers in their order, with neighbours one apart; or those as floats again."""
    if like.dtype not in FLOATS:
        return array
    bits = array.view(f"i{array.itemsize}")
    bits = np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)
    return bits if array.dtype in FLOATS else bits.view(like.dtype)


def _searched(
    blank: Subject, axes: list[Array], dialect: str, reach: int = 2
) -> Iterator[tuple[str, Inputs]]:
    """Along each operand in turn, the inputs on both sides of a change in the result."""
    rng, rows = np.random.default_rng(0), _ROWS if len(axes) > 1 else 1
    for index, grid in enumerate(blank.coded_on):
        if grid and not isinstance(grid.dtype, Int):
            continue  # all of its codes are taken anyway
        line = _Line(blank, dialect, index, [rng.choice(axis, (rows, 1)) for axis in axes])
        if grid:
            least, most = axes[index][[0, -1]]
            seeds = line.unsaturated(least, most)
        else:
            least, most = ordinals(np.array([-np.inf, np.inf], axes[index].dtype), axes[index])
            seeds = ordinals(axes[index], axes[index])[None]
        low, high = line.edge(seeds, np.full_like(seeds, most))
        is_edge = differs(line.run(low), line.run(high))
        for kind in ("threshold", *["neighbour"] * reach):
            for side in (low, high):
                yield kind, tuple(tensor[is_edge] for tensor in line.inputs(side))
            low, high = low - (low > least), high + (high < most)


@dataclass(frozen=True)
class _Line:
    """An operator as a function of one operand's ordinals, with a row for each of the others'."""

    blank: Subject
    dialect: str
    index: int
    fixed: list[Array]

    def inputs(self, places: Array) -> Inputs:
        return tuple(
            ordinals(places, own) if i == self.index else own.repeat(places.shape[1], 1)
            for i, own in enumerate(self.fixed)
        )

    def run(self, places: Array) -> Array:
        flat = tuple(tensor.ravel() for tensor in self.inputs(places))
        return replace(self.blank, tensors=flat).run(self.dialect).reshape(places.shape)

    def edge(self, near: Array, far: Array) -> tuple[Array, Array]:
        """By bisection: the last input towards `far` with the result of `near`, and the next."""
        result = self.run(near)
        for _ in range(8 * near.itemsize):
            middle = (near >> 1) + (far >> 1) + (near & far & 1)  # cannot overflow
            is_past = differs(self.run(middle), result)
            near, far = np.where(is_past, near, middle), np.where(is_past, middle, far)
        return near, far

    def unsaturated(self, least: Array, most: Array) -> Array:
        """Codes from the first change in the result to the last."""
        ends = np.tile([least, most], (len(self.fixed[0]), 1))
        first, last = np.sort(np.hsplit(self.edge(ends, ends[:, ::-1])[0], 2), axis=0)
        inner = np.linspace(first[:, 0], last[:, 0], _SEEDS, endpoint=False, axis=1)
        return np.floor(inner).astype(ends.dtype)


def _sorted_by_result(subject: Subject, dialect: str, kinds: Array) -> Array:
    """Codes are known to be on a tie, or to saturate, only by what the dialect makes of them."""
    if takes_floats(subject.op) or subject.op.gives is not Gives.CODES:
        return kinds
    codes, results = subject.grids[-1].dtype, subject.run(dialect)
    kinds[(kinds == "codes") & np.isin(results, (codes.min, codes.max))] = "saturation"
    if rounding := Route.of(subject, dialect).rounding:
        position = subject.interpret(dialect, Graph((f64(rounding.position),)))
        distance = abs(abs(np.modf(position)[0]) - 0.5)
        distance[kinds == "saturation"] = 1
        closest = np.argsort(distance, kind="stable")[:_CLOSEST]
        kinds[closest[distance[closest] <= _NEAR_TIE]] = "tie"
    return kinds
