"""How far a tensor's codes are from it, and when that stops a conversion."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebits.arrays.dispatch import call
from samebits.checkpoint.plans import Loss
from samebits.checkpoint.selection import ignoring
from samebits.formula import Value, cast
from samebits.formula.op import Op
from samebits.formula.types import float_type
from samebits.formula.value import Level, node
from samebits.operators.operator import REALS, Gives, Operator
from samebits.operators.quantizing import Floats
from samebits.operators.trace import Trace

MAX_ERROR = 0.5


def _sums(trace: Trace, x: Value, restored: Value) -> list[Value]:
    x, restored = (cast(own, float_type(trace.attributes.dtype)) for own in (x, restored))
    terms = ((restored - x) * (restored - x), x * x)
    return [node(Op.TOTAL, own.type, own, level=Level.GROUP) for own in terms]


_SQUARED_ERROR = Operator(
    name="checkpoint.error:squared_error",
    tensors={"x": REALS, "restored": REALS},
    gives=Gives.FLOATS,
    attributes=Floats(),
    graph=_sums,
)


def squared_error(x: NDArray[Any], restored: NDArray[Any]) -> tuple[float, float]:
    """The sums of the squares of their difference, and of `x`.

    float32 is twice as quick, and good to six digits unless squares overflow or vanish.
    """
    for dtype in ("float32", "float64")[x.itemsize == 8 :]:
        errors, squares = map(float, call(_SQUARED_ERROR, "", (x, restored), (), Floats(dtype)))
        if errors > 1e-20 and errors + squares < math.inf:
            break
    return errors, squares


class RelativeError:
    """The relative RMS error of a tensor, added up over its pieces."""

    def __init__(self) -> None:
        self.errors = self.squares = 0.0
        self.underflowed = False

    def add(self, x: NDArray[Any], errors: float, squares: float) -> None:
        if not math.isfinite(errors + squares):
            raise ValueError("its values would not all be finite when dequantized.")
        self.errors += errors
        self.squares += squares
        # Where every square underflows to 0, so does all that the codes stand for.
        self.underflowed |= not squares and bool(x.any())

    @property
    def value(self) -> float:
        if self.squares:
            return math.sqrt(self.errors / self.squares)
        return math.inf if self.errors else float(self.underflowed)


@contextmanager
def coding(name: str, x: NDArray[Any]) -> Iterator[None]:
    """A failure to code `x` gets its cause, and the option that helps."""
    try:
        yield
    except ValueError as error:
        cause = str(error)
        if not (finite := np.isfinite(x)).all():
            cause = f"it is not finite: it holds {float(x.flat[finite.argmin()])}."
        elif "infinite range" in cause:
            cause = "its range is too wide for a finite scale."
        raise ValueError(f"{cause} Copy it as it is with {ignoring(name)}.") from None


def check_limit(name: str, loss: Loss, max_error: float | None) -> None:
    if max_error is None:
        max_error = math.inf if loss.is_meant else MAX_ERROR
    if loss.error > max_error:
        options = loss.remedy(max_error)
        advice = f"Use {options}, or copy" if options else "Copy"
        raise ValueError(
            f"its relative RMS error is {loss.error:.3g}, above --max-error {max_error:g}. "
            f"{advice} it as it is with {ignoring(name)}."
        )
