"""Calls of the layers without weights, which between them take every path of their kernels."""

from functools import partial

import samebits as sb
from tests.support import calls


def grid(scale, dtype, offset=0):
    """With its zero so far from the middle, if the type allows that."""
    zero_point = {"int8": offset, "uint8": 128 + offset, "int16": 0}[dtype]
    return sb.Affine(float(scale), zero_point, dtype)


def fractions(dtype):
    return grid(2**-15 if dtype == "int16" else 1 / 256, dtype, -128)


def drawn(shape, scale, dtype, offset=0):
    return sb.Quantized(calls.codes(shape, dtype, sum(shape)), grid(scale, dtype, offset))


def every_layer(dialect, dtype, shape, place=lambda array: array):
    """(function, *arguments), on NHWC codes of this shape that `place` has put somewhere."""
    codes, source = drawn(shape, 0.0003 if dtype == "int16" else 0.05, dtype, 3)
    x, unit = sb.Quantized(place(codes), source), fractions(dtype)
    other = grid(0.0002 if dtype == "int16" else 0.04, dtype, -2)
    pooled = source if dialect == "tflite-micro" else other
    for layout in ("NHWC", "NCHW"):
        windows = {"size": 3, "stride": 2, "padding": "same", "layout": layout}
        yield partial(sb.max_pool2d, **windows), x, dialect
        yield partial(sb.average_pool2d, **windows), x, pooled, dialect
    yield sb.mean, x, other, dialect, (1, 2), True
    yield sb.mean, x, other, dialect, (2, 3)
    for axis in (1, 3):
        yield sb.softmax, x, unit, dialect, axis
    yield sb.concatenate, [x, x], other if dtype == "uint8" else source, dialect, 3
    yield sb.pad, x, dialect, [(0, 0), (1, 2), (2, 1), (0, 0)]
    yield sb.logistic, x, unit, dialect
    yield sb.tanh, x, unit, dialect
    yield sb.relu, x, other, dialect
    if dtype != "int16":
        yield sb.hard_swish, x, other, dialect
