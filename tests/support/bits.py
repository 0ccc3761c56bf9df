"""Comparing results bit for bit. Any NaN equals any NaN; -0 differs from +0."""

import numpy as np

import samebits as sb


def differing(actual, expected):
    bits = f"u{actual.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    return (actual.view(bits) != expected.view(bits)) & ~both_nan


def assert_same_bits(actual, expected, inputs=None):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = differing(actual, expected)
    if wrong.any():
        shown = [actual, expected] + (
            [] if inputs is None else [np.broadcast_to(inputs, wrong.shape)]
        )
        rows = zip(*(array[wrong][:5].astype(float).tolist() for array in shown), strict=True)
        examples = "; ".join(" ".join(f"{v!r} ({v.hex()})" for v in row) for row in rows)
        raise AssertionError(
            f"{wrong.sum()} of {wrong.size} differ. Got, wanted, input: {examples}"
        )


def arrays_in(result):
    """The arrays of any operator's result."""
    if isinstance(result, sb.Affine):
        of_tensor = arrays_in([result.tensor_scale, result.tensor_divisor])
        return [result.scale, result.zero_point, *of_tensor]
    if isinstance(result, sb.Range):
        return [result.min, result.max]
    if isinstance(result, tuple | list):
        return [array for item in result for array in arrays_in(item)]
    return [] if result is None or isinstance(result, sb.Dynamic) else [result]


def assert_same_results(actual, expected):
    for got, wanted in zip(arrays_in(actual), arrays_in(expected), strict=True):
        assert_same_bits(got, wanted)


def assert_close_sums(actual, expected, terms):
    """For sums whose order the runtime leaves open. `terms` bounds the sum of magnitudes."""
    assert np.shape(actual) == np.shape(expected)
    assert np.all(np.abs(np.float64(actual) - np.float64(expected)) <= 1e-5 * terms)
