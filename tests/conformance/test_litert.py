"""The LiteRT dialects against the installed runtime.

Lengths are multiples of 16, so that every element goes through a kernel's vector body.
"""

import numpy as np
import pytest

import samebits as sb
from tests.runtimes import litert as real
from tests.runtimes.litert import RESOLVERS, Tensor
from tests.support import calls, inputs
from tests.support.bits import assert_same_bits

TYPES = ["int8", "uint8", "int16"]
every_path = pytest.mark.parametrize("dialect", RESOLVERS)


def whole_vectors(values):
    return np.resize(values, -(-len(values) // 16) * 16)


def like(array, dtype):
    return np.empty(np.shape(array), dtype)


@every_path
@pytest.mark.parametrize("dtype", TYPES)
def test_quantize_and_dequantize(dtype, dialect):
    span = sb.Int.of(dtype)
    for scale, zero in [*inputs.grids(span.min, span.max), (1.5e-38, 1)]:
        zero = 0 if dtype == "int16" else zero
        x = whole_vectors(inputs.near_ties(scale, zero, span.min, span.max))
        q = sb.quantize(x, sb.Affine(scale, zero, dtype), dialect)
        stored = Tensor(q.codes, scale, zero)
        assert_same_bits(q.codes, real.run(dialect, "QUANTIZE", Tensor(x), stored), x)
        y = real.run(dialect, "DEQUANTIZE", stored, Tensor(x))
        assert_same_bits(sb.dequantize(q, dialect), y, q.codes)


@every_path
@pytest.mark.parametrize("axis", [0, 1])
def test_per_channel(axis, dialect):
    scales, zeros, rows = inputs.channels(-128, 127)
    x = rows.T.copy() if axis else rows
    for zero_points in (zeros, 0 * zeros):
        q = sb.quantize(x, sb.Affine(scales, zero_points, "int8", axis), dialect)
        stored = Tensor(q.codes, scales, zero_points, axis)
        assert_same_bits(q.codes, real.run(dialect, "QUANTIZE", Tensor(x), stored), x)
        assert_same_bits(
            sb.dequantize(q, dialect), real.run(dialect, "DEQUANTIZE", stored, Tensor(x))
        )


@every_path
@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("int8", "int8"),
        ("uint8", "uint8"),
        ("int8", "uint8"),
        ("uint8", "int8"),
        ("int16", "int8"),
        ("int8", "int16"),
        ("int16", "int16"),
    ],
)
def test_requantize(source, target, dialect):
    span = sb.Int.of(source)
    q = np.arange(span.min, span.max + 1).astype(source)
    pairs = [triple[:2] for triple in inputs.scale_triples(20)]
    for scale, new_scale in [*pairs, (1, 4), (1, 256), (1, 257), (1, 300), (128, 1), (129.3, 1)]:
        zero, new_zero = (0 if name == "int16" else 5 + len(name) for name in (source, target))
        tensors = (Tensor(q, scale, zero), Tensor(like(q, target), new_scale, new_zero))
        got = sb.requantize(
            (q, sb.Affine(scale, zero, source)), sb.Affine(new_scale, new_zero, target), dialect
        )
        assert_same_bits(got.codes, real.run(dialect, "QUANTIZE", *tensors), q)


@every_path
@pytest.mark.parametrize(
    ("source", "target"), [("int16", "int32"), ("int32", "int16"), ("int32", "int8")]
)
def test_requantize_with_int32(source, target, dialect):
    q = np.arange(-(2**15), 2**15).astype(source) * (37 if source == "int32" else 1)
    for scale, new_scale in [(1, 4), (1, 4096), (0.00002, 0.0173), (0.00049431244, 1.4901161e-05)]:
        tensors = (Tensor(q, scale), Tensor(like(q, target), new_scale))
        got = sb.requantize(
            (q, sb.Affine(scale, 0, source)), sb.Affine(new_scale, 0, target), dialect
        )
        assert_same_bits(got.codes, real.run(dialect, "QUANTIZE", *tensors), q)


def test_requantize_as_in_the_golden_file_of_tflite_micro():
    q = sb.Quantized(np.int16([-25466]), sb.Affine(0.00049431244, 0, "int16"))
    assert sb.requantize(q, sb.Affine(1.4901161e-07, 0, "int32"), "litert").codes[0] == -84477715


