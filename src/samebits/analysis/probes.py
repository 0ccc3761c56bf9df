"""Inputs on which implementations of a grid are likely to differ."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samebits.analysis.subject import Array, Grid, Subject, differs
from samebits.formula import Int
from samebits.ops import dequantize
from samebits.params import Quantized

MOST_CODES = 256
_SIGN = np.int64(1 << 31)


def some_codes(codes: Int) -> Array:
    """All of them, or else those at the ends and the middle, and a seeded draw from the rest."""
    if codes.steps < MOST_CODES:
        return np.arange(codes.min, codes.max + 1).astype(codes.storage)
    marks = (codes.min, (codes.min + codes.max) // 2 - 3, codes.max - 7)
    near = np.array([mark + offset for mark in marks for offset in range(8)], codes.storage)
    drawn = np.random.default_rng(0).integers(codes.min, codes.max, MOST_CODES - 24, codes.storage)
    return np.unique(np.concatenate([near, drawn]))


def code_probes(grids: Sequence[Grid]) -> tuple[Array, ...]:
    """Every combination of some codes of each grid."""
    return tuple(
        a.ravel() for a in np.meshgrid(*(some_codes(g.dtype) for g in grids), indexing="ij")
    )


def float_probes(grid: Grid, dialect: str, others: Sequence[str]) -> dict[str, Array]:
    """float32 inputs by kind. `grid` has one scale."""
    codes = some_codes(grid.dtype)
    below = codes[codes < grid.dtype.max]
    with np.errstate(all="ignore"):
        values, lower, upper = (
            dequantize(Quantized(q, grid), dialect, "float64") for q in (codes, below, below + 1)
        )
        ties = ((lower + upper) / 2).astype(np.float32)
        step = (values[-1] - values[0]) / max(grid.dtype.steps, 1)
        beyond = step * np.array([0, 0.5, 1, 1.5, 1e3, 1e10])
        saturation = np.concatenate([values[0] - beyond, values[-1] + beyond]).astype(np.float32)
    tiny = np.finfo(np.float32).tiny
    special = np.array([0, 1e-45, tiny / 2, tiny, np.inf, np.nan], np.float32)
    subject = Subject("quantize", (ties,), (grid,))
    rivals = [names[0] for names, _ in subject.outcomes([dialect, *others], {})]
    thresholds = {
        name: _thresholds(subject, name, below) for name in dict.fromkeys([dialect, *rivals])
    }
    return {
        "tie": ties,
        "neighbour": np.concatenate([_moved(ties, by) for by in (-2, -1, 1, 2)]),
        "saturation": saturation,
        "special": np.concatenate([special, -special[:-1]]),
        "threshold": thresholds[dialect],
        "rival threshold": np.concatenate([thresholds[name] for name in rivals]),
    }


def separating(subject: Subject, dialects: Sequence[str]) -> dict[int, dict[str, Array]]:
    """A few elements that tell apart all that can be, with each dialect's result."""
    results = {name: result for names, result in subject.outcomes(dialects, {}) for name in names}
    chosen: dict[int, dict[str, Array]] = {}
    names = list(results)
    for position, one in enumerate(names):
        for other in names[:position]:
            where = differs(results[one], results[other])
            if where.any() and not where[list(chosen)].any():
                index = int(where.argmax())
                chosen[index] = {name: result[index] for name, result in results.items()}
    return chosen


def _ordinals(x: Array) -> Array:
    """Integers in the order of the floats, with neighbours one apart."""
    bits = x.view(np.uint32).astype(np.int64)
    return np.where(bits & _SIGN, _SIGN - bits, bits)


def _floats(ordinals: Array) -> Array:
    return np.where(ordinals < 0, _SIGN - ordinals, ordinals).astype(np.uint32).view(np.float32)


def _moved(x: Array, by: int) -> Array:
    return _floats(_ordinals(x) + by)


def _thresholds(subject: Subject, dialect: str, codes: Array) -> Array:
    """By bisection: the last float that gives at most each code, and the first that gives more."""
    largest = int(_ordinals(np.array(np.finfo(np.float32).max)))
    low, high = np.full(codes.shape, -largest), np.full(codes.shape, largest)
    for _ in range(32):
        middle = (low + high) // 2
        above = replace(subject, tensors=(_floats(middle),)).run(dialect) > codes
        low, high = np.where(above, low, middle), np.where(above, middle, high)
    return _floats(np.concatenate([low, high]))
