"""The rules by which libraries choose an MX block's power of two, and the OCP's own dialect."""

import math

from samebits.dialects.common import times_scale
from samebits.dialects.dialect import QUANTIZERS, Dialect, Family, Formula, Verified
from samebits.dialects.grid import AffineGrid, Grid
from samebits.dialects.measuring import PEAK_RULE, peak_rule
from samebits.formats import Float
from samebits.formats.floating import (
    BIAS,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    FRACTION_BITS,
    MX,
    biased_exponent,
    power_of_two,
)
from samebits.formula import (
    F32,
    Value,
    bitcast,
    equal,
    f32,
    i32,
    is_nan,
    maximum,
    minimum,
    where,
)
from samebits.formula.types import I32

NAN_BYTE = 255
_FRACTION = (1 << FRACTION_BITS) - 1


def elements(grid: Grid) -> Float:
    assert isinstance(grid.codes, Float)
    return grid.codes


def floor_rule(peak: Value, grid: Grid, carry: int = 0) -> Value:
    """The peak's exponent becomes the codes' highest. `carry` is first added to its fraction."""
    exponent = (bitcast(peak, I32) + carry) >> FRACTION_BITS
    return _scale(peak, maximum(exponent - elements(grid).max_exponent, 0))


def ceil_rule(peak: Value, grid: Grid) -> Value:
    return floor_rule(peak, grid, _FRACTION)


def even_rule(peak: Value, grid: Grid) -> Value:
    """The peak is first rounded to the codes' precision, with ties up."""
    return floor_rule(peak, grid, 1 << FRACTION_BITS - 1 - elements(grid).mantissa_bits)


def ratio_ceil_rule(peak: Value, grid: Grid) -> Value:
    """`ceil(log2(peak / max))`, where the logarithm is rounded to float32.

    So a ratio a few places above 2^-10 gives -10, not -9.
    """
    ratio = peak / grid.codes.max
    doubled = maximum(ratio, 2.0**-127) * 2  # which is not denormal
    whole = biased_exponent(doubled) - 1
    fraction = bitcast(bitcast(doubled, I32) & _FRACTION | BIAS << FRACTION_BITS, F32) - 1
    logarithm = f32(whole - BIAS) + fraction * math.log2(math.e)
    return _scale(peak, minimum(whole + i32(logarithm > f32(whole - BIAS)), NAN_BYTE - 1))


IN_WORDS: dict[Formula, str] = {
    floor_rule: "rounds the peak down to a power of two",
    ceil_rule: "rounds the peak up to a power of two",
    even_rule: "rounds the peak to the codes' precision and then down to a power of two",
    ratio_ceil_rule: "divides the peak by {max} and rounds that up to a power of two",
}


def _scale(peak: Value, biased: Value) -> Value:
    return power_of_two(where(is_nan(peak), NAN_BYTE, biased))


def by_power_of_two(x: Value, grid: AffineGrid) -> Value:
    """The inverse is exact, so this is the quotient."""
    inverse = 1 / f32(grid.scale)
    return f32(x) * inverse


def _divided(x: Value, grid: AffineGrid) -> Value:
    return f32(x) / f32(grid.scale)


def _measure(peak: Value, grid: Grid) -> Value:
    return where(equal(peak, math.inf), power_of_two(i32(NAN_BYTE - 1)), floor_rule(peak, grid))


DIALECTS = (
    Dialect(
        name="ocp",
        description="The OCP's specifications of FP8 and of the MX formats",
        verified=(Verified("gfloat 0.5.2", "live"),),
        formulas={},
        families=(
            Family(
                MX,
                {"quantize": by_power_of_two, "dequantize": times_scale, "measure": _measure},
                scale_rule=IN_WORDS[floor_rule],
            ),
            Family(
                (E4M3, E5M2, E2M3, E3M2, E2M1),
                {"quantize": _divided, "dequantize": times_scale, "measure": peak_rule},
                scale_rule=PEAK_RULE,
            ),
        ),
        signed_scales=QUANTIZERS,
    ),
)