def check_add(dialect, a, b, scales, zeros, activation="NONE", clamp=None):
    arrays = (a, b, np.empty(np.broadcast_shapes(a.shape, b.shape), a.dtype))
    tensors = map(Tensor, arrays, scales, zeros)
    expected = real.run(dialect, "ADD", *tensors, options=real.add_options(activation))
    grids = [sb.Affine(scale, zero, a.dtype) for scale, zero in zip(scales, zeros, strict=True)]
    assert_same_bits(sb.add((a, grids[0]), (b, grids[1]), grids[2], dialect, clamp).codes, expected)


@every_path
@pytest.mark.parametrize("dtype", TYPES)
def test_add(dtype, dialect):
    unusual = [(1e-4, 0.3, 0.2), (0.3, 1e-7, 0.2)]
    for index, scales in enumerate([*inputs.scale_triples(12)[1:], *unusual]):
        zeros = (0, 0, 0) if dtype == "int16" else (5 * index, 3, 2 * index + 1)
        check_add(dialect, *inputs.code_pairs(dtype), scales, zeros)
    # XNNPACK declines this ratio. Larger codes would wrap in the optimized kernel's 16 bits.
    check_add(dialect, *(q % 100 for q in inputs.code_pairs(dtype)), (3.0, 0.1, 0.0117), (0, 0, 0))


@every_path
@pytest.mark.parametrize("scales", [(0.5, 1, 1), (0.25, 2**-6, 0.25), (1, 1, 1), (0.5001, 1, 1)])
def test_add_of_int16_with_powers_of_two(scales, dialect):
    check_add(dialect, *inputs.code_pairs("int16"), scales, (0, 0, 0))


@every_path
@pytest.mark.parametrize(("activation", "clamp"), [("RELU", (-20, 127)), ("RELU6", (-20, 100))])
def test_add_with_a_fused_activation(activation, clamp, dialect):
    check_add(
        dialect, *inputs.code_pairs("int8"), (0.1, 0.07, 0.05), (3, -4, -20), activation, clamp
    )


@every_path
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    "shapes",
    [
        ((256, 1), (1, 256)),
        ((256, 256), (256,)),
        ((256, 256), (256, 1)),
        ((1,), (256,)),
        ((4, 1, 4, 16), (1, 9, 1, 16)),
        ((9, 1, 32), (1, 9, 32)),
        ((1, 256), (256,)),
    ],
)
def test_add_broadcasts(shapes, dtype, dialect):
    a, b = (calls.codes(shape, dtype, seed) // 3 for seed, shape in enumerate(shapes))
    for scales in inputs.scale_triples(2)[1:]:
        check_add(dialect, a, b, scales, (0, 0, 0) if dtype == "int16" else (0, 1, 5))


@pytest.mark.parametrize(
    ("dialect", "rounding"), [("litert", "double"), ("litert-optimized", "double-up")]
)
def test_rescale(dialect, rounding):
    check_rescale(dialect, rounding)


def check_rescale(dialect, rounding):
    for scales in [(1, 1, 4), (1, 3, 2), (0.01, 0.003, 0.02), *inputs.scale_triples()]:
        ratio = np.float64(np.float32(scales[0])) * np.float32(scales[1]) / np.float32(scales[2])
        ties = np.rint((np.arange(-128, 128) + 0.5) / ratio)
        acc = (ties[:, None] + np.arange(-2, 3)).ravel().astype(np.int32)
        got = sb.rescale(acc, *sb.quantize_multiplier(ratio), rounding)
        assert_same_bits(
            got.clip(-128, 127).astype(np.int8), real.rescale(dialect, acc, *scales), acc
        )


def test_tflite_micro():
    """On the types that it has. Its add has no other way for powers of two."""
    test_add_of_int16_with_powers_of_two((0.25, 2**-6, 0.25), "tflite-micro")
    test_add_of_int16_with_powers_of_two((0.5, 1, 1), "tflite-micro")
    for dtype in ("int8", "int16"):
        test_quantize_and_dequantize(dtype, "tflite-micro")
        test_requantize(dtype, "int8", "tflite-micro")
        test_add(dtype, "tflite-micro")


def test_rescale_with_single_rounding(run_python):
    """The runtime chooses that kernel once for a process, by its environment."""
    run_python(
        "from tests.conformance.test_litert import check_rescale\n"
        "check_rescale('litert-optimized', 'single')",
        RUY_PATHS="1",
    )
