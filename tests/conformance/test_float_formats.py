"""The float formats against ml_dtypes, and float8 against ONNX Runtime and ONNX's own cases."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import samebits as sb
from samebits.formats.floating import ELEMENTS, FLOAT8
from tests.runtimes import onnxruntime
from tests.support import inputs, weights
from tests.support.bits import assert_same_bits

EVERY_HALF = np.arange(65536, dtype=np.uint16)


def near_ties(codes, scale, real):
    values = weights.every_value(codes)
    ties = np.r_[(values[1:] + values[:-1]) / 2, codes.max + np.arange(5) / 4 * codes.top_step]
    with np.errstate(over="ignore"):
        x = inputs.neighbours((np.r_[ties, -ties, values] * scale).astype(real))
    return inputs.with_extremes(np.concatenate([x, inputs.edges(real)]))


@pytest.mark.parametrize("name", ELEMENTS)
def test_every_16_bit_float_and_every_code(name):
    grid, info = sb.Affine(1.0, dtype=name), ml_dtypes.finfo(name)
    codes, dialect = grid.dtype, "onnxruntime" if name.startswith("float8") else "ocp"
    assert (codes.max, codes.least_normal, codes.bits) == (info.max, info.tiny, info.bits)
    halves = (EVERY_HALF.view(half) for half in (np.float16, ml_dtypes.bfloat16))
    for x in (*halves, near_ties(codes, 1, np.float32)):
        wanted = weights.ml_dtypes_codes(x, name)
        assert_same_bits(sb.quantize(x, grid, dialect).codes, wanted, x)
        assert_same_bits(sb.fake_quantize(x, grid, dialect), wanted.astype(x.dtype), x)
    bits = np.arange(1 << codes.bits, dtype=np.uint8)
    for q in (bits, bits.view(name)):
        assert_same_bits(sb.dequantize((q, grid), dialect), bits.view(name).astype(np.float32))


def test_every_mx_scale():
    bits = np.arange(256, dtype=np.uint8)[:, None]
    ones, scales = np.ones((256, 1), ml_dtypes.float4_e2m1fn), bits.view(ml_dtypes.float8_e8m0fnu)
    for given in (bits, scales, scales.astype(np.float32)):
        y = sb.dequantize((ones, sb.Affine(given, dtype="mxfp4")), "ocp")
        assert_same_bits(y, scales.astype(np.float32))


@pytest.mark.parametrize("real", [np.float32, np.float16])
@pytest.mark.parametrize("codes", FLOAT8, ids=str)
def test_onnxruntime(codes, real):
    for dialect, opset in (("onnxruntime", 21), ("onnxruntime-opset23", 23)):
        for scale in map(real, (1, 0.1, -0.0473, 2 / 255)):
            x = near_ties(codes, float(scale), real)
            q = sb.quantize(x, sb.Affine(scale, dtype=codes), dialect)
            assert_same_bits(q.codes, onnxruntime.float8_codes(x, scale, codes.element, opset), x)
            wanted = onnxruntime.dequantize(q.codes, scale, 0, codes.element, opset)
            assert_same_bits(sb.dequantize(q, dialect, real), wanted)


@pytest.mark.parametrize("block_size", [None, 16])
def test_onnxruntime_by_channel_and_by_block(block_size):
    codes, scales = FLOAT8[0], np.float32(inputs.SCALES)
    x = np.stack([near_ties(codes, scale, np.float32) for scale in scales])
    grouping = {"axis": 0} if block_size is None else {"axis": 1, "block_size": block_size}
    scales = scales[:, None].repeat(-(-x.shape[1] // 16), 1) if block_size else scales
    q = sb.quantize(x, sb.Affine(scales, 0, codes, **grouping), "onnxruntime")
    assert_same_bits(q.codes, onnxruntime.float8_codes(x, scales, codes.element, **grouping))


def test_the_float8_cases_of_onnx():
    from onnx.backend.test.case import node
    from onnx.backend.test.case.node import dequantizelinear, quantizelinear  # noqa: F401

    cases = [
        case
        for case in node._NodeTestCases
        if "quantizelinear_e" in case.name
        and "_e2m1" not in case.name
        and "expanded" not in case.name
    ]
    assert len(cases) == 6
    for case in cases:
        (x, scale, *zero_point), (wanted,) = (
            [
                own if isinstance(own, np.ndarray | np.generic) else numpy_helper.to_array(own)
                for own in part
            ]
            for part in case.data_sets[0]
        )
        if "dequantize" in case.name:
            q = sb.Quantized(x, sb.Affine(scale, *zero_point, dtype=x.dtype))
            assert_same_bits(sb.dequantize(q, "onnxruntime", wanted.dtype), wanted)
        else:
            grid = sb.Affine(scale, *zero_point, dtype=wanted.dtype)
            assert_same_bits(sb.quantize(x, grid, "onnxruntime").codes, wanted)
