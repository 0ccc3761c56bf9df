"""The ONNX Runtime dialects against the installed runtime."""

import numpy as np
import pytest
from onnx import numpy_helper

import samebits as sb
from tests.runtimes import onnxruntime as real
from tests.support import calls, inputs
from tests.support.bits import assert_same_bits

TYPES = ["uint8", "int8", "uint16", "int16", "uint4", "int4"]
OPSETS = {"onnxruntime": 21, "onnxruntime-opset23": 23}


def check(dialect, x, params, dtype, **attributes):
    grid = (np.asarray(params.scale).astype(x.dtype), params.zero_point, dtype, OPSETS[dialect])
    q = sb.quantize(x, params, dialect)
    assert_same_bits(q.codes, real.quantize(x, *grid, **attributes), x)
    y = real.dequantize(q.codes, *grid, **attributes)
    assert_same_bits(sb.dequantize(q, dialect, x.dtype), y, q.codes)
    assert_same_bits(sb.fake_quantize(x, params, dialect), y, x)


@pytest.mark.parametrize("dialect", OPSETS)
@pytest.mark.parametrize("dtype", TYPES)
def test_per_tensor(dtype, dialect):
    span = sb.Int.of(dtype)
    for scale, zero in inputs.grids(span.min, span.max):
        x = inputs.with_extremes(inputs.near_ties(scale, zero, span.min, span.max))
        check(dialect, x, sb.Affine(scale, zero, dtype), dtype)


@pytest.mark.parametrize("dialect", OPSETS)
@pytest.mark.parametrize("dtype", ["int8", "int16", "uint4"])
def test_every_float16(dtype, dialect):
    x = np.arange(65536, dtype=np.uint16).view(np.float16)
    for scale in (0.3, 0.0473, np.float16(1 / 255)):
        check(dialect, x[np.isfinite(x)], sb.Affine(scale, 3, dtype), dtype)


@pytest.mark.parametrize("floats", [np.float32, np.float16])
@pytest.mark.parametrize("block_size", [None, 16])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize(("dtype", "dialect"), [*zip(["int8", "int4"], OPSETS, strict=True)])
def test_channels_and_blocks(dtype, dialect, axis, block_size, floats):
    x = calls.tensor((20, 33, 50), floats, finite=True)
    grid = calls.affine(x.shape, dtype, axis, block_size)
    params = sb.Affine(grid.scale.astype(floats), grid.zero_point, dtype, axis, block_size)
    check(dialect, x, params, dtype, axis=axis, block_size=block_size or 0)


def test_int32_dequantize():
    q = calls.codes(999, "int32")
    assert_same_bits(
        sb.dequantize((q, sb.Affine(3.0, 0, "int32")), "onnxruntime"),
        real.dequantize(q, np.float32(3), 0, "int32"),
    )


def test_dynamic_quantize():
    samples = inputs.samples()
    runtime = real.dynamic_quantizer(samples[0])
    for x in samples:
        codes, scale, zero_point = runtime(x)
        q = sb.quantize(x, sb.Dynamic("uint8"), "onnxruntime")
        assert_same_bits(q.codes, codes, x)
        assert (q.params.scale, q.params.zero_point) == (scale, zero_point)


def check_add(a, b, scales, zeros):
    grids = [sb.Affine(scale, zero, a.dtype) for scale, zero in zip(scales, zeros, strict=True)]
    got = sb.add((a, grids[0]), (b, grids[1]), grids[2], "onnxruntime")
    assert_same_bits(got.codes, real.adder(a, b, scales, zeros)(a, b))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_add(dtype):
    for index, scales in enumerate(inputs.scale_triples(20)):
        check_add(*inputs.code_pairs(dtype), scales, (5 * index, 3 * index, 5))


@pytest.mark.parametrize(
    "shapes",
    [
        ((256, 1), (1, 256)),
        ((1, 256), (256, 1)),
        ((256,), (256, 256)),
        ((256, 1, 1), (256, 256, 1)),
        ((), (256,)),
        ((256,), (1,)),
    ],
)
def test_add_broadcasts(shapes):
    a, b = (calls.codes(shape, "uint8", seed) // 3 for seed, shape in enumerate(shapes))
    for scales in inputs.scale_triples(0):
        check_add(np.asarray(a), np.asarray(b), scales, (0, 1, 5))


def test_add_of_single_elements_exchanges_them():
    check_add(np.uint8([2]), np.uint8([11]), (0.1, 0.5, 0.6), (0, 0, 0))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "uint2"])
def test_packing_is_in_onnx_order(dtype):
    import ml_dtypes

    for shape in [(1,), (3,), (7, 9), (130, 3)]:
        q = calls.codes(shape, dtype)
        stored = numpy_helper.from_array(q.astype(getattr(ml_dtypes, dtype))).raw_data
        assert sb.pack(q, int(dtype[-1])).tobytes() == stored
        assert_same_bits(sb.unpack(np.frombuffer(stored, np.uint8), dtype, shape), q)
