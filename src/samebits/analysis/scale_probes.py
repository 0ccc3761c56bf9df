"""Tensors on which implementations are likely to choose different scales for a float format."""

from dataclasses import replace

import numpy as np

from samebits.analysis.probes import ordinals, some_codes
from samebits.analysis.subject import Subject
from samebits.formats import Float
from samebits.formats.floating import E8M0
from samebits.formula.types import F64, Array
from samebits.operators.quantizing import DEQUANTIZE

_WIDTH = 32
# The fractions at which some rule moves on to the next power of two, and two ordinary ones.
_EDGES = (1, 1.5, 1.75, 1.875, 1.9375, 1.1, 1.3)


@np.errstate(all="ignore")
def measured_probes(blank: Subject, dialect: str) -> tuple[Subject, Array]:
    """Lines of one peak each, on and beside those edges, filled with ties. Also their kinds."""
    grid, codes, real = blank.grid, blank.grid.dtype, blank.tensors[0].dtype
    assert isinstance(codes, Float)
    is_wide = codes.scale_type == E8M0 and real != np.float16
    powers = 2.0 ** np.array((0, -5, -10, 3, -124, 120) if is_wide else (0, -5, -10, 3))
    edges = np.outer(powers, _EDGES).ravel().astype(real)
    peaks = ordinals(
        np.add.outer(ordinals(edges, edges), np.array([0, 1, -1], np.int8)).ravel(), edges
    )
    peaks = np.append(peaks, np.zeros(1, real))[:, None]
    kinds = np.full((len(peaks), np.ravel(grid.block_size or _WIDTH)[-1]), "tie", "U10")
    kinds[:, 0], kinds[-1] = "peak", "special"
    # Lines are rows, unless the groups run down the columns.
    if grid.axis in ((0, -2) if grid.block_size else (1, -1)):
        peaks, kinds = peaks.T, kinds.T.copy()
    flat = np.broadcast_to(peaks, kinds.shape).copy()

    values, rng = some_codes(codes).astype(F64), np.random.default_rng(0)
    own = replace(blank, tensors=(flat,)).measured(dialect).grids
    steps = Subject(DEQUANTIZE, (np.ones(kinds.shape, codes.storage),), own).run(dialect, F64)
    ties = (rng.choice((values[1:] + values[:-1]) / 2, kinds.shape) * steps).astype(real)
    fits = (kinds == "tie") & (abs(ties.astype(F64)) <= flat.astype(F64))
    kinds[(kinds == "tie") & ~fits] = "peak"
    x = np.where(fits, ties, (flat * rng.choice([1, -1], kinds.shape)).astype(real))
    return replace(blank, tensors=(x,)), kinds
