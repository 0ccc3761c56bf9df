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
from samebits.formula import Value, cast, f64
from samebits.formula.primitives import total
from samebits.operators.operator import CODES, REALS, Gives, Operator
from samebits.operators.trace import Trace
from samebits.params import Quantized

MAX_ERROR = 0.5


def _sums(trace: Trace, x: Value, codes: Value) -> list[Value]:
    restored = cast(trace.dialect.apply("dequantize", codes, trace.grid(x.type)), x.type)
    error = f64(restored) - f64(x)
    return [total(error * error), total(f64(x) * f64(x))]


_SQUARED_ERROR = Operator(
    name="checkpoint.error:squared_error",
    called="dequantize",
    tensors={"x": REALS, "codes": CODES},
    gives=Gives.FLOATS,
    graph=_sums,
)


def squared_error(x: NDArray[Any], q: Quantized, dialect: str) -> tuple[float, float]:
    """The sums of the squares of `x` less `q`, dequantized to the type of `x`, and of `x`."""
    errors, squares = call(_SQUARED_ERROR, dialect, (x, q.codes), (q.params,))
    return float(errors.sum()), float(squares.sum())


class RelativeError:
    """The relative RMS error of a tensor, added up over its pieces."""

    def __init__(self) -> None:
        self.errors = self.squares = 0.0
        self.underflowed = False

    def include(self, x: NDArray[Any], q: Quantized, dialect: str) -> None:
        with np.errstate(over="ignore"):
            self.add(x, *squared_error(x, q, dialect))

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
