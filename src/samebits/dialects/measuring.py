"""The rules by which runtimes choose a scale and a zero point for a range."""

from collections.abc import Callable
from dataclasses import dataclass

from samebits.dialects.common import as_zero_point, with_zero
from samebits.dialects.grid import AffineGrid, Grid
from samebits.formats import Format
from samebits.formula import Value, clamp, equal, f32, f64, is_finite, maximum, rint, where

EPSILON = 2.0**-23
SMALLEST_SCALE = 6.1e-5  # FBGEMM keeps the scale a normal float16


@dataclass(frozen=True)
class ObserverRule:
    """PyTorch's min-max observers, in float32."""

    divide_by_number: Callable[[Value, float], Value]
    eps: Value | float = EPSILON
    middle: Value | None = None  # the zero point of a symmetric grid, if not the usual one

    def __call__(self, low: Value, high: Value, grid: Grid) -> AffineGrid:
        codes = grid.codes
        low, high = with_zero(f32(low), f32(high))
        if grid.symmetric:
            scale = maximum(self.divide_by_number(maximum(-low, high), codes.steps / 2), self.eps)
            zero_point = f64(symmetric_middle(codes) if self.middle is None else self.middle)
        else:
            scale = maximum(self.divide_by_number(high - low, codes.steps), self.eps)
            zero_point = codes.min - f64(rint(low / scale))
        return grid.affine(scale, as_zero_point(zero_point, codes))


observer_rule = ObserverRule(lambda tensor, number: tensor / number)
# On CUDA, PyTorch divides a tensor by a number by multiplying it by the inverse.
cuda_observer_rule = ObserverRule(lambda tensor, number: tensor * f32(1 / f64(number)))


def symmetric_middle(codes: Format) -> int:
    """The middle of uint8 is 128, but that of any other unsigned range is rounded down."""
    if codes.min < 0:
        return 0
    return 128 if (codes.min, codes.max) == (0, 255) else int(codes.min + codes.max) // 2


PEAK_RULE = "divides the peak by {max} in float32, and takes 1 for 0"


def peak_rule(peak: Value, grid: Grid) -> Value:
    """Ours, for a float format in a runtime that does not measure it."""
    scale = peak / grid.codes.max
    return where(equal(scale, 0), 1, scale)


def fbgemm_rule(
    low: Value, high: Value, grid: Grid, least_scale: float = SMALLEST_SCALE
) -> AffineGrid:
    """PyTorch's fused observer."""
    codes = grid.codes
    low, high, centred = _fbgemm_range(low, high, grid)
    scale = f32((f64(high) - f64(low)) / codes.steps)
    low, high, wide_scale = _with_usable_scale(low, high, f64(scale), grid, least_scale)
    below, above = f64(low) / wide_scale, f64(high) / wide_scale
    from_low = abs(codes.min) + abs(below) < abs(codes.max) + abs(above)
    zero_point = where(from_low, codes.min - below, codes.max - above)
    zero_point = where(centred, (codes.min + codes.max) / 2, zero_point)
    return grid.affine(f32(wide_scale), as_zero_point(rint(zero_point), codes))


def executorch_rule(low: Value, high: Value, grid: Grid) -> AffineGrid:
    """ExecuTorch's choose_qparams. It has no symmetric form, so that one is the observers'."""
    if grid.symmetric:
        return observer_rule(low, high, grid)
    codes = grid.codes
    low, high = with_zero(f32(low), f32(high))
    low, high, scale = _with_usable_scale(low, high, (f64(high) - f64(low)) / codes.steps, grid)
    below, above = f64(low) / scale, f64(high) / scale
    from_low = abs(codes.min) - abs(below) < abs(codes.max) - abs(above)
    zero_point = clamp(where(from_low, codes.min - below, codes.max - above), codes.min, codes.max)
    return grid.affine(scale, as_zero_point(rint(f32(zero_point)), codes))


def _fbgemm_range(low: Value, high: Value, grid: Grid) -> tuple[Value, Value, Value]:
    """The range to cover, and where it was made symmetric: data on one side of zero is not."""
    low, high = with_zero(f32(low), f32(high))
    centred = (low < 0) & (high > 0) & grid.symmetric
    if not grid.symmetric:
        return low, high, centred
    half = grid.codes.steps // 2
    step = maximum(abs(low / (half + 1)), abs(high / half))
    return where(centred, step * -(half + 1), low), where(centred, step * half, high), centred


def _with_usable_scale(
    low: Value, high: Value, scale: Value, grid: Grid, least_scale: float = SMALLEST_SCALE
) -> tuple[Value, Value, Value]:
    """Replace a vanishing scale, and stretch the range to suit a small one."""
    scale = where(is_finite(1 / f32(scale)), scale, 0.1)
    if not least_scale:
        return low, high, f64(f32(scale))
    smallest = f32(least_scale)
    small = scale < f64(smallest)
    span, gain = smallest * grid.codes.steps, smallest / f32(scale)
    stretched_low = where(equal(low, 0), low, where(equal(high, 0), -span, low * gain))
    stretched_high = where(equal(low, 0), span, high * gain)
    return (
        where(small, stretched_low, low),
        where(small, stretched_high, high),
        where(small, f64(smallest), scale),
    )
