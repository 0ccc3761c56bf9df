"""What a dialect consists of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from samebits.formula import AffineGrid, Grid, RangeGrid, Value

G = TypeVar("G", AffineGrid, RangeGrid)


QUANTIZERS = ("quantize", "dequantize", "fake_quantize", "fake_quantize_grad")


class Gradient(NamedTuple):
    """dx, and each element's share in the gradients of the grid's two parameters."""

    dx: Value
    first: Value | None = None
    second: Value | None = None


class FusedObserver(NamedTuple):
    """PyTorch's fused observer has arithmetic of its own, which depends on the device."""

    measure: Callable[[Value, Value, Grid], AffineGrid]
    average: Callable[[Value, Value, Value], Value]  # (old, new, averaging constant)


class Verified(NamedTuple):
    """One piece of evidence that a dialect gives its runtime's bits."""

    runtime: str
    how: Literal["live", "recording", "source"]

    def __str__(self) -> str:
        return f"{self.runtime} ({self.how})"


@dataclass(frozen=True, kw_only=True, eq=False)
class Dialect(Generic[G]):
    """A runtime's arithmetic. Whatever is left as None is derived, or missing.

    A formula that gives codes stops after rounding, in a float or an integer type. Saturation and
    the rule for NaN are applied to its result, once, for every dialect.
    """

    name: str
    description: str
    verified: tuple[Verified, ...] = ()
    grid: type[G]

    quantize: Callable[[Value, G], Value]
    dequantize: Callable[[Value, G], Value]
    # (lowest, highest, grid without parameters) -> grid
    measure: Callable[[Value, Value, Grid], G]
    fake_quantize: Callable[[Value, G], Value] | None = None
    # (a, its grid, b, its grid, the result's grid) -> code
    add: Callable[[Value, G, Value, G, G], Value] | None = None
    requantize: Callable[[Value, G, G], Value] | None = None

    fused_observer: FusedObserver | None = None

    # Where fake-quantize lets the gradient through.
    inside: Callable[[Value, G], Value] | None = None
    # (dy, inside, grid without parameters) -> dx, if that is not a plain product.
    pass_back: Callable[[Value, Value, Grid], Value] | None = None
    # (dy, x, grid), if there is more to it than passing dy back.
    gradient: Callable[[Value, Value, G], Gradient] | None = None
    # (dy, x, grid, grad_factor), with the zero point as it was learned, before rounding.
    learnable_gradient: Callable[[Value, Value, G, Value], Gradient] | None = None

    # Whether the parameters give a scale that the formulas can use; None if they all do.
    usable: Callable[[G], Value | None] | None = None
    # Formulas above that are ours, because the runtime has no such operator.
    derived: tuple[str, ...] = ()
    fractional_channel_zero_points: bool = False
    # Where the runtime takes a negative scale, and a zero one that only multiplies.
    signed_scales: tuple[str, ...] = ()
