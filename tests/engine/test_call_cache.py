"""A repeated call finds its kernel by every operand."""

import sys

import numpy as np
import pytest

import samebits as sb
from samebits.arrays import repeating
from samebits.arrays.dispatch import call
from samebits.formula import f64
from samebits.operators.operator import REALS, Gives, Operator
from tests.support.interpreter import assert_equals_interpreter

X = np.arange(24, dtype=np.float32).reshape(4, 6)
SUM = Operator(
    name="sum_of_three",
    tensors=dict.fromkeys("abc", REALS),
    gives=Gives.FLOATS,
    graph=lambda trace, a, b, c: [f64(a) + f64(b) + f64(c)],
)


@pytest.fixture(autouse=True)
def compiled():
    for _ in range(20):
        sb.quantize(X, sb.Affine(1.0), "pytorch")
    assert type(repeating.repeat) is type(len)


def test_the_middle_tensor_counts():
    for _ in range(3):
        for b in (X, np.float64(X), np.asfortranarray(X), X[::-1], X.astype(">f4"), X.tolist()):
            assert_equals_interpreter(call, SUM, "", (X, b, X))


def test_each_parameter_counts():
    scales = np.array([0.5, 1, 2, 4])
    for _ in range(3):
        for scale in (0.5, np.float32(0.5), scales, np.float16(scales), -scales):
            for zero_point in (3, 3.0, np.int8(3), np.arange(4), np.arange(4, dtype="u1")):
                grid = sb.Affine(scale, zero_point, axis=0)
                assert_equals_interpreter(sb.quantize, X, grid, "pytorch")


def test_many_axes():
    q = sb.Quantized(
        np.ones((1,) * 64, np.int8), sb.Affine(np.ones((1,) * 64), axis=0, block_size=1)
    )
    for _ in range(3):
        assert sb.add(q, q, q.params, "executorch").codes.item() == 2


def test_no_reference_is_gained_or_lost():
    grid, infinite = sb.Dynamic(axis=0), np.full_like(X, np.inf)
    watched = (X, infinite, grid._form, X.dtype, np.dtype("i1"), grid._values)

    def counts(turns):
        for _ in range(turns):
            sb.quantize(X, grid, "pytorch")
            for x, dialect in ((infinite, "pytorch"), (X, ["unhashable"])):
                try:  # noqa: SIM105
                    sb.quantize(x, grid, dialect)
                except (TypeError, ValueError):
                    pass
        return np.array([*map(sys.getrefcount, watched), sys.getallocatedblocks()])

    assert abs(counts(100) - counts(5000)).max() < 1000
