"""ONNX Runtime's activations, pooling and softmax.

It has no integer tanh, hard-swish or ReLU, so those are its float operators between a
DequantizeLinear and a QuantizeLinear.
"""

from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import reduce

import numpy as np

from samebits.dialects import libm
from samebits.dialects.common import dequantize_in_float32
from samebits.dialects.grid import AffineGrid
from samebits.dialects.restricted import Restricted
from samebits.dialects.window import Window, below_highest, code_sum, copy, max_pool
from samebits.formula import Value, clamp, f32, f64, floor, fma, i32, rint
from samebits.formula.primitives import summed

# Eigen's quotients of polynomials, as float32: each has an odd one over an even one.
_LOGISTIC = (
    (4.37031e-11, 1.1562732e-07, 6.085749e-05, 0.008513771, 0.24828795),
    (6.1024737e-13, 5.7610214e-09, 6.291068e-06, 0.0017019882, 0.11681765, 0.9931519),
)
_TANH = (
    (
        -2.7607684e-16,
        2.000188e-13,
        -8.604672e-11,
        5.1222973e-08,
        1.48572235e-05,
        0.00063726195,
        0.0048935246,
    ),
    (1.1982584e-06, 0.00011853471, 0.0022684347, 0.004893525),
)


def _quotient(x: Value, odd: Sequence[float], even: Sequence[float]) -> Value:
    above, below = (
        reduce(lambda sum, term: fma(sum, x * x, term), terms[1:], f32(terms[0]))
        for terms in (odd, even)
    )
    return above * x / below


def _in_floats(function: Callable[..., Value]) -> Callable[..., Value]:
    def formula(q: Value, source: AffineGrid, grid: AffineGrid, *attributes: float) -> Value:
        real = function(dequantize_in_float32(q, source), *attributes)
        scaled = real / f32(grid.scale)
        return rint(scaled) + f32(grid.zero_point)

    return formula


def mean(q: Value, source: AffineGrid, grid: AffineGrid, window: Window) -> Value:
    """QLinearGlobalAveragePool."""
    ratio = f32(source.scale) / (f32(grid.scale) * window.size)
    total = i32(code_sum(q, window)) - window.count * i32(source.zero_point)
    scaled = f32(total) * ratio
    return rint(scaled) + f32(grid.zero_point)


def average_pool(q: Value, source: AffineGrid, grid: AffineGrid, window: Window) -> Value:
    if window.is_whole:
        return mean(q, source, grid, window)
    total = summed(dequantize_in_float32(q, source))
    shifted = total / f32(window.count) / f32(grid.scale) + f32(grid.zero_point)
    return rint(shifted)


def softmax(q: Value, source: AffineGrid, grid: AffineGrid, window: Window, beta: float) -> Value:
    """Its powers are raised until a row of them nearly fills a float32, and only then rounded."""
    if beta != 1:
        raise ValueError(f"ONNX Runtime has no beta, so it must be 1, not {beta}.")
    most = np.finfo(np.float32).max / np.float32(window.size)
    room = float(np.float32(Decimal(float(most)).ln()))
    scale = f64(f32(source.scale))
    power = f32(libm.exp(((room - 5) / scale - f64(below_highest(q))) * scale))
    total = summed(power)
    scaled = f64(power) * f64(floor(1 / f32(grid.scale))) / f64(total)
    return rint(scaled) + f64(grid.zero_point)


_FORMULAS: dict[str, Callable[..., Value]] = {
    "max_pool2d": max_pool,
    "pad": copy,
    "average_pool2d": average_pool,
    "mean": mean,
    "softmax": softmax,
    "concatenate": _in_floats(lambda x: x),
    "logistic": _in_floats(lambda x: _quotient(clamp(x, -18, 18), *_LOGISTIC) + 0.5),
    "tanh": _in_floats(lambda x: _quotient(clamp(x, -9, 9), *_TANH)),
    "hard_swish": _in_floats(lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1)),
    "relu": _in_floats(clamp),
}
FORMULAS = {name: Restricted(own, ("int8", "uint8")) for name, own in _FORMULAS.items()}
