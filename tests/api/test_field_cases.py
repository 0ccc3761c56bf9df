"""Small inputs on which other tools surprised their users."""

import numpy as np
import pytest

import samebits as sb
from tests.support import calls

f32 = np.float32


def codes(x, params, dialect):
    return sb.quantize(f32(x), params, dialect).codes.tolist()


def test_a_tie_with_an_odd_zero_point():
    grid = sb.Affine(1.0, 1, "uint8")
    assert [codes(0.5, grid, name) for name in ("pytorch", "pytorch-legacy", "pytorch-2.13")] == [
        1,
        2,
        2,
    ]
    assert codes([0.5, 1.5, 2.5], sb.Affine(1.0, 1, "int8"), "onnxruntime") == [1, 3, 3]


def test_tensorflow_nudges_the_range():
    grid = sb.Range(-6, 6, "uint8")
    assert sb.fake_quantize(f32(2), grid, "tensorflow") == f32(2.0235295)
    steps = {
        step.name: step.value
        for step in sb.explain(2, grid, ["tensorflow"], "fake_quantize").steps["tensorflow"]
    }
    assert (steps["nudged_min"], steps["nudged_max"]) == (f32(-6.0235295), f32(5.9764705))


@pytest.mark.parametrize("dialect", ["tensorflow", "tensorflow-vars", "tensorflow-patch"])
def test_zero_is_exactly_zero(dialect):
    y = sb.fake_quantize(f32([0, -0.0, -10, 10]), sb.Range(-10.0, 10.0, "uint8"), dialect)
    assert y.tobytes() == f32([0, 0, -9.960785, 10.039216]).tobytes()


def test_double_and_single_rounding():
    assert [sb.rescale(7984, 1583594044, -9, rounding) for rounding in ("double", "single")] == [
        12,
        11,
    ]
    assert sb.quantize_multiplier(0.1) == (1717986918, -3)
    assert [sb.quantize_multiplier(r) for r in (0, 2.0**-33, 1 - 2.0**-40)] == [
        (0, 0),
        (0, 0),
        (2**30, 1),
    ]
    assert sb.rescale([2**30, -(2**30)], 2**30, 5, "double").tolist() == [2**31 - 1, -(2**31)]


@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_infinities_saturate_and_nan_takes_the_code_of_zero(dialect, axis):
    grid = sb.Affine(0.1, 0 if "qdq" in dialect else 5, "int8", axis)
    nan = -128 if dialect.startswith("onnxruntime") else grid.zero_point
    assert codes([np.inf, -np.inf, 1e30, -1e30, np.nan], grid, dialect) == [
        127,
        -128,
        127,
        -128,
        nan,
    ]


@pytest.mark.parametrize(
    "dialect", [d for d in calls.DIALECTS if not d.startswith(("tensorflow", "mxnet"))]
)
def test_the_widest_int32_difference_does_not_overflow(dialect):
    q = sb.Quantized(np.int32([2**31 - 1]), sb.Affine(1.0, -(2**31), "int32"))
    assert sb.dequantize(q, dialect).tolist() == [4294967296.0]


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("dialect", calls.DIALECTS)
def test_constant_and_empty_channels(dialect, symmetric):
    x = f32([[0, 0], [5, 5], [-3, -3], [np.nan, np.nan], [1e-44, 1e-44], [np.nan, 2]])
    q = sb.quantize(x, sb.Dynamic("int8", 0, symmetric=symmetric), dialect)
    is_affine = isinstance(q.params, sb.Affine)
    size = q.params.scale if is_affine else np.maximum(abs(q.params.min), abs(q.params.max))
    assert (np.isfinite(size) & (size > 0)).all()
    y = sb.dequantize(q, dialect)
    assert y[0].tolist() == [0, 0]
    assert np.abs(y - x)[[1, 2, 4, 5], 1].max() < 0.05


def test_scales_for_the_wrong_axis():
    with pytest.raises(ValueError, match=r"scale has 64 values.*\(64, 128\).*axis=1 needs 128"):
        sb.quantize(np.ones((64, 128), f32), sb.Affine(np.ones(64), axis=1), "pytorch")


def test_learnable_per_channel_on_a_vector():
    params = sb.Affine(f32([1, 1, 1]), f32([0, 0, 0]), axis=0)
    got = sb.fake_quantize_grad(
        f32([1, 1, 1]), f32([0.25, 200, -1]), params, "pytorch", learnable=True
    )
    assert [part.tolist() for part in got] == [[1, 0, 1], [-0.25, 127, 0], [0, -1, 0]]


def test_pixels_sit_on_ties():
    report = sb.compare(
        f32(np.arange(256) / 255), sb.Affine(2 / 255, 0, "uint8"), ["onnxruntime", "litert"]
    )
    assert report.differences["litert"].count == 33


@pytest.mark.parametrize("dialect", ["onnxruntime", "litert", "executorch", "tensorflow", "mxnet"])
def test_derived_step_size_gradients(dialect):
    """Inside the range the slope is round(x / s) - x / s. Outside it is the clamped code."""
    params = sb.Affine(f32([0.5] * 3), f32([0] * 3), "int8", 0)
    got = sb.fake_quantize_grad(f32([2, 2, 2]), f32([0.625, 100, -100]), params, dialect, True, 0.5)
    assert [part.tolist() for part in got] == [[2, 0, 0], [-0.25, 127, -128], [0, -0.5, -0.5]]


def test_which_operators_have_parameter_gradients():
    x, grid = f32([-3, 0, 2, 2]), sb.Range(-1, 1, "uint8")
    sums = {
        name: sb.fake_quantize_grad(np.ones_like(x), x, grid, name)[1:]
        for name in ("tensorflow", "tensorflow-vars", "tensorflow-qdq", "pytorch")
    }
    assert list(sums.values()) == [(None, None), (1, 2), (0, 0), (None, None)]
    assert sb.fake_quantize_grad(np.ones_like(x), x, grid, "mxnet", learnable=True)[1:] == (1, 2)
    assert (
        sb.fake_quantize_grad(x, x * 99, sb.Dynamic("uint8"), "tensorflow-qdq")[0].tolist()
        == x.tolist()
    )
