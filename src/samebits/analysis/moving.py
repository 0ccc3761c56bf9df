"""Whether a dialect works on the grid that it is given, or on one near it."""

from collections.abc import Sequence

import numpy as np

from samebits.analysis.grids import Grid
from samebits.analysis.subject import Subject
from samebits.formats import Int
from samebits.formula.types import Array
from samebits.operators.quantizing import DEQUANTIZE
from samebits.params import Affine

_MOVED_BY = 0.01  # of a step


def ends(grid: Grid) -> Sequence[Array]:
    """The values that the lowest and the highest code stand for as given, for each group."""
    first, second = (np.asarray(operand, np.float64).ravel() for operand in grid._values[:2])
    if isinstance(grid, Affine):
        return [(end - second) * first for end in (grid.dtype.min, grid.dtype.max)]
    return np.broadcast_arrays(first, second)


def moves(grid: Grid, dialect: str) -> bool:
    """Whether the dialect puts the end codes elsewhere, in a sample of the groups."""
    if not isinstance(grid.dtype, Int):
        return False
    first, second = (o.ravel() for o in np.broadcast_arrays(*grid._values))
    some = slice(None, None, max(first.size // 1024, 1))
    sample = type(grid)(first[some], second[some], grid.dtype, None if grid.axis is None else 1)
    low, high = ends(sample)
    codes = np.array([[grid.dtype.min], [grid.dtype.max]], grid.dtype.storage).repeat(low.size, 1)
    moved_by = np.abs(Subject(DEQUANTIZE, (codes,), (sample,)).interpret(dialect) - [low, high])
    allowed = abs(high - low) * max(_MOVED_BY / max(grid.dtype.steps, 1), 1e-6)
    return bool((moved_by > allowed).any())
