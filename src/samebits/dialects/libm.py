"""The C library's functions that runtimes call, as formulas, so that no machine's own is used.

`expf` has the bits of glibc from 2.28 on, and `tanhf` those of glibc up to 2.40.
"""

from decimal import Decimal
from functools import reduce
from math import factorial

import numpy as np

from samebits.dialects.fixed_point import power_of_two
from samebits.formula import (
    Value,
    clamp,
    copysign,
    equal,
    f32,
    f64,
    i32,
    lookup,
    minimum,
    rint,
    trunc,
    where,
)

_LN2 = Decimal(2).ln()
_PARTS = 32  # of an octave
_OCTAVE = np.array([float((_LN2 * part / _PARTS).exp()) for part in range(_PARTS)])
_EXPF_SERIES = ("0x1.c6af84b912394p-20", "0x1.ebfce50fac4f3p-13", "0x1.62e42ff0c52d6p-6")
_EXPM1_SERIES = (-2.0109921e-07, 4.0082177e-06, -7.9365076e-05, 1.5873016e-03, -3.3333335e-02)


def _split(number: Decimal) -> tuple[float, float]:
    """A part so short that its products with a float32 are exact, and the rest."""
    short = float(np.float32(float(number)))
    return short, float(number - Decimal(short))


def _power(parts: Value) -> Value:
    """2 to the power of a whole number of parts."""
    return lookup(_OCTAVE, i32(parts) & (_PARTS - 1)) * power_of_two(i32(parts) >> 5)


def expf(x: Value) -> Value:
    """Not always the nearest float32: it errs by up to 0.502 of a step."""
    wide = f64(clamp(x, -110, 110))
    # In two parts this is what glibc's fused multiply-add gives.
    short, rest = _split(Decimal(float(_PARTS / _LN2)))
    parts = rint(wide * (short + rest))
    r = (wide * short - parts) + wide * rest
    cubic, square, linear = map(float.fromhex, _EXPF_SERIES)
    return f32(((cubic * r + square) * (r * r) + (linear * r + 1)) * _power(parts))


def exp(x: Value) -> Value:
    """In float64, within a step, for results that are then rounded to float32."""
    x = clamp(x, -700, 700)
    short, rest = _split(_LN2 / _PARTS)
    parts = rint(x * float(_PARTS / _LN2))
    r = (x - parts * short) - parts * rest
    series = reduce(lambda sum, n: (sum + 1 / factorial(n)) * r, range(6, 0, -1), f64(0))
    return _power(parts) + _power(parts) * series


def tanhf(x: Value) -> Value:
    size = minimum(abs(x), 22)
    t = _expm1f(where(size >= 1, size, -size) * 2)
    return copysign(where(size >= 1, 1 - 2 / (t + 2), -t / (t + 2)), x)


def _expm1f(x: Value) -> Value:
    """Sun's method, in float32, for x from -2 to 0 and from 2 to 44."""
    octaves = trunc(x * 1.4426950216 + copysign(0.5, x))
    octaves = where(abs(x) <= 0.3465735912, 0, where(abs(x) < 1.0397207737, f32(-1), octaves))
    high, low = x - octaves * 6.9313812256e-01, octaves * 9.0580006145e-06
    r = high - low
    lost, half = (high - r) - low, 0.5 * r
    square = r * half
    series = 1 + reduce(lambda sum, term: (sum + term) * square, _EXPM1_SERIES, f32(0))
    t = 3 - series * half
    error = square * ((series - t) / (6 - r * t))
    unreduced = r - (r * error - square)
    error = r * (error - lost) - lost - square
    up, down = f32(power_of_two(octaves)), f32(power_of_two(-octaves))
    above = where(octaves < 23, (1 - down) - (error - r), (r - (error + down)) + 1) * up
    below = where(equal(octaves, -1), 0.5 * (r - error) - 0.5, (1 - (error - r)) * up - 1)
    beyond = (octaves < 0) | (octaves > 56)
    return where(equal(octaves, 0), unreduced, where(beyond, below, above))
