"""The TensorFlow dialects against the installed TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

import samebits as sb
from samebits.compat import tensorflow as ours
from tests.support import inputs
from tests.support.bits import assert_close_sums, assert_same_bits

real = tf.quantization
# The last two have steps so small that flushing denormals changes results.
RANGES = [*inputs.ranges(12), (-2e-33, 3e-33), (-1e-33, 0.0)]


def across(low, high, levels, dtype=np.float32):
    """Near-ties of a range that has been moved to hold zero."""
    step = (high - low) / max(levels, 1)
    zero = min(max(round(-low / step), 0), levels)
    return inputs.with_extremes(inputs.near_ties(step, zero, 0, levels, dtype))


def incoming(x):
    return np.resize(np.array([1, -1, 0.3, 0, -0.0, 1e-40, -2.5], x.dtype), x.shape)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("bits", range(2, 17))
def test_args_and_vars(bits, narrow):
    for low, high in [*RANGES, (-2e-38 * 2**bits, 1e-38 * 2**bits)]:
        x = across(low, high, 2**bits - 1 - narrow)
        for name in ("fake_quant_with_min_max_args", "fake_quant_with_min_max_vars"):
            arguments = (x, low, high, bits, narrow)
            assert_same_bits(getattr(ours, name)(*arguments), getattr(real, name)(*arguments), x)


@pytest.mark.parametrize(
    ("bits", "narrow"), [(2, False), (4, True), (8, False), (8, True), (16, False)]
)
def test_per_channel_and_its_gradient(bits, narrow):
    ranges = [*RANGES, (0.0, 0.0), (-1e-40, 1e-40)]
    columns = [across(low, high or 1, 2**bits - 1 - narrow) for low, high in ranges]
    x = np.stack([np.resize(column, 2000) for column in columns], axis=1)
    arguments = (x, *np.float32(ranges).T, bits, narrow)
    y = real.fake_quant_with_min_max_vars_per_channel(*arguments)
    assert_same_bits(ours.fake_quant_with_min_max_vars_per_channel(*arguments), y, x)
    expected = real.fake_quant_with_min_max_vars_per_channel_gradient(incoming(x), *arguments)
    got = ours.fake_quant_with_min_max_vars_per_channel_gradient(incoming(x), *arguments)
    assert_same_bits(got[0], expected[0], x)
    assert_close_sums(got[1:], expected[1:], len(x))


@pytest.mark.parametrize(("bits", "narrow"), [(3, False), (8, False), (8, True)])
def test_args_and_vars_gradients(bits, narrow):
    for low, high in RANGES:
        x = across(low, high, 2**bits - 1 - narrow)
        arguments = (incoming(x), x, low, high, bits, narrow)
        dx = real.fake_quant_with_min_max_args_gradient(*arguments)
        assert_same_bits(ours.fake_quant_with_min_max_args_gradient(*arguments), dx, x)
        expected = real.fake_quant_with_min_max_vars_gradient(*arguments)
        got = ours.fake_quant_with_min_max_vars_gradient(*arguments)
        assert_same_bits(got[0], expected[0], x)
        assert_close_sums(got[1:], expected[1:], len(x))


def test_an_empty_range_gives_zeros():
    x = across(-1, 1, 255)
    assert_same_bits(
        ours.fake_quant_with_min_max_vars(x, 0.0, 0.0),
        real.fake_quant_with_min_max_vars(x, 0.0, 0.0),
    )


@pytest.mark.parametrize("dtype", ["uint8", "int8", sb.Int(-127, 127), "int4"])
def test_codes_dequantize_to_what_the_runtime_gives(dtype):
    span = sb.Int.of(dtype)
    for low, high in RANGES:
        x = across(low, high, span.steps)
        x = x[~np.isnan(x)]
        y = real.fake_quant_with_min_max_args(x, low, high, span.bits, span.steps % 2 == 0)
        q = sb.quantize(x, sb.Range(low, high, dtype), "tensorflow")
        assert_same_bits(sb.dequantize(q, "tensorflow"), y, x)
        assert (q.codes.min(), q.codes.max()) == (span.min, span.max)


def check_qdq(dtype, signed, bits, narrow, mode, ranges):
    for low, high in ranges:
        peak, top = max(-low, high), 2 ** (bits - signed)
        steps = {peak / top, peak / max(top - 1, 1)}
        x = np.concatenate([inputs.near_ties(step, 0, -top * signed, top, dtype) for step in steps])
        settings = {
            "signed_input": signed,
            "num_bits": bits,
            "round_mode": mode,
            "narrow_range": narrow,
        }
        # Where the greatest value is a zero, its sign would depend on its position.
        measured = np.clip(x if high else x[x < -1e-37], low, high)
        for given, data in ((True, inputs.with_extremes(x)), (False, measured)):
            expected = real.quantize_and_dequantize_v2(
                data, low, high, range_given=given, **settings
            )
            got = ours.quantize_and_dequantize_v2(data, low, high, range_given=given, **settings)
            assert_same_bits(got, expected, data)


@pytest.mark.parametrize("mode", ["HALF_TO_EVEN", "HALF_UP"])
@pytest.mark.parametrize(("signed", "narrow"), [(True, False), (True, True), (False, False)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quantize_and_dequantize(dtype, signed, narrow, mode):
    check_qdq(dtype, signed, 8, narrow, mode, [*RANGES, (-128, 127), (-2e-36, 3e-36)])


@pytest.mark.parametrize("signed", [True, False])
def test_quantize_and_dequantize_at_every_width(signed):
    for bits in range(1, 63 - signed):
        check_qdq(
            (np.float32, np.float64)[bits % 2],
            signed,
            bits,
            bits % 3 == 0,
            "HALF_TO_EVEN",
            RANGES[3:6],
        )
    check_qdq(np.float32, signed, 1, True, "HALF_UP", RANGES[3:6])


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quantize_and_dequantize_per_channel(dtype, axis):
    x = np.random.default_rng(0).choice(inputs.near_ties(0.1, 0, -128, 127, dtype), (7, 33, 40))
    x[(slice(None),) * axis + (2,)] = 0
    low, high = (
        np.resize(np.array(ends, dtype), x.shape[axis]) for ends in ([-12.8, -3], [12.7, 1, 5])
    )
    expected = real.quantize_and_dequantize_v2(x, low, high, axis=axis)
    assert_same_bits(ours.quantize_and_dequantize_v2(x, low, high, axis=axis), expected, x)
    expected = tf.raw_ops.QuantizeAndDequantizeV3(
        input=x, input_min=low, input_max=high, num_bits=8, axis=axis
    )
    assert_same_bits(
        ours.quantize_and_dequantize_v2(x, low, high, range_given=True, axis=axis), expected, x
    )


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quantize_and_dequantize_gradient(dtype, axis):
    x = np.resize(
        inputs.with_extremes(inputs.neighbours(np.array([-1, 0, 0.5, 1], dtype))), (31, 3)
    )
    low, high = (
        np.array(ends if axis == 1 else ends[0], dtype) for ends in ([-1, 0, -1], [1, 0.5, 0])
    )
    expected = tf.raw_ops.QuantizeAndDequantizeV4Grad(
        gradients=incoming(x), input=x, input_min=low, input_max=high, axis=axis
    )
    got = ours.quantize_and_dequantize_v4_grad(incoming(x), x, low, high, axis)
    for actual, wanted in zip(got, expected, strict=True):
        assert_same_bits(actual, wanted)
