"""The ExecuTorch dialect against the installed C++ kernels."""

import numpy as np
import pytest

import samebits as sb
from samebits.compat import executorch as ours
from tests.runtimes import executorch as real
from tests.support import inputs
from tests.support.bits import assert_same_bits
from tests.support.calls import codes

TYPES = ["uint8", "int8", "int16", "uint16", "int32"]


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "int32", "int64"])
def test_add(dtype):
    a, b = inputs.code_pairs(dtype)
    for index, (a_scale, b_scale, scale) in enumerate(inputs.scale_triples()):
        a_zero = (-7 if dtype != "uint8" else 0, 200, 128)[index % 3]
        low, high = ((0, 255), (3, 200))[index % 2]
        arguments = (a, a_scale, a_zero, 0, 255, b, b_scale, 3, 0, 127, scale, 9 * index, low, high)
        assert_same_bits(ours.add(*arguments), real.add(*arguments))


@pytest.mark.parametrize("floats", [np.float32, np.float64, np.float16])
@pytest.mark.parametrize("dtype", TYPES)
def test_quantize_and_dequantize(dtype, floats):
    span = sb.Int.of(dtype)
    for scale, zero in inputs.grids(max(span.min, -(2**20)), min(span.max, 2**20)):
        x = inputs.near_ties(scale, zero, span.min, span.max, floats)
        params = sb.Affine(scale, zero, dtype)
        assert_same_bits(
            sb.quantize(x, params, "executorch").codes, real.quantize(x, scale, zero, span), x
        )
        q = codes(999, dtype) // (2 if dtype == "int32" else 1)
        assert_same_bits(
            sb.dequantize((q, params), "executorch", floats),
            real.dequantize(q, scale, zero, floats),
            q,
        )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", TYPES[:3])
def test_per_channel(dtype, axis):
    span = sb.Int.of(dtype)
    scales, zeros, rows = inputs.channels(span.min, span.max)
    x = rows.T.copy() if axis else rows
    q = sb.quantize(x, sb.Affine(scales, zeros, dtype, axis), "executorch")
    assert_same_bits(q.codes, real.quantize_per_channel(x, scales, zeros, axis, span), x)
    assert_same_bits(
        sb.dequantize(q, "executorch"), real.dequantize_per_channel(q.codes, scales, zeros, axis)
    )


@pytest.mark.parametrize("dtype", ["uint8", "int8", sb.Int(-127, 127), "int4"])
def test_choice_of_parameters(dtype):
    for x in inputs.samples():
        scale, zero_point = real.choose_qparams(x, sb.Int.of(dtype))
        params = sb.calibrate(x, sb.Dynamic(dtype), "executorch")
        assert (params.scale, params.zero_point) == (scale.item(), zero_point.item())
