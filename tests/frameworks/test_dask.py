"""Dask arrays through the `sb.` functions."""

import dask
import dask.array as da
import numpy as np
import pytest

import samebits as sb
from samebits.compat.mxnet import quantize_asym
from tests.support import calls
from tests.support.frameworks import assert_same_as_numpy


def chunked(array):
    return da.from_array(array, chunks=7)


def lazily(function):
    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=refuse):
        return function()


@pytest.mark.parametrize("dialect", ["pytorch", "tensorflow-qdq", "litert"])
@pytest.mark.parametrize(
    ("axis", "block_size"), [(None, None), (0, None), (-1, None), (1, 4), (0, 16)]
)
def test_every_operator_is_lazy_and_gives_numpys_bits(axis, block_size, dialect):
    x = calls.tensor((20, 18), finite=True)
    x[:8, :8] = np.nan
    dynamic = sb.Dynamic("int4", axis, block_size)
    measuring = [
        (function, x, dynamic, dialect)
        for function in (sb.fake_quantize, sb.calibrate, sb.quantize)
    ]
    for call in (
        calls.every_operator(dialect, x.shape, np.float32, "int8", axis, block_size) + measuring
    ):
        if call[0] is sb.fake_quantize_grad:
            call = (*call[:3], dynamic, dialect)
        assert_same_as_numpy(call, chunked, np.asarray, da.Array, lazily)


@pytest.mark.parametrize("bounds", [(), (-3.0, 4.0)])
def test_a_drop_in(bounds):
    assert_same_as_numpy(
        (quantize_asym, calls.tensor((20, 9), finite=True), *bounds),
        chunked,
        np.asarray,
        da.Array,
        lazily,
    )


def test_add_broadcasts():
    grid = sb.Affine(0.1)
    a, b = (sb.Quantized(calls.codes(shape), grid) for shape in ((20, 1), (15,)))
    assert_same_as_numpy((sb.add, a, b, grid, "executorch"), chunked, np.asarray, da.Array, lazily)


def test_sums_are_refused():
    x = chunked(np.ones(20))
    with pytest.raises(TypeError, match="whole array"):
        sb.fake_quantize_grad(x, x, sb.Affine(0.1), "pytorch", learnable=True)
