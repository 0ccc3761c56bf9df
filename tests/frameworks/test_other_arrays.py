"""Arrays that stand for another library's."""

import array

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

import samebits as sb
from tests.support.bits import assert_same_bits


@pytest.mark.parametrize(
    "wrap", [pd.DataFrame, pd.Series, memoryview, lambda x: array.array("d", x)]
)
def test_float64_is_not_narrowed(wrap):
    x, grid = np.array([0.5 + 1e-12, 0.3]), sb.Affine(1.0)
    y = sb.fake_quantize(wrap(x), grid, "pytorch")
    assert_same_bits(y.ravel(), sb.fake_quantize(x, grid, "pytorch"))
    assert y.flat[0] == 1


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "uint2"])
def test_the_narrow_integers_of_ml_dtypes(dtype):
    span, narrow = sb.Int.of(dtype), getattr(ml_dtypes, dtype)
    q = np.arange(span.min, span.max + 1)
    grid = sb.Affine(0.5, np.array(span.min).astype(narrow), narrow)
    assert sb.dequantize((q.astype(narrow), grid), "onnxruntime").tolist() == list(q / 2 - q[0] / 2)
    assert_same_bits(sb.pack(q.astype(narrow), span.bits), sb.pack(q, span.bits))


@pytest.mark.parametrize("backend", ["torch", "jax", "tensorflow"])
def test_keras_variables(backend, run_python):
    program = f"""
        import sys
        if {backend != "tensorflow"}:
            sys.modules["tensorflow"] = None
        import keras, numpy as np, samebits as sb
        x, scale = keras.Variable(np.float32([0.7, 1.3])), keras.Variable(np.float32(1))
        grid = sb.Affine(scale)
        scale.assign(0.5)
        y = sb.fake_quantize(x, grid, "pytorch", learnable=True)
        assert keras.ops.is_tensor(y) and keras.ops.convert_to_numpy(y).tolist() == [0.5, 1.5]
    """
    run_python(program, KERAS_BACKEND=backend)
