"""Short rows, taken several to a vector by a kernel that knows their length."""

from samebits.compiler.cpu.spans import STEP
from samebits.compiler.ir import Reg
from samebits.compiler.lowering import Lowering, shuffle
from samebits.compiler.map.schedule import Stage
from samebits.formula.value import Value

BUNDLE = 8  # the most rows in a vector
_MANY_ROWS = 256  # enough to be worth a kernel of their own


def bundled_length(stage: Stage) -> int:
    """The length of the stage's rows, if they suit bundles; otherwise 0."""
    tiling, length = stage.tiling, stage.tiling.length
    are_alike = tiling.extent == tiling.rows * length and not tiling.by_column
    is_dense = not any(place.walk for place in stage.places)
    if are_alike and is_dense and tiling.rows >= _MANY_ROWS and not stage.graph.has_totals:
        return length if 1 < length <= STEP else 0
    return 0


def rows_in_a_step(length: int) -> int:
    return min(1 << ((STEP - 1) // length).bit_length(), BUNDLE)


def folded(lowering: Lowering, extreme: Value, length: int) -> Reg:
    """Each row's extreme. Halves are a power of two long, so they may overlap."""
    rows = lowering.lanes // length
    # After this, no lane is NaN.
    vector = lowering.combine(extreme, lowering.terms(extreme, None), lowering.identity(extreme))
    while length > 1:
        half = 1 << (length - 1).bit_length() - 1
        low, high = (
            shuffle(
                vector, extreme.type, [r * length + s + i for r in range(rows) for i in range(half)]
            )
            for s in (0, length - half)
        )
        vector, length = lowering.combine(extreme, high, low), half
    return vector
